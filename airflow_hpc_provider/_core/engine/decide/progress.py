"""Where each job of a stage stands, and what a look changes. Pure."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from airflow_hpc_provider._core.engine.decide import bad_nodes, core_hours, quorums
from airflow_hpc_provider._core.model.answers import Accepted
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider._core.model.outcomes import (
    COMPLETED,
    OVER_BUDGET,
    PRUNED,
    RECALLED,
    UPSTREAM_FAILED,
    status_of,
)
from airflow_hpc_provider._core.model.slots import Slots, Tally
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider.models.results import StageStatus

_FOREVER = 2**62
_KILLED = ("lost", "exit_code")


@dataclass
class SlotProgress:
    """The manifest's slots, each in exactly one of ``due``, ``waiting``, ``live`` and ``ended``."""

    #: To be submitted, for the first time or again.
    due: Slots
    live: Slots
    running: Slots
    #: Those that will not run again in this try, by outcome.
    ended: dict[str, Slots]
    total: int
    needed: int = 0
    #: Those of ``due`` that go on with another slice.
    continuing: Slots = field(default_factory=Slots)
    #: Not in the queue, and what becomes of them is up to other jobs.
    waiting: Slots = field(default_factory=Slots)
    #: An allocation, or a job that builds an environment, has yet to end.
    allocated: bool = False

    @property
    def unfinished(self) -> Slots:
        return self.due | self.waiting | self.live

    @property
    def over(self) -> bool:
        return not (self.due or self.waiting or self.live or self.allocated)

    @property
    def completed(self) -> int:
        return len(self.ended.get(COMPLETED, ()))

    @property
    def hopeless(self) -> bool:
        return self.completed + len(self.due) + len(self.waiting) + len(self.live) < self.needed


def progress_of(ledger: Ledger) -> SlotProgress:
    settled, dropped = ledger.settled, ledger.search.dropped
    unseen, withdrawn = ledger.slots - settled, ledger.current.withdrawn | dropped
    ended: dict[str, Slots] = defaultdict(Slots)
    progress = SlotProgress(Slots(), Slots(), Slots(), ended, len(ledger.slots))
    progress.allocated = any(each.is_for_the_stage and each.is_live for each in ledger.submissions)
    redone = Slots()
    for submission in reversed(ledger.submissions):
        if not (latest := unseen & submission.tried):
            continue
        unseen -= latest
        if submission.redone:
            redone |= latest & submission.redone
            latest -= redone
        progress.live |= latest & submission.live
        progress.running |= latest & submission.running
        for outcome, slots in submission.ended.items():
            ended[outcome] |= latest & slots

    unseen |= redone
    progress.due, cancelled = unseen - withdrawn, unseen & withdrawn
    if failed := Slots.joined(slots for outcome, slots in ended.items() if outcome != COMPLETED):
        again, progress.continuing = _to_run_again(ledger, failed - withdrawn)
        # A job that is withdrawn between two slices has not failed.
        stopped = failed & withdrawn if ledger.rules.continue_on else Slots()
        _, between = _to_run_again(ledger, stopped, only_this_try=True)
        _take_out(ended, again | between)
        progress.due |= again
        cancelled |= between
    ended["cancelled"] |= cancelled
    for outcome, slots in ((OVER_BUDGET, ledger.current.over_budget), (PRUNED, ledger.search.pruned)):
        if slots and (stopped := (slots & ledger.slots) - progress.live - ended[COMPLETED] - settled):
            _take_out(ended, stopped)
            ended[outcome] |= stopped
    for outcome, slots in ledger.logs.verdicts.items():
        ended[outcome] |= slots & ledger.slots
    if ledger.after or ledger.quorums:
        _heed_parents(progress, ledger, withdrawn, settled)

    judged = progress.total - len((dropped & ledger.slots) - ended[COMPLETED])
    progress.needed = math.ceil(round(ledger.rules.min_success_ratio * judged, 9))
    progress.ended = {outcome: slots for outcome, slots in ended.items() if slots}
    return progress


def last_attempts(submissions: Sequence[Submission], slots: Slots) -> Iterator[tuple[Submission, Slots]]:
    """A job that was recalled never started, so the submission before that has its last attempt."""
    for submission in reversed(submissions):
        if own := slots & submission.tried:
            slots = slots - own
            yield submission, own


