"""What users ask of a stage while it runs. The list only grows, and the ledger says how much of it has been done."""

import time
from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.engine.decide.progress import last_attempts, progress_of, withdraw
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import Store
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider.exceptions import InvalidStage

_KEY = "orders"


class Order(BaseModel):
    #: Chosen by whoever gives it, so that one which arrives twice counts once.
    id: str
    action: Literal["stop", "rerun"]
    #: With none, all jobs that have ended and not completed.
    names: list[str] | None
    #: It is for this try of this stage alone.
    stage_id: str
    try_number: int


_ORDERS = TypeAdapter(list[Order])


def given(store: Store) -> list[Order]:
    return _ORDERS.validate_json(store.read(_KEY) or "[]")


def give(store: Store, order: Order) -> None:
    """No two may call this at once."""
    store.write(_KEY, _ORDERS.dump_json([*given(store), order]).decode())


def pending(store: Store, ledger: Ledger) -> list[Order]:
    own = [
        each for each in given(store) if (each.stage_id, each.try_number) == (ledger.stage_id, ledger.current.number)
    ]
    return own[ledger.current.orders_done :]


def is_too_late(ledger: Ledger) -> bool:
    """A worker stores such a ledger, looks for orders once more, and then ends the try."""
    return not ledger.current.opening and progress_of(ledger).over


def refusal(ledger: Ledger, slots: Slots) -> str | None:
    """Why these jobs cannot run again while their stage runs."""
    if ledger.gives_early:
        return "Its propose has built on the verdicts, so they are final."
    if ledger.settled & (slots | quorums.whole_graph(ledger).descendants(slots)):
        return "Results of these jobs have been reused or built on. Run them again when the task has ended."
    if ledger.current.withdrawn >= ledger.slots and len(ledger.slots) > 1:
        return "The stage is being given up. Run them again when the task has ended."
    return None


def slots_of(logs: StageLogs, names: Sequence[str]) -> Slots:
    if unknown := [name for name in names if name not in logs.named]:
        raise InvalidStage(f"The stage has no job {unknown[0]!r}.")
    return Slots(logs.named[name].slot for name in names)


async def carry_out(tracker: Tracker, logs: StageLogs, save: Callable[[], None]) -> None:
    """One write of the ledger commits both an order's effect and that it has been done."""
    if orders := pending(logs.store, logs.ledger):
        await _note(tracker, logs, orders)
        save()


async def _note(tracker: Tracker, logs: StageLogs, orders: Sequence[Order]) -> None:
    ledger = logs.ledger
    await logs.load_jobs()
    # What the trigger had seen went with it.
    await tracker.look(by=time.time())
    for order in orders:
        progress = progress_of(ledger)
        failed = Slots.joined(slots for outcome, slots in progress.ended.items() if outcome != COMPLETED)
        slots = failed if order.names is None else slots_of(logs, [name for name in order.names if name in logs.named])
        slots = slots & progress.unfinished if order.action == "stop" else slots - progress.unfinished
        names = report.defused(report.some_names(logs.jobs, slots))
        if not slots:
            tracker.log.info("A user has asked to %s jobs, none of which is in a state for that now.", order.action)
        elif order.action == "stop":
            tracker.log.info("Stopping %s, as a user has asked.", names)
            withdraw(ledger, slots, time.time())
        elif why := refusal(ledger, slots):
            tracker.log.warning("Not running %s again, as a user has asked. %s", names, why)
        else:
            tracker.log.info("Running %s again, as a user has asked.", names)
            _redo(ledger, slots)
        ledger.current.orders_done += 1
        tracker.draw_conclusions()


def _redo(ledger: Ledger, slots: Slots) -> None:
    ledger.current.withdrawn -= slots
    ledger.current.over_budget -= slots
    for submission, own in last_attempts(ledger.submissions, slots):
        submission.redone |= own
