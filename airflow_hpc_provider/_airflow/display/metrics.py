"""What goes to Airflow's stats."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from weakref import WeakKeyDictionary

from airflow_hpc_provider._airflow.compat.metrics import stats
from airflow_hpc_provider._airflow.display.stage_view import Change
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.ledger import Ledger

_last_polls: WeakKeyDictionary[Watcher, float] = WeakKeyDictionary()


@dataclass
class Tally:
    """Changes that are sent only once the board holds them, so that whoever takes over does not count them again."""

    endings: Counter[str] = field(default_factory=Counter)
    waits: list[float] = field(default_factory=list)

    def add(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if change.ends:
                self.endings[change.state] += 1
            start = change.row.starts[change.at]
            if start and change.was in (None, "queued") and change.state != "queued":
                self.waits.append(max(start - change.row.submitted_at, 0))

    def merge(self, other: "Tally") -> None:
        self.endings += other.endings
        self.waits += other.waits

    def send(self, ledger: Ledger) -> None:
        for reason, count in self.endings.items():
            # In the name, because plain StatsD has no tags.
            count_up(f"jobs_ended.{reason}", ledger, count)
        for seconds in self.waits:
            _time("queue_wait", ledger, seconds)


def count_up(name: str, ledger: Ledger, count: int = 1) -> None:
    with contextlib.suppress(Exception):
        stats.incr(f"hpc.{name}", count, tags=_tags(ledger))


def time_poll(ledger: Ledger, watcher: Watcher) -> None:
    """Once for a poll, however many stages it served."""
    if _last_polls.get(watcher) != watcher.poll_seconds:
        _last_polls[watcher] = watcher.poll_seconds
        _time("poll_duration", ledger, watcher.poll_seconds)


def _time(name: str, ledger: Ledger, seconds: float) -> None:
    with contextlib.suppress(Exception):
        stats.timing(f"hpc.{name}", timedelta(seconds=seconds), tags=_tags(ledger))


def _tags(ledger: Ledger) -> dict[str, str]:
    return {"scheduler": ledger.scheduler, "conn_id": ledger.conn_id or "none"}
