"""The routes behind the HPC page: all stages at once, from what their tasks have stored. It asks no cluster."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse

from airflow_hpc_provider._airflow import usage
from airflow_hpc_provider._airflow.compat import teams, web, xcoms
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._airflow.display import publishing
from airflow_hpc_provider._airflow.display.brief import Brief
from airflow_hpc_provider._core.model.outcomes import REASONS

_MOST_STAGES, _MOST_GROUPS, _MOST_LINKS = 200, 20, 5
# In seconds. Workers and triggerers report to Airflow every five.
_SILENCE = 30

_Search = Annotated[str, Query(max_length=500)]

router = APIRouter()


@dataclass
class _Stage:
    task: TaskKey
    brief: Brief
    is_live: bool
    #: When a worker or a triggerer was last known to have it.
    watched_at: float

    @property
    def seen_at(self) -> float:
        """A watcher writes only after a change, of which an outage is one."""
        brief = self.brief
        return self.watched_at if self.is_live and brief.seen_at and not brief.outage_since else brief.seen_at

    def is_watched(self, now: float) -> bool:
        return self.is_live and now - self.watched_at < _SILENCE


class _Sums:
    """Amounts by name, each with the tasks that it comes from."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[TaskKey, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, name: str, task: TaskKey, amount: float) -> None:
        self._parts[name][task] += amount

    def row(self, name: str) -> dict[str, Any]:
        parts = self._parts.get(name, {})
        largest = [task._asdict() | {"amount": amount} for task, amount in Counter(parts).most_common(_MOST_LINKS)]
        return {"name": name, "amount": sum(parts.values()), "stages": len(parts), "largest": largest}

    def ranked(self) -> dict[str, Any]:
        names = sorted(self._parts, key=lambda name: (-sum(self._parts[name].values()), name))
        return {"total": len(names), "rows": [self.row(name) for name in names[:_MOST_GROUPS]]}


@router.get("/api/fleet")
def fleet(
    may_read: web.MayReadXComsOf,
    days: Annotated[int, Query(ge=1, le=31)] = 7,
    zone: ZoneInfo = ZoneInfo("UTC"),  # noqa: B008 - it cannot change
    search: _Search = "",
) -> JSONResponse:
    now = time.time()
    dates = [datetime.fromtimestamp(now, zone).date() - timedelta(back) for back in reversed(range(days))]
    since = datetime.combine(dates[0], datetime.min.time(), zone).timestamp()
    problems: list[str] = []

    def damaged(task: TaskKey, message: str) -> None:
        if may_read(task.dag_id) and len(problems) < _MOST_LINKS:
            problems.append(message)

    stages = _stages(since, may_read, damaged)
    costs = ((task, each.ended_at, each.core_hours_used) for task, each in usage.entries_since(since, damaged))
    return JSONResponse(
        {
            "now": now,
            "connections": _connections(stages, now),
            "live": _live(stages, search, now),
            **_failures(stages),
            **_core_hours((each for each in costs if may_read(each[0].dag_id)), dates, zone),
            "problems": problems,
        }
    )


@router.get("/api/fleet/live")
def live_stages(may_read: web.MayReadXComsOf, search: _Search = "") -> JSONResponse:
    """For a search, which need not wait for the past."""
    now = time.time()
    return JSONResponse({"live": _live(_stages(now, may_read, lambda *_: None), search, now)})


def _stages(since: float, may_read: Callable[[str], bool], damaged: Callable[[TaskKey, str], None]) -> list[_Stage]:
    """The newest first."""
    stages: dict[TaskKey, _Stage] = {}
    for found in xcoms.texts([publishing.BRIEF, *xcoms.keys_from(publishing.LIVE)], "brief", since):
        task = found.task
        if not may_read(task.dag_id):
            continue
        if (brief := publishing.brief_in(found.text)) is None:
            damaged(task, f"The stage of {task.title_with_run} is damaged, and left out.")
        elif task not in stages or stages[task].brief.at < brief.at:
            is_live = found.key != publishing.BRIEF and found.state not in ENDED_STATES
            stages[task] = _Stage(task, brief, is_live, max(found.heartbeat, brief.at))
    return sorted(stages.values(), key=lambda each: -each.brief.at)


def _connections(stages: list[_Stage], now: float) -> list[dict[str, Any]]:
    """Each team has connections of its own."""
    owners = teams.of_dags({each.task.dag_id for each in stages})
    groups: dict[tuple[str, str], list[_Stage]] = defaultdict(list)
    for each in stages:
        groups[each.brief.connection, owners.get(each.task.dag_id) or ""].append(each)
    rows = []
    for (name, team), own in sorted(groups.items()):
        # Not ``seen_at``, since a watcher learns of an outage only at its next look.
        answered_at = max(each.brief.seen_at for each in own)
        served = [each for each in own if each.is_watched(now) and each.seen_at and not each.brief.outage_since]
        cut_off = [
            each
            for each in own
            if each.brief.outage_since and (each.brief.at > answered_at or (each.is_watched(now) and not served))
        ]
        live = [each for each in own if each.is_live]
        rows.append(
            {
                "name": name,
                "team": team,
                "place": own[0].brief.place,
                "reachable": False if cut_off else True if served else None,
                "outage_since": min((each.brief.outage_since or now for each in cut_off), default=None),
                "seen_at": answered_at if cut_off else max(each.seen_at for each in own),
                "stages": len(live),
                "counts": _counts(live),
                "task": (cut_off or served or live or own)[0].task._asdict(),
            }
        )
    return rows


def _live(stages: list[_Stage], search: str, now: float) -> dict[str, Any]:
    def is_wanted(stage: _Stage) -> bool:
        brief = stage.brief
        text = "\n".join([*stage.task[:3], brief.name, brief.connection, *(why for why, _ in brief.waits)]).lower()
        return all(word in text for word in words)

    def urgency(stage: _Stage) -> tuple[bool, bool, TaskKey]:
        is_fine = stage.is_watched(now) and not stage.brief.outage_since
        return is_fine, not stage.brief.counts.get("failed"), stage.task

    words, stages = search.lower().split(), [each for each in stages if each.is_live]
    wanted = sorted(filter(is_wanted, stages), key=urgency)
    rows = [
        each.brief.model_dump(include={"name", "connection", "counts", "waits", "outage_since"})
        | {"task": each.task._asdict(), "unwatched_since": None if each.is_watched(now) else each.watched_at}
        for each in wanted[:_MOST_STAGES]
    ]
    return {"total": len(stages), "matching": len(wanted), "rows": rows}


def _counts(stages: list[_Stage]) -> dict[str, int]:
    return {status: sum(each.brief.counts.get(status, 0) for each in stages) for status in ("running", "queued")}


def _failures(stages: list[_Stage]) -> dict[str, Any]:
    reasons, nodes = _Sums(), _Sums()
    for each in stages:
        for reason, count in each.brief.reasons.items():
            reasons.add(REASONS.get(reason, reason), each.task, count)
        for node, count in each.brief.nodes.items():
            nodes.add(f"{node} on {each.brief.connection}", each.task, count)
    return {"reasons": reasons.ranked(), "nodes": nodes.ranked()}


def _core_hours(costs: Iterable[tuple[TaskKey, float, float]], dates: list[date], zone: tzinfo) -> dict[str, Any]:
    days, dags = _Sums(), _Sums()
    for task, ended_at, hours in costs:
        days.add(str(min(datetime.fromtimestamp(ended_at, zone).date(), dates[-1])), task, hours)
        dags.add(task.dag_id, task, hours)
    return {"days": [days.row(str(each)) for each in dates], "dags": dags.ranked()}
