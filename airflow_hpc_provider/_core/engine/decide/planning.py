"""What to submit next, and how to share ``max_concurrent``. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

from airflow_hpc_provider._core.engine.decide import bad_nodes, core_hours, quorums, resources
from airflow_hpc_provider._core.engine.decide.dependencies import ANY, After, Lookahead
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.packing import QueuePlan
from airflow_hpc_provider._core.model.references import SubmissionRef, revision_of
from airflow_hpc_provider._core.model.scratch import ScratchPlan, margin_for
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.model.sizes import MOST_PACKED
from airflow_hpc_provider._core.model.slots import Slots, format_ranges
from airflow_hpc_provider._core.model.submission import Queue, Submission
from airflow_hpc_provider._core.schedulers.base import Batch

# The ledger is stored before and after each round of submissions.
_ROUND = 100
_SHORTAGES = ("out_of_memory", "timeout")


def plan(
    ledger: Ledger,
    progress: SlotProgress,
    jobs: Mapping[int, FrozenJob],
    most: int,
    now: float,
    *,
    avoids_nodes: bool = False,
) -> list[Submission]:
    """The next round of submissions."""
    due = sorted(progress.due, key=lambda slot: jobs[slot].index)[:most]
    avoid = bad_nodes.for_jobs(ledger, due) if avoids_nodes and due else {}

    def by_nodes(alike: list[int]) -> Iterable[tuple[list[int], After]]:
        groups = defaultdict(list)
        for slot in alike:
            groups[avoid.get(slot)].append(slot)
        return ((slots, {}) for slots in groups.values())

    made = _submissions(ledger, ledger.submissions, due, jobs, now, by_nodes if avoid else lambda alike: [(alike, {})])
    for submission in made if avoid else ():
        submission.avoid = avoid.get(min(submission.slots), ())
    return made


def plan_ahead(
    ledger: Ledger, progress: SlotProgress, jobs: Mapping[int, FrozenJob], kinds: Collection[str], now: float
) -> list[Submission]:
    """The next round of those that can wait for their parents in the queue. It may hold many steps of a chain."""
    ahead, made = Lookahead(ledger, progress, kinds), list[Submission]()
    past = [sub for sub in ledger.submissions if not progress.waiting.isdisjoint(sub.slots)]
    while len(made) < _ROUND and (step := _submissions(ledger, past, sorted(ahead.slots), jobs, now, ahead.split)):
        made += step
        if ANY in kinds:
            break
        ahead.go_past(step)
    return made


def _submissions(
    ledger: Ledger,
    earlier: Sequence[Submission],
    due: Sequence[int],
    jobs: Mapping[int, FrozenJob],
    now: float,
    split: Callable[[list[int]], Iterable[tuple[list[int], After]]],
) -> list[Submission]:
    """Jobs go together when they ask for the same and have the same past."""
    rules, wanted = ledger.rules, Slots(due)
    past = [sub for sub in earlier if not wanted.isdisjoint(sub.slots)]
    attempts = Counter(chain.from_iterable(sub.tried & wanted for sub in past))
    slices = Counter(chain.from_iterable(sub.ended_by(rules.continue_on) for sub in past))
    shortages = [Counter(chain.from_iterable(_short_of(reason, sub) for sub in past)) for reason in _SHORTAGES]
    spelled: dict[int, tuple[Request, str]] = {}
    kinds: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for slot in due:
        job = jobs[slot]
        if id(job.request) not in spelled:
            spelled[id(job.request)] = job.request, repr(job.request)
        history = tuple(count[slot] for count in (attempts, slices, *shortages)) if slot in attempts else ()
        alone = slot if job.header is not None else None
        kinds[history, spelled[id(job.request)][1], job.revision, alone, not job.scratch].append(slot)

    def submission(slots: list[int], after: After) -> Submission:
        job = jobs[slots[0]]
        made = Submission(
            slots=Slots(slots), attempt=attempts[job.slot] + 1, try_number=ledger.current.number, submitted_at=now
        )
        made.revision, made.after, made.slice = job.revision, after, slices[job.slot] + 1
        made.scratch = _scratch_plan(ledger, request_in(ledger, made, job)) if job.scratch else None
        made.left_out = {slot: quorums.left_out(ledger, slot) for slot in made.slots & ledger.quorums}
        if rules.warn_before and (walltime := request_in(ledger, made, job).walltime):
            made.warn_after = max(walltime - (made.scratch.margin if made.scratch else 0) - rules.warn_before, 1)
        made.stall_after = rules.stall_timeout
        if not rules.pack:
            made.price = core_hours.price_of(ledger, request_in(ledger, made, job))
        else:
            made.queue = Queue(width=resources.width(rules, request_in(ledger, made, job)))
        return made

    size = MOST_PACKED if rules.pack else ledger.batch_limit
    groups = (group for alike in kinds.values() for group in split(alike))
    # An array whose elements each wait for the element of the same number cannot be split.
    whole = ((slots, after) for slots, after in groups if len(slots) <= size or all(after.values()))
    made = (submission(slots[at : at + size], after) for slots, after in whole for at in range(0, len(slots), size))
    return list(islice(made, _ROUND))


def _scratch_plan(ledger: Ledger, request: Request) -> ScratchPlan:
    rules, current = ledger.rules, ledger.current
    walltime = request.walltime or (rules.pack and rules.pack.walltime) or 0
    may_repeat = bool(rules.continue_on or rules.retry_max or current.number <= current.max_tries)
    return ScratchPlan(walltime=walltime, margin=margin_for(walltime), may_repeat=may_repeat)


def batch_of(ledger: Ledger, submission: Submission, jobs: Mapping[int, FrozenJob]) -> Batch:
    members = [jobs[slot] for slot in sorted(submission.slots)]
    return Batch(submission, members, request_in(ledger, submission, members[0]))


def queue_plan(ledger: Ledger, submission: Submission, jobs: Mapping[int, FrozenJob]) -> QueuePlan:
    request = request_in(ledger, submission, jobs[min(submission.live)])
    awaited = {
        slot: sub.token
        for sub in ledger.submissions
        if sub.token in submission.after
        for slot, element in sub.elements().items()
        if element in submission.after[sub.token]
    }
    if awaited:
        awaited |= dict.fromkeys(submission.slots, submission.token)
    return QueuePlan(
        revision=revision_of(ledger, submission),
        at=submission.submitted_at,
        slots=format_ranges(submission.slots),
        attempt=submission.attempt,
        slice=submission.slice,
        cpus=request.cpus or 1,
        tasks=request.tasks_per_node or 1,
        nodes=request.nodes or 1,
        memory=request.memory or 0,
        gpus=request.gpus or 0,
        walltime=request.walltime or 0,
        timeout=ledger.timeout or 0,
        warn_after=submission.warn_after or 0,
        stall_after=submission.stall_after or 0,
        scratch=submission.scratch,
        avoid=submission.avoid,
        parents={
            slot: [(awaited[each], each) for each in ledger.graph.parents[slot] if each in awaited]
            for slot in (submission.slots if awaited else ())
        },
    )


def request_in(ledger: Ledger, submission: SubmissionRef, job: FrozenJob) -> Request:
    """What a job asks for in one of its attempts."""
    earlier = [sub for sub in ledger.submissions if sub.attempt < submission.attempt] if submission.attempt > 1 else ()
    memory, time = (sum(job.slot in _short_of(reason, sub) for sub in earlier) for reason in _SHORTAGES)
    if not memory and not time:
        return job.request
    return replace(
        job.request,
        memory=_doubled(job.request.memory, memory, ledger.rules.max_memory),
        walltime=_doubled(job.request.walltime, time, ledger.rules.max_walltime),
    )


def shares(ledger: Ledger) -> list[tuple[Submission, int | None]]:
    """The submissions whose throttle should change.

    The oldest take what they can use and leave the rest. A share thus shrinks only as its own jobs end, so
    applying these late, twice or from two places never lets too many run.
    """
    left = ledger.rules.max_concurrent
    changes: list[tuple[Submission, int | None]] = []
    for submission in () if ledger.throttle_refusal else ledger.submissions:
        live = len(submission.live)
        if not live or submission.queue or submission.is_for_the_stage:
            continue
        has = live if submission.throttle is None else min(submission.throttle, live)
        share = live if left is None else min(live, left)
        if share != has and not submission.cancelling >= submission.live:
            changes.append((submission, None if left is None else share))
        if left is not None:
            left = max(left - max(share, len(submission.running)), 0)
    return changes


def postpone(ledger: Ledger, first: float, longest: float, now: float) -> None:
    """Give the worker a pause, which doubles with each in a row."""
    current = ledger.current
    current.not_before = now + min(first * 2 ** min(current.backoff_count, 20), longest)
    current.backoff_count += 1


def wait_for_room(ledger: Ledger, now: float) -> None:
    """After the site has had no room for an allocation or a build."""
    postpone(ledger, ledger.rules.poll_interval, 8 * ledger.rules.poll_interval, now)


def may_probe(ledger: Ledger, site: Site, now: float) -> bool:
    """Our room grows when the user's other jobs end, which only offering one more shows."""
    return ledger.current.submit_limit not in (None, site.max_submitted) and now >= ledger.current.probe_at


def sendable(ledger: Ledger, progress: SlotProgress, throttles: bool) -> int:
    """How many of the due jobs ``max_concurrent`` lets go out."""
    limit = ledger.rules.max_concurrent
    if limit is None or ledger.rules.pack or (throttles and not ledger.throttle_refusal):
        return len(progress.due)
    live = ((len(sub.live), sub.throttle) for sub in ledger.submissions if sub.is_live)
    taken = sum(count if throttle is None else min(count, throttle) for count, throttle in live)
    return min(max(limit - taken, 0), len(progress.due))


def _short_of(reason: str, submission: Submission) -> Slots:
    return submission.ended_by([reason]) - submission.free_retries


def _doubled(asked: int | None, times: int, ceiling: int | None) -> int | None:
    if not times or ceiling is None:
        return asked
    # The site's default is not known here, so there is nothing to double.
    return ceiling if asked is None else max(asked, min(asked << times, ceiling))
