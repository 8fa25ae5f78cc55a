"""Writes what the runners tell, and what an allocation's end means for its jobs, into the ledger. Pure."""

from collections.abc import Mapping
from dataclasses import replace

from airflow_hpc_provider._core.engine.decide import autoscale, bad_nodes
from airflow_hpc_provider._core.engine.decide.progress import accept, mark_cancelling, note_look
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED, RECALLED
from airflow_hpc_provider._core.model.packing import CUT, PUBLISHED, News, Question, RunNews
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Allocation, Submission

_NOTES = {
    "timeout": "ran for longer than its walltime",
    "out_of_memory": "used more memory than it asked for, or than its allocation had left",
}


def question(ledger: Ledger, look: Mapping[int, Observation]) -> Question:
    """What to read, after the scheduler has been asked about the allocations."""
    runs = {min(sub.slots): dict(sub.allocation.read) for sub in ledger.watched() if sub.allocation}
    is_last = bool(runs) and not any(slot in look and look[slot].is_live for slot in runs)
    asked = (sub for sub in ledger.watched() if sub.queue and (is_last or not sub.live.isdisjoint(sub.cancelling)))
    return Question(ledger, runs, {sub.token: sub.slots for sub in asked})


def note(ledger: Ledger, look: dict[int, Observation], news: News, now: float, grace: float) -> None:
    """As ``note_look``. The look gains what is known of when packed jobs ran."""
    allocations = [(sub, own) for sub, own in ledger.allocations() if sub.native_id and sub.is_live]
    for submission, own in allocations:
        slot = min(submission.slots)
        seen, run = look.get(slot), news.runs.get(slot)
        if seen and seen.state == "queued" and submission.running and not ledger.preassigns:
            own.interrupted = True
            mark_cancelling(ledger, submission.slots, now)
        if ledger.preassigns:
            for queue, held in autoscale.held_by(ledger, own):
                queue.running = queue.running | held if seen and seen.state == "running" else queue.running - held
        elif run:
            take_events(ledger, own, run)
            if seen and not seen.is_live and run.is_partial:
                del look[slot]
            elif seen and not seen.is_live and not _has_told_all(ledger, own):
                if not submission.cancelling:
                    look[slot] = replace(seen, provisional=True)
                elif own.read and (own.interrupted or ledger.current.opening):
                    # Its jobs are to be sent again, so its last events are worth the wait. Other cancels are urgent.
                    look[slot] = Observation("cancelled", provisional=True)
    note_look(ledger, look, now, grace)
    for submission, own in allocations:
        if submission.is_live:
            continue
        # What the jobs that were preassigned have done comes back in a file, which only a worker fetches.
        if not (ledger.preassigns and own.held):
            for queue, held in autoscale.held_by(ledger, own):
                if stopped := held & queue.cancelling:
                    queue.end(stopped, "cancelled")
            release(ledger, submission)
    _settle_unclaimed(ledger, news)
    if ledger.is_listed:
        look |= _observations(ledger, news)


def take_events(ledger: Ledger, own: Allocation, run: RunNews) -> None:
    queues = {sub.token: sub for sub in ledger.submissions if sub.queue and (sub.is_live or sub.token in own.held)}
    for token in own.held.keys() & queues if ledger.preassigns else ():
        # So far, they only counted as running because their allocation was.
        queues[token].running -= own.held[token]
    own.read, own.gone = own.read | run.read, sorted(run.gone.union(own.gone))
    own.note, own.interrupted = run.note or own.note, own.interrupted or run.restarted
    own.hosts = own.hosts | run.hosts
    for token in run.claimed.keys() & queues:
        # The reply to its publishing may have been lost, and these events are not read again.
        accept(queues[token], PUBLISHED)
        own.held.setdefault(token, Slots()).update(run.claimed[token] & queues[token].slots)
    for token in run.started.keys() & queues:
        queues[token].running |= run.started[token] & queues[token].live
    for (runner, token, outcome, code), slots in run.ended.items():
        if (queue := queues.get(token)) is None or outcome == CUT:
            continue
        # A cancel is confirmed before the allocation's archive is read, and that may show that it came too late.
        late = queue.ended_by(["cancelled"]) if ledger.preassigns and outcome == COMPLETED else Slots()
        if ended := slots & (queue.live | late):
            queue.end(ended, outcome, _NOTES.get(outcome))
            bad_nodes.note(ledger, queue, ended, outcome, own.hosts.get(runner))
            if code in ledger.rules.codes and outcome in ("exit_code", "timeout"):
                queue.codes.setdefault(code, Slots()).update(ended)
            own.finished_a_job, ledger.current.empty_allocations = True, 0