def _to_run_again(ledger: Ledger, failed: Slots, *, only_this_try: bool = False) -> tuple[Slots, Slots]:
    """Those of the failed jobs that this try owes a run, and those of them for which it is another slice."""
    current, rules = ledger.current, ledger.rules
    again, retried, continued = Slots(), Slots(), Slots()
    spent, slices = Tally(), Tally()
    unseen, adopted = Slots(failed), Slots(current.adopted)
    for submission in reversed(ledger.submissions) if failed else ():
        if own := failed & submission.tried:
            latest, cut = own & unseen, own & submission.ended_by(rules.continue_on)
            void = submission.ended_by([UPSTREAM_FAILED]) | submission.free_retries | submission.redone
            unseen -= latest
            again |= latest & void
            retried |= latest & submission.ended_by(rules.retry_on)
            continued |= latest & cut
            if submission.try_number != current.number:
                own &= adopted
                adopted -= own
            slices.add(own & cut)
            spent.add(own - cut - void)
    again |= ((failed - spent.above(0)) | (retried - spent.above(rules.retry_max))) - continued
    continued -= slices.above(rules.max_slices - 1)
    return again | continued, continued & slices.above(0) if only_this_try else continued


def _heed_parents(progress: SlotProgress, ledger: Ledger, withdrawn: Slots, settled: Slots) -> None:
    ended, graph, (held, starved, _) = progress.ended, ledger.graph, quorums.gatherers(ledger)
    held, starved = held - withdrawn, starved - withdrawn
    # An ending means nothing while a parent's is open: the scheduler may only have given up waiting.
    progress.waiting = (
        (held | graph.descendants(progress.due | progress.live | held)) - progress.live - settled - withdrawn
    )
    _take_out(ended, progress.waiting)
    failed = Slots.joined(slots for outcome, slots in ended.items() if status_of(outcome) == "failed")
    cancelled = Slots.joined(slots for outcome, slots in ended.items() if status_of(outcome) == "cancelled")
    doomed = starved | graph.descendants(failed | starved) | (graph.descendants(cancelled) - withdrawn)
    doomed -= progress.live | settled
    _take_out(ended, doomed)
    ended[UPSTREAM_FAILED] |= doomed
    # A job is sent again only when those that waited for its last attempt have left the queue.
    progress.waiting = (progress.waiting | (graph.ancestors(progress.live) & progress.due)) - doomed
    progress.due -= progress.waiting | doomed
    progress.continuing &= progress.due


def _take_out(ended: Mapping[str, Slots], slots: Slots) -> None:
    for each in ended.values():
        each -= slots


def awaits_proposal(ledger: Ledger, progress: SlotProgress) -> bool:
    search, has_failed = ledger.search, ledger.rules.fail_fast and progress.hopeless
    if not search.proposing or search.stopped or ledger.current.closed or has_failed:
        return False
    return search.has_reports or search.answered != ledger.logs.results.entries or bool(unsettled(ledger, progress))


def unsettled(ledger: Ledger, progress: SlotProgress) -> Slots:
    """The jobs that will not run again, and have no result yet."""
    return Slots.joined(progress.ended.values()) - ledger.settled


def stage_status(ledger: Ledger) -> StageStatus:
    progress = progress_of(ledger)
    counts = Counter(queued=len(progress.unfinished - progress.running), running=len(progress.running))
    for outcome, slots in progress.ended.items():
        counts[status_of(outcome)] += len(slots)
    ended = progress.total - len(progress.unfinished)
    if ledger.current.opening or not progress.over or awaits_proposal(ledger, progress):
        status = "running" if progress.running or ended else "queued"
    elif not progress.hopeless:
        status = "completed"
    else:
        status = "failed" if counts["failed"] else "cancelled"
    return StageStatus(
        stage_id=ledger.stage_id,
        status=status,
        completed_jobs=ended,
        total_jobs=progress.total,
        progress=ended / progress.total if progress.total else None,
        counts=dict(+counts),
    )


