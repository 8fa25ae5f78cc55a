"""Stops and reruns jobs for the tab: through the task's worker while the stage runs, and by a clear afterwards."""

import time
from typing import Any, Literal

from fastapi import APIRouter, BackgroundTasks, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from airflow_hpc_provider._airflow.compat import database, web
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._airflow.task import rerunning
from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.steps import orders
from airflow_hpc_provider._core.engine.steps.orders import Order
from airflow_hpc_provider._core.engine.watch import trigger_event
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.ui.task_address import PREFIX, logs_of

_NAMED, _MOST_NAMES = 20, 50_000
# Seconds for which a worker that has missed an order is waited for to defer.
_PATIENCE = 120

router = APIRouter(prefix=PREFIX, dependencies=[web.may_edit_task, web.may_read_xcoms])


class Wish(BaseModel):
    """The page makes its ``id``, and knows the try that the user has looked at.

    The audit log files a request by its body. So the task is named there, and no other field may contradict the path.
    """

    model_config = ConfigDict(extra="forbid")

    run_id: str
    task_id: str
    map_index: int = -1
    id: str = Field(max_length=64)
    try_number: int
    names: list[str] | None = Field(default=None, min_length=1, max_length=_MOST_NAMES)

    def task_in(self, dag_id: str) -> TaskKey:
        return TaskKey(dag_id, self.run_id, self.task_id, self.map_index)


@router.post("/consequences")
def consequences(dag_id: str, stage_id: str, action: Literal["stop", "rerun"], wish: Wish) -> dict[str, Any]:
    """What else would be stopped or run again. Changes nothing."""
    task = wish.task_in(dag_id)
    logs = logs_of(task, stage_id)
    if _has_ended(task, logs, wish):
        _require_rerun(action)
        found = rerunning.rerun(task, logs, wish.names, dry_run=True)
        named = set(wish.names or ())
        others = [name for name in found["jobs"] or () if name not in named]
        return {"others": others[:_NAMED], "count": found["count"] - len(named), "tasks": found["cleared"]}
    slots = _checked(logs, action, wish)
    graph = logs.ledger.graph if action == "stop" else quorums.whole_graph(logs.ledger)
    below = graph.descendants(slots) - slots
    return {"others": [logs.jobs[slot].name for slot in below.first(_NAMED)], "count": len(below), "tasks": []}


@router.post("/stop", dependencies=[web.audited])
def hpc_stop_jobs(dag_id: str, stage_id: str, wish: Wish, later: BackgroundTasks) -> None:
    if wish.names is None:
        raise InvalidStage("Name the jobs to stop. To stop them all, mark the task failed.")
    _act(wish.task_in(dag_id), stage_id, "stop", wish, later)


@router.post("/rerun", dependencies=[web.audited])
def hpc_rerun_jobs(dag_id: str, stage_id: str, wish: Wish, later: BackgroundTasks) -> None:
    _act(wish.task_in(dag_id), stage_id, "rerun", wish, later)


def _act(task: TaskKey, stage_id: str, action: Literal["stop", "rerun"], wish: Wish, later: BackgroundTasks) -> None:
    with database.one_at_a_time(task):
        logs = logs_of(task, stage_id)
        if any(each.id == wish.id for each in orders.given(logs.store)):
            return
        order = Order(id=wish.id, try_number=wish.try_number, names=wish.names, action=action, stage_id=stage_id)
        if _has_ended(task, logs, wish):
            _require_rerun(action)
            rerunning.rerun(task, logs, wish.names)
            orders.give(logs.store, order)
            return
        _checked(logs, action, wish)
        orders.give(logs.store, order)
    now = logs_of(task, stage_id)
    if action == "rerun" and orders.is_too_late(now.ledger) and order in orders.pending(now.store, now.ledger):
        raise InvalidStage("The stage ended just as this arrived. If the jobs do not start, run them again afterwards.")
    later.add_task(_wake, task, stage_id)


def _has_ended(task: TaskKey, logs: StageLogs, wish: Wish) -> bool:
    """Refuses a wish about an earlier try, and loads the jobs for any other."""
    row, current = database.task_rows([task]).get(task), logs.ledger.current
    if row is None:
        raise HTTPException(404, "There is no such task.")
    if (current.number, current.max_tries) != (wish.try_number, row.max_tries) or row.state in (None, "up_for_retry"):
        raise InvalidStage("The task has been cleared, or has gone on to another try. Look at it again first.")
    rerunning.load(logs)
    return row.state in ENDED_STATES


def _require_rerun(action: str) -> None:
    if action == "stop":
        raise InvalidStage("The task has ended, so its jobs have too.")


def _checked(logs: StageLogs, action: str, wish: Wish) -> Slots:
    """The jobs that are named, where their names are known here. The worker decides, as only it knows their states."""
    slots = orders.slots_of(logs, wish.names or ()) if logs.jobs else Slots()
    if action == "rerun" and orders.is_too_late(logs.ledger):
        raise InvalidStage("All jobs have ended, and the task is about to. Run them again when it has.")
    if action == "rerun" and (why := orders.refusal(logs.ledger, slots)):
        raise InvalidStage(why)
    return slots


def _wake(task: TaskKey, stage_id: str) -> None:
    """A worker that runs now may have looked for orders already, and be about to defer."""
    until = time.monotonic() + _PATIENCE
    while (trigger_id := database.wake(task, trigger_event.NOTHING)) is None:
        time.sleep(2)
        logs = logs_of(task, stage_id)
        if not orders.pending(logs.store, logs.ledger) or time.monotonic() > until:
            return
    while not database.has_left_trigger(task, trigger_id) and time.monotonic() < until:
        time.sleep(1)