def release(ledger: Ledger, submission: Submission, unknown: str | None = None) -> None:
    """Decide on the jobs that an ended allocation leaves unfinished. ``unknown`` says why its events are missing."""
    own, (slot,) = submission.allocation, submission.slots
    assert own
    ending = submission.outcomes()[slot]
    outcome, how = autoscale.cause(submission)
    # A machine that dies takes the last of what was written with it, whatever the scheduler calls that end.
    is_blind = unknown is not None or not _has_told_all(ledger, own)
    for queue, held in autoscale.held_by(ledger, own):
        assert queue.queue
        cut = _may_have_started(held, queue, is_blind)
        if not unknown and (own.interrupted or ending == "timeout"):
            earlier = (each.free_retries for each in ledger.submissions if each.try_number == queue.try_number)
            queue.queue.free_retries |= cut - Slots.joined(earlier)
        said = (
            f"may have been cut off: its allocation {how}, and {unknown}"
            if unknown
            else f"was cut off: its allocation {how}"
        )
        if cut:
            queue.end(cut, outcome, said)
        if held - cut:
            queue.end(held - cut, RECALLED)
    own.released = True
    if (
        not own.finished_a_job
        and not submission.cancelling
        and (ending != COMPLETED or own.held or autoscale.ready(ledger))
    ):
        ledger.current.empty_allocations += 1


def _may_have_started(held: Slots, queue: Submission, is_blind: bool) -> Slots:
    return held if is_blind else held & queue.running


def _has_told_all(ledger: Ledger, own: Allocation) -> bool:
    nodes = (ledger.rules.pack and ledger.rules.pack.nodes) or 1
    return len(own.gone) >= nodes and own.read.keys() <= set(own.gone)


def _settle_unclaimed(ledger: Ledger, news: News) -> None:
    """The cancelled jobs that will never start, and those whose runner died between claiming them and saying so."""
    allocations = ledger.allocations()
    is_quiet = not any(sub.is_live for sub, _ in allocations)
    # One that the scheduler has lost sight of may be running them.
    orphaned = "lost" if any("lost" in sub.ended and sub.ended["lost"] for sub, _ in allocations) else RECALLED
    for queue in [sub for sub in ledger.watched() if sub.queue]:
        if ledger.preassigns:
            running = (own.held.get(queue.token, ()) for sub, own in allocations if sub.is_live)
            stopped = (queue.live & queue.cancelling) - Slots.joined(running)
        elif found := news.queues.get(queue.token):
            stopped = (queue.live & queue.cancelling & found.marked) - found.claimed
            if is_quiet and (orphans := autoscale.unheld(ledger, queue) & found.claimed):
                queue.end(orphans, orphaned)
        else:
            continue
        if stopped:
            queue.end(stopped, *(ledger.current.gave_up or ("cancelled",)))


def _observations(ledger: Ledger, news: News) -> dict[int, Observation]:
    found: dict[int, Observation] = {}
    waiting = Observation("queued", note="waiting for room in an allocation")
    for queue in ledger.watched():
        if queue.queue:
            found |= dict.fromkeys(queue.live - queue.running, waiting)
    for run in news.runs.values():
        for slot, (start, *end) in run.times.items():
            found.setdefault(slot, Observation("running", started_at=start, ended_at=end[0] if end else None))
    return found