def note_look(ledger: Ledger, observations: Mapping[int, Observation], now: float, grace: float) -> None:
    """Write a look into the ledger."""
    # A cancel is sent after the first look that finds the job marked.
    sent = ledger.looked_at > (ledger.current.cancelled_at or 0)
    codes = ledger.rules.codes
    for submission in [each for each in ledger.watched() if not each.queue]:
        awaited_since = {slot: since for since, slots in submission.awaiting_evidence.items() for slot in slots}
        awaiting_evidence: dict[int, Slots] = defaultdict(Slots)
        endings: dict[tuple[str, str | None], Slots] = defaultdict(Slots)
        for slot in submission.live:
            seen = observations.get(slot)
            if seen is None:
                if slot in awaited_since:
                    awaiting_evidence[awaited_since[slot]].add(slot)
            elif seen.state == "running":
                submission.running.add(slot)
            elif seen.state == "queued":
                submission.running.discard(slot)
            elif seen.state in LIVE_STATES:
                continue
            elif sent and slot in submission.cancelling and slot not in awaited_since and seen.state in _KILLED:
                # What our own cancelling looks like where the scheduler has no word for it, or no memory.
                endings["cancelled", None].add(slot)
            elif seen.unmet and submission.after:
                # A scheduler that has forgotten a parent may give its child up wrongly. The ledger knows better.
                endings[RECALLED, None].add(slot)
            elif _may_get_evidence(seen, awaited_since.get(slot, _FOREVER) + grace - now):
                awaiting_evidence[awaited_since.get(slot, math.ceil(now))].add(slot)
            else:
                endings[seen.state, seen.note].add(slot)
        submission.awaiting_evidence = dict(awaiting_evidence)
        for (outcome, note), slots in endings.items():
            recalled = outcome == "cancelled" and submission.throttle == 0 and ledger.throttle_refusal
            for slot in slots:
                core_hours.charge(submission, slot, observations[slot])
                bad_nodes.note(ledger, submission, {slot}, outcome, observations[slot].nodes)
            submission.end(slots, RECALLED if recalled and slots <= submission.cancelling else outcome, note)
            for slot in slots if codes and status_of(outcome) == "failed" else ():
                if (code := observations[slot].code) is not None and code in codes:
                    submission.codes.setdefault(code, Slots()).add(slot)
    ledger.looked_at = now


def _may_get_evidence(seen: Observation, seconds_left: float) -> bool:
    return seen.provisional and seconds_left > 0


def accept(submission: Submission, answer: Accepted) -> None:
    submission.native_id = answer.native_id
    submission.notes.pop("unanswered", None)
    if answer.refused:
        submission.end(answer.refused, "rejected", answer.reason)


def withdraw(ledger: Ledger, slots: Set[int], now: float) -> None:
    """Run no more of these jobs in this try, and mark the live ones for cancelling."""
    ledger.current.withdrawn |= ledger.slots & slots
    mark_cancelling(ledger, slots, now)


def mark_cancelling(ledger: Ledger, slots: Set[int], now: float) -> None:
    for submission in ledger.submissions:
        if fresh := (submission.live & slots) - submission.cancelling:
            submission.cancelling |= fresh
            ledger.current.cancelled_at = now


def live_ids(ledger: Ledger, slots: Slots | None = None) -> str:
    """Names live jobs, all or some, as a user would look them up."""
    live = [sub for sub in ledger.submissions if (sub.is_live if slots is None else sub.live & slots)]
    packed = ["the packed jobs"] if any(sub.queue for sub in live) else []
    return ", ".join([*(sub.native_id or f"a job named *{sub.label}" for sub in live if not sub.queue), *packed])


def stranded(ledger: Ledger) -> Slots:
    """The held jobs that cannot be released, and so must be recalled."""
    held = (sub for sub in ledger.watched() if sub.throttle == 0) if ledger.throttle_refusal else ()
    return Slots.joined(sub.live - sub.cancelling for sub in held)


def live_slots(ledger: Ledger) -> Slots:
    """Also those of earlier manifests."""
    return Slots.joined(submission.live for submission in ledger.submissions)


def cancelling(ledger: Ledger) -> Slots:
    """The jobs whose cancelling has not been confirmed."""
    return Slots.joined(sub.cancelling & sub.live for sub in ledger.submissions if sub.cancelling)
