"""Where each job of a stage stands, and what a look changes. Pure."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from airflow_hpc_provider._core.model.answers import Accepted
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED, RECALLED, status_of
from airflow_hpc_provider.models.results import StageStatus

_FOREVER = 2**62
_KILLED = ("lost", "exit_code")


@dataclass(frozen=True)
class SlotProgress:
    """The manifest's slots, each in exactly one of ``due``, ``live`` and ``ended``."""

    #: To be submitted, for the first time or again.
    due: set[int]
    live: set[int]
    running: set[int]
    #: Those that will not run again in this try, by outcome.
    ended: dict[str, set[int]]
    total: int
    needed: int

    @property
    def over(self) -> bool:
        return not self.due and not self.live

    @property
    def completed(self) -> int:
        return len(self.ended.get(COMPLETED, ()))

    @property
    def hopeless(self) -> bool:
        return self.completed + len(self.due) + len(self.live) < self.needed


def progress_of(ledger: Ledger) -> SlotProgress:
    current, rules = ledger.current, ledger.rules
    unseen = set(ledger.slots)
    live: set[int] = set()
    running: set[int] = set()
    ended: dict[str, set[int]] = defaultdict(set)
    for submission in reversed(ledger.submissions):
        latest = unseen & submission.tried
        unseen -= latest
        live |= latest & submission.live
        running |= latest & submission.running
        for outcome, slots in submission.ended.items():
            ended[outcome] |= latest & slots

    failures = {outcome: slots for outcome, slots in ended.items() if outcome != COMPLETED}
    failed = set().union(*failures.values())
    this_try = (sub.tried for sub in ledger.submissions if sub.try_number == current.number)
    attempts = Counter(chain.from_iterable(failed & slots for slots in (current.adopted, *this_try)))
    due = unseen - current.withdrawn
    for outcome, slots in failures.items():
        allowed = 1 + (rules.retry_max if outcome in rules.retry_on else 0)
        again = {slot for slot in slots - current.withdrawn if attempts[slot] < allowed}
        slots -= again
        due |= again
    ended["cancelled"] |= unseen & current.withdrawn

    total = len(ledger.slots)
    needed = math.ceil(round(rules.min_success_ratio * total, 9))
    return SlotProgress(due, live, running, {key: slots for key, slots in ended.items() if slots}, total, needed)


def stage_status(ledger: Ledger) -> StageStatus:
    progress = progress_of(ledger)
    counts = Counter(queued=len(progress.due) + len(progress.live - progress.running), running=len(progress.running))
    for outcome, slots in progress.ended.items():
        counts[status_of(outcome)] += len(slots)
    ended = progress.total - len(progress.due) - len(progress.live)
    if ledger.current.opening or not progress.over:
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
    for submission in list(ledger.watched()):
        first_doubted = {slot: since for since, slots in submission.doubted.items() for slot in slots}
        doubted: dict[int, set[int]] = defaultdict(set)
        endings: dict[tuple[str, str | None], set[int]] = defaultdict(set)
        for slot in submission.live:
            seen = observations.get(slot)
            if seen is None:
                if slot in first_doubted:
                    doubted[first_doubted[slot]].add(slot)
            elif seen.state == "running":
                submission.running.add(slot)
            elif seen.state == "queued":
                submission.running.discard(slot)
            elif seen.state in LIVE_STATES:
                continue
            elif sent and slot in submission.cancelling and slot not in first_doubted and seen.state in _KILLED:
                # What our own cancelling looks like where the scheduler has no word for it, or no memory.
                endings["cancelled", None].add(slot)
            elif seen.provisional and now < first_doubted.get(slot, _FOREVER) + grace:
                doubted[first_doubted.get(slot, math.ceil(now))].add(slot)
            else:
                endings[seen.state, seen.note].add(slot)
        submission.doubted = dict(doubted)
        for (outcome, note), slots in endings.items():
            recalled = outcome == "cancelled" and submission.throttle == 0 and ledger.throttle_refusal
            submission.end(slots, RECALLED if recalled and slots <= submission.cancelling else outcome, note)
    ledger.looked_at = now


def accept(submission: Submission, answer: Accepted) -> None:
    submission.native_id = answer.native_id
    submission.notes.pop("unanswered", None)
    if answer.refused:
        submission.end(set(answer.refused), "rejected", answer.reason)


def withdraw(ledger: Ledger, slots: set[int], now: float) -> None:
    """Run no more of these jobs in this try, and mark the live ones for cancelling."""
    ledger.current.withdrawn |= slots & ledger.slots
    mark_cancelling(ledger, slots, now)


def mark_cancelling(ledger: Ledger, slots: set[int], now: float) -> None:
    for submission in ledger.submissions:
        if fresh := (slots & submission.live) - submission.cancelling:
            submission.cancelling |= fresh
            ledger.current.cancelled_at = now


def live_ids(ledger: Ledger, slots: set[int] | None = None) -> str:
    """Names live jobs, all or some, as a user would look them up."""
    live = (sub for sub in ledger.submissions if (sub.is_live if slots is None else sub.live & slots))
    return ", ".join(sub.native_id or f"a job named *{sub.label}" for sub in live)


def stranded(ledger: Ledger) -> set[int]:
    """The held jobs that cannot be released, and so must be recalled."""
    held = (sub for sub in ledger.watched() if sub.throttle == 0) if ledger.throttle_refusal else ()
    return set().union(*(sub.live - sub.cancelling for sub in held))


def live_slots(ledger: Ledger) -> set[int]:
    """Also those of earlier manifests."""
    return set().union(*(submission.live for submission in ledger.submissions))


def cancelling(ledger: Ledger) -> set[int]:
    """The jobs whose cancelling has not been confirmed."""
    return set().union(*(sub.cancelling & sub.live for sub in ledger.submissions if sub.cancelling))
