"""How many allocations a stage needs, and when it has had enough. Pure."""

import math
from collections.abc import Iterator

from airflow_hpc_provider._core.engine.decide import core_hours
from airflow_hpc_provider._core.engine.decide.progress import (
    SlotProgress,
    awaits_proposal,
    mark_cancelling,
    progress_of,
    withdraw,
)
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED, REASONS
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Allocation, Submission

MOST_EMPTY_ALLOCATIONS = 3


def held_by(ledger: Ledger, own: Allocation) -> Iterator[tuple[Submission, Slots]]:
    """An allocation's live jobs, with their queues."""
    for queue in ledger.submissions if own.held else ():
        if queue.token in own.held and (held := own.held[queue.token] & queue.live):
            yield queue, held


def unheld(ledger: Ledger, queue: Submission) -> Slots:
    return queue.live - Slots.joined(
        own.held.get(queue.token, ()) for _, own in ledger.allocations() if not own.released
    )


def ready(ledger: Ledger) -> list[tuple[Submission, Slots]]:
    """The jobs that an allocation could start now and that none has, with their queues."""
    found, completed = [], None
    for queue in (sub for sub in ledger.watched() if sub.queue):
        slots = unheld(ledger, queue) - queue.cancelling
        if queue.after and slots:
            completed = completed or set(progress_of(ledger).ended.get(COMPLETED, ()))
            slots = Slots(slot for slot in slots if ledger.graph.parents[slot] <= completed)
        if slots:
            found.append((queue, slots))
    return found


def allocations_due(ledger: Ledger) -> list[int]:
    """For each, the most jobs that it may run at once on a node. No more than the jobs and ``max_concurrent`` fill."""
    current, rules = ledger.current, ledger.rules
    if rules.pack is None or current.opening or current.empty_allocations >= MOST_EMPTY_ALLOCATIONS:
        return []
    live = [own for sub, own in ledger.allocations() if sub.is_live]
    if len(live) >= rules.max_allocations or not (work := ready(ledger)):
        return []
    if not ledger.preassigns:
        work += [each for own in live for each in held_by(ledger, own)]
    filled = round(sum(len(slots) / sub.queue.width for sub, slots in work if sub.queue), 9)
    count = min(math.ceil(filled) - (0 if ledger.preassigns else len(live)), rules.max_allocations - len(live))
    count = core_hours.how_many(core_hours.room(ledger), core_hours.price_of(ledger, rules.pack), count)
    nodes, cpus = rules.pack.nodes or 1, rules.pack.cpus or 1
    if rules.max_concurrent is None or count <= 0:
        return [cpus] * count
    left = rules.max_concurrent // nodes - sum(own.lanes for own in live)
    usual = math.ceil(round(sum(len(slots) for _, slots in work) / filled / nodes, 6))
    count = min(count, math.ceil(left / usual))
    # Later jobs may be smaller, so each gets at least what it would if all allocations were live.
    most = min(max(usual, rules.max_concurrent // nodes // rules.max_allocations), cpus)
    return [min((left + at) // count, most) for at in range(count)]


def may_get_more(ledger: Ledger, progress: SlotProgress) -> bool:
    """A worker may yet queue jobs, for which an allocation is worth keeping."""
    if ledger.preassigns or ledger.current.closed or not ledger.rules.idle_timeout:
        return False
    return bool(progress.waiting or (ledger.gives_early and progress.unfinished)) or awaits_proposal(ledger, progress)


def to_dismiss(ledger: Ledger, progress: SlotProgress) -> list[Submission]:
    """The allocations that would wait for jobs in vain."""
    waiting = [sub for sub, own in ledger.allocations() if own.waits and sub.is_live and not sub.cancelling]
    return waiting if waiting and not progress.due and not may_get_more(ledger, progress) else []


def unreleased(ledger: Ledger) -> list[Submission]:
    """The allocations that were given their jobs beforehand, and whose results a worker has yet to fetch."""
    return (
        [sub for sub, own in ledger.allocations() if not sub.is_live and not own.released] if ledger.preassigns else []
    )


def conclude(ledger: Ledger, now: float) -> None:
    """Mark the allocations that are not needed, and the jobs for which none can be had. Can be repeated."""
    current, allocations = ledger.current, ledger.allocations()
    if _is_out_of_hours(ledger):
        current.over_budget |= progress_of(ledger).unfinished
        current.closed = True
        withdraw(ledger, ledger.slots, now)
    if not allocations:
        return
    for submission, own in allocations if ledger.preassigns else ():
        # Nothing reaches a job that was preassigned, but through its allocation.
        if submission.is_live and any(held & queue.cancelling for queue, held in held_by(ledger, own)):
            own.interrupted = True
            mark_cancelling(ledger, submission.slots, now)
    if current.opening:
        return
    progress = progress_of(ledger)
    if not progress.unfinished and not awaits_proposal(ledger, progress):
        # Only allocations that are still queued need a cancel. One that runs finds no job, and ends by itself.
        mark_cancelling(ledger, Slots.joined(sub.slots - sub.running for sub, own in allocations if not own.read), now)
    elif (
        current.empty_allocations >= MOST_EMPTY_ALLOCATIONS
        and not current.gave_up
        and not any(sub.is_live for sub, _ in allocations)
    ):
        outcome, how = cause(last := allocations[-1][0])
        lead = (
            "its allocation"
            if outcome == "rejected"
            else f"{MOST_EMPTY_ALLOCATIONS} allocations in a row finished no job; the last"
        )
        current.gave_up = outcome, f"was not run: {lead} {how}" + (f" (id {last.native_id})" if last.native_id else "")
        current.closed = True
        withdraw(ledger, ledger.slots, now)


def _is_out_of_hours(ledger: Ledger) -> bool:
    price = core_hours.price_of(ledger, ledger.rules.pack)
    if (
        price is None
        or ledger.current.opening
        or unreleased(ledger)
        or any(sub.is_live for sub, _ in ledger.allocations())
    ):
        return False
    return not core_hours.how_many(core_hours.room(ledger), price, 1) and bool(ready(ledger))


def cause(submission: Submission) -> tuple[str, str]:
    """The outcome that an allocation's end gives to jobs, and words for it that follow "its allocation"."""
    own, ((slot, ending),) = submission.allocation, submission.outcomes().items()
    assert own
    note = submission.note_on(slot, ending)
    if own.interrupted:
        return "preempted", "was requeued, or stopped for another job's sake"
    if ending == "rejected":
        return ending, f"was refused. {note}"
    if ending in (COMPLETED, "exit_code"):
        return "node_failure", own.note or f"ended early; see jobs/{slot}/1.err in the stage folder"
    return ending, note or REASONS[ending]


def allocation_ids(ledger: Ledger, slots: Slots) -> dict[tuple[str, int], str | None]:
    """For the attempts of some jobs, by token and slot, the scheduler's id of the allocation that had each."""
    held = ((sub, token, claimed) for sub, own in ledger.allocations() for token, claimed in own.held.items())
    return {(token, slot): sub.native_id for sub, token, claimed in held for slot in claimed & slots}
