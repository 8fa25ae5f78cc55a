"""A ledger with live jobs has a copy in a Variable.

No other task can read a task's state store, which goes with its run. From Airflow 3.4 a clear empties it too.
"""

import hashlib
import json
import logging
import math
from typing import Any

from airflow.sdk import Variable

from airflow_hpc_provider._airflow.compat.encryption import get_fernet
from airflow_hpc_provider._airflow.compat.supervisor import coordinates
from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._airflow.state_store import TaskStore
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import LEDGER, load_ledger
from airflow_hpc_provider._core.model.ledger import Ledger

PREFIX = "hpc_ledger_"

_logger = logging.getLogger(__name__)


class BackedUpStore(TaskStore):
    """The copy serves only to cancel, so it is written only when the live submissions change."""

    def __init__(self, accessor: Any, *, cancel_on_kill: bool) -> None:
        super().__init__(accessor, get_fernet)
        self._cancel_on_kill, self._copies = cancel_on_kill, cancel_on_kill or SINCE_3_4
        self._backed_up: tuple[tuple[str, str | None], ...] = ()

    def read(self, key: str) -> str | None:
        text = super().read(key)
        if self._copies and key == LEDGER and text:
            self._backed_up = _live(Ledger.load(json.loads(text)))
        return text

    def write(self, key: str, text: str) -> None:
        super().write(key, text)
        if not self._copies or key != LEDGER:
            return
        if (live := _live(ledger := Ledger.load(stored := json.loads(text)))) != self._backed_up:
            try:
                if live:
                    copy = text if self._cancel_on_kill else json.dumps({**stored, "spared": True})
                    Variable.set(
                        _name(ledger.origin), copy, "Lets an HPC task's jobs be cancelled. Goes when they end."
                    )
                else:
                    discard(ledger.origin)
                self._backed_up = live
            except Exception as error:
                _logger.warning(
                    "The ledger's copy was not updated, so a sweep or a clear that empties the task's state may miss "
                    "its jobs: %s",
                    error,
                )

    def earlier_ledger(self, task: dict[str, Any], try_number: int) -> Ledger | None:
        """What earlier tries left. If its job log has gone, the new try cancels its jobs and reuses none."""
        ledger = load_ledger(self)
        if try_number == 1:
            return ledger
        if ledger is None and (text := read(_name(task))):
            ledger = parsed(text)
            self._backed_up = _live(ledger)
            # A clear has asked for a fresh start, which a job log in the stage folder would prevent.
            if StageLogs(self, ledger).is_in_folder:
                ledger.forget_jobs()
        if ledger and StageLogs(self, ledger).is_lost:
            ledger.forget_jobs()
        return ledger


def discard(task: dict[str, Any]) -> None:
    """Blocks."""
    Variable.delete(_name(task))


def names() -> list[str]:
    return list(Variable.keys(PREFIX))


def read(name: str) -> str | None:
    """None if it has gone meanwhile, or is another team's."""
    text: str | None = Variable.get(name, default=None)
    return text


def parsed(text: str) -> Ledger:
    try:
        stored = json.loads(text)
    except ValueError:
        stored = None
    return Ledger.load(stored)


def is_spared(text: str) -> bool:
    """Its jobs are meant to outlive their task."""
    return bool(json.loads(text).get("spared"))


def began_at(ledger: Ledger) -> float:
    """When the oldest of its live jobs was submitted."""
    return min((each.submitted_at for each in ledger.submissions if each.is_live), default=math.inf)


def title(ledger: Ledger) -> str:
    task = ledger.origin
    index = f"[{task['map_index']}]" if task["map_index"] >= 0 else ""
    return f"{task['dag_id']}.{task['task_id']}{index} of run {task['run_id']}"


def _name(task: dict[str, Any]) -> str:
    return PREFIX + hashlib.sha256(json.dumps(coordinates(task)).encode()).hexdigest()[:24]


def _live(ledger: Ledger) -> tuple[tuple[str, str | None], ...]:
    return tuple((each.token, each.native_id) for each in ledger.submissions if each.is_live)
