"""What a worker has to do next, and whether that is worth waking one. Pure."""

import enum

from airflow_hpc_provider._core.engine.decide import autoscale, core_hours, quorums
from airflow_hpc_provider._core.engine.decide.planning import may_probe, sendable
from airflow_hpc_provider._core.engine.decide.progress import (
    SlotProgress,
    awaits_proposal,
    cancelling,
    stranded,
    unsettled,
)
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.model.slots import Slots

# Under a cap on submitted jobs, a worker is woken at once when this share of the room is free.
_REFILL = 0.25
_POLLS_BETWEEN_REMOVALS = 10


class Action(enum.Enum):
    OPEN = enum.auto()
    #: Take back held jobs that the site will not release.
    RECALL = enum.auto()
    #: Fetch what the ended allocations send back, where no folder is shared.
    RELEASE = enum.auto()
    #: Read the results that cannot wait for the stage's end.
    SETTLE = enum.auto()
    PROPOSE = enum.auto()
    #: Look up a submission whose reply was lost.
    CONFIRM = enum.auto()
    ALLOCATE = enum.auto()
    #: See how the environments stand that jobs wait for. A worker is woken only when a build has ended.
    BUILD = enum.auto()
    SEND = enum.auto()
    #: Try whether jobs can wait for their parents in the queue. No worker is woken for it.
    SEND_AHEAD = enum.auto()
    #: A worker that has pruned jobs sees them end, which spares waking another to fill their places.
    STOP_PRUNED = enum.auto()
    #: Let allocations go that wait for more jobs.
    DISMISS = enum.auto()
    REMOVE_TEMPORARY = enum.auto()
    FINISH = enum.auto()


def next_actions(ledger: Ledger, progress: SlotProgress) -> set[Action]:
    if ledger.current.opening:
        return {Action.OPEN} if ledger.unconfirmed() or not cancelling(ledger) else set()
    proposing = awaits_proposal(ledger, progress)
    is_awaited = ledger.gives_early or quorums.wait_only_for_reading(ledger, progress.unfinished)
    has_unsent_cancel = ledger.looked_at <= (ledger.current.cancelled_at or 0)
    conditions = {
        Action.RECALL: stranded(ledger),
        Action.RELEASE: autoscale.unreleased(ledger),
        Action.SETTLE: is_awaited and unsettled(ledger, progress),
        Action.PROPOSE: proposing,
        Action.CONFIRM: ledger.unconfirmed(),
        Action.ALLOCATE: autoscale.allocations_due(ledger),
        Action.BUILD: ledger.current.building,
        Action.SEND: progress.due and not ledger.current.building,
        Action.SEND_AHEAD: progress.waiting,
        Action.STOP_PRUNED: has_unsent_cancel and ledger.search.pruned & progress.live,
        Action.DISMISS: autoscale.to_dismiss(ledger, progress),
        Action.REMOVE_TEMPORARY: spent_makers(ledger, progress),
        Action.FINISH: progress.over and not proposing,
    }
    return {action for action, holds in conditions.items() if holds}


def spent_makers(ledger: Ledger, progress: SlotProgress) -> Slots:
    """The jobs whose temporary outputs can go: they and their children have completed, and no more can come."""
    completed, search = progress.ended.get(COMPLETED, Slots()), ledger.search
    if not (makers := ledger.temporary & completed):
        return makers
    if search.proposing and not search.stopped and (not progress.over or awaits_proposal(ledger, progress)):
        return Slots()
    others = ledger.slots - completed
    parents = (ledger.graph.parents[slot] for slot in others & ledger.graph.parents)
    return makers - Slots.joined([*parents, *(quorums.parents_of(ledger, slot) for slot in others & ledger.quorums)])


def needs_worker(
    ledger: Ledger, progress: SlotProgress, throttles: bool, site: Site, now: float, *, gather: bool = True
) -> bool:
    current = ledger.current
    if cancel_overdue(ledger, site, now):
        return True
    if now < current.not_before:
        return False
    actions = next_actions(ledger, progress) - {Action.SEND_AHEAD, Action.STOP_PRUNED}
    if not current.has_built:
        actions.discard(Action.BUILD)
    if now < current.worked_at + _POLLS_BETWEEN_REMOVALS * ledger.rules.poll_interval:
        actions.discard(Action.REMOVE_TEMPORARY)
    if actions != {Action.SEND}:
        return bool(actions)
    if progress.live and core_hours.room(ledger) < current.hours_awaited:
        return False
    ready = sendable(ledger, progress, throttles)
    # Each waking costs a worker some seconds, so what has become due is gathered for a poll_interval.
    rested = not gather or bool(progress.continuing) or now >= current.worked_at + ledger.rules.poll_interval
    if not ready or current.submit_limit is None:
        return bool(ready) and rested
    free = current.submit_limit - len(progress.live)
    if free <= 0:
        return may_probe(ledger, site, now)
    return rested or free >= min(ready, current.submit_limit * _REFILL)


def cancel_patience(site: Site) -> float:
    """How long a deferred task waits for a cancel to be confirmed."""
    return max(10 * site.grace_period, 60)


def cancel_overdue(ledger: Ledger, site: Site, now: float) -> bool:
    since = ledger.current.cancelled_at
    return since is not None and now >= since + cancel_patience(site) and bool(cancelling(ledger))
