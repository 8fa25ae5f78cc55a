"""Makes a declaration the stage's manifest, at the start of a try."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from airflow_hpc_provider._core.engine.backends import preassigned, secret_files
from airflow_hpc_provider._core.engine.backends.choice import backend_for
from airflow_hpc_provider._core.engine.decide import changes, quorums
from airflow_hpc_provider._core.engine.decide.progress import live_slots, mark_cancelling, progress_of
from airflow_hpc_provider._core.engine.state.entries import Reusable
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.steps import adding, building, intact, republishing, reuse, try_setup
from airflow_hpc_provider._core.engine.steps.rerun import Rerun
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.watch.tracker import Log, Tracker
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Ledger, Search, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources import dependencies
from airflow_hpc_provider._core.sources.freeze import require_distinct
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.layout import job_dir, root_of
from airflow_hpc_provider._core.staging.storage import Storage


async def open_try(
    tracker: Tracker, old: StageLogs, storage: Storage, save: Callable[..., None], declaration: Declaration
) -> StageLogs | None:
    """None while earlier jobs have yet to end. Can be repeated: until its last lines, the old job log stays."""
    ledger, scheduler = tracker.ledger, tracker.watcher.scheduler
    _take_rules(ledger, declaration, scheduler, tracker.log)
    jobs = await declaration.frozen(backend_for(scheduler, ledger), storage, {})
    past = await _past_of(tracker, old, Workspace(ledger, storage, save), declaration, jobs)
    if past is None:
        ledger.current.opening = ledger.current.cleared = False
        return old
    secrets = secret_files.references(jobs, ledger.secrets if past.added else ())
    if past.added:
        require_distinct(past.added, {job.name: job for job in jobs})
    keep = Slots(past.slots[job.digest] for job in chain(jobs, past.added) if job.digest in past.slots)
    if not await _cancel_obsolete_jobs(tracker, keep, reuses=bool(past.slots)):
        return None
    ledger, backend = tracker.ledger, backend_for(scheduler, tracker.ledger)
    for job, slot in zip(jobs, try_setup.slots_for(ledger, (job.digest for job in jobs), past.slots), strict=True):
        # Of a million jobs, each object that need not be a second one counts.
        job.slot = job.index if slot == job.index else slot
    dependencies.bind(jobs, {})

    slots, revision = Slots(job.slot for job in chain(jobs, past.added)), new_revision()
    completed, workspace = _completed(tracker, slots), Workspace(ledger, storage, save)
    building.begin_try(ledger, chain(jobs, past.added))
    if jobs:
        save()
        await backend.define(workspace, revision, jobs, is_first=True)
        await building.define(scheduler, workspace, ledger, jobs)
    # Somebody has built on the results that were given early, so only a clear takes them back.
    goes_on = ledger.gives_early and not ledger.current.cleared
    gives_early = goes_on or bool(declaration.propose or past.reusable)
    logs = StageLogs.begun(old, ledger, len(slots), with_results=goes_on)
    await logs.add_reusable(past.reusable.values())
    reusable, settled = await logs.reusable(), Slots.joined(logs.heads.verdicts.values())
    await logs.add_results(list(adding.results_from_before(ledger, jobs, reusable, settled)))
    ledger.not_reused = {}
    if declaration.reuse_completed is True and old.jobs:
        reuse.explain(tracker, list(_reasons_to_run(jobs, old, completed | live_slots(ledger), past)))
    if ledger.shares_results:
        known = Slots.joined([*logs.heads.verdicts.values(), *(submission.slots for submission in ledger.submissions)])
        wanted = [job for job in jobs if job.slot not in known and job.digest not in past.redone]
        unfinished = [job for job in jobs if job.slot not in completed or job.slot not in known]
        async for some in reuse.take(
            tracker, workspace, wanted, unfinished, {}, proposing=declaration.propose is not None
        ):
            await logs.add_results(some)
            logs.heads.reused.update(each.slot for each in some)
    try_setup.drop_payloads(backend, jobs)
    await logs.add_jobs(jobs + past.added)

    if not goes_on:
        ledger.search, ledger.has_grown = Search(), False
    ledger.logs, ledger.secrets, ledger.gives_early = logs.heads, secrets, gives_early
    ledger.search.proposing = declaration.propose is not None
    _begin(ledger, revision, slots, past.rerun)
    _link(ledger, jobs, past.added, completed)
    save()
    old.delete(unless_in=logs.heads)
    return logs


@dataclass
class _Past:
    """What a try keeps of those before it."""

    rerun: Rerun | None = None
    #: By digest: the slots of the jobs that stay the same, and those that are to run again by the user's wish.
    slots: dict[str, int] = field(default_factory=dict)
    redone: set[str] = field(default_factory=set)
    #: A retry keeps the jobs that were added. A clear forgets them, but may keep their results for ``propose``.
    added: list[FrozenJob] = field(default_factory=list)
    reusable: dict[str, Reusable] = field(default_factory=dict)


async def _past_of(
    tracker: Tracker, old: StageLogs, workspace: Workspace, declaration: Declaration, jobs: Sequence[FrozenJob]
) -> _Past | None:
    """None if the stage has ended and been cleaned up, and its jobs are still the same."""
    ledger, cleared = tracker.ledger, tracker.ledger.current.cleared
    wish = Rerun.asked_of(old.store, ledger)
    reusing = bool(not cleared or declaration.reuse_completed or wish)
    with contextlib.suppress(StageGone):
        if reusing:
            await old.load_jobs()
    past = _Past(wish and wish.resolved(old), {job.digest: slot for slot, job in old.jobs.items() if reusing})
    _adopt_first_digests(past.slots, old, jobs)
    past.redone = {digest for digest, slot in past.slots.items() if past.rerun and slot in past.rerun.afresh}
    past.added = [job for job in old.jobs.values() if job.revision and not cleared]
    for digest in past.redone:
        del past.slots[digest]
    if ledger.archived and past.slots and [past.slots.get(job.digest) for job in (*jobs, *past.added)] == [*old.jobs]:
        if not await republishing.has_lost_any(tracker.watcher.scheduler, old, [*jobs, *past.added]):
            return None
        tracker.log.info("Running the jobs again: a file that they published is gone, and their folders are too.")
    if not ledger.gives_early and not ledger.archived and ledger.settled:
        # A failed job runs again, and a completed one may now be read in another way.
        forgotten = old.forget_results()
        workspace.save()
        old.delete_results(forgotten)
    if ledger.archived or not await try_setup.refresh_previous_jobs(tracker):
        return _Past(past.rerun, redone=past.redone)
    if past.slots:
        # What failed before this try must not count against it.
        await preassigned.release_ended(tracker.watcher.scheduler, workspace, ledger)
    if ledger.gives_early and cleared:
        past.reusable = await adding.reusable_of(old) if past.slots else {}
        await republishing.forget_incomplete(tracker.watcher.scheduler, past.reusable)
        past.slots = {digest: each.slot for digest, each in past.reusable.items()}
    for digest in await _unfit(tracker, jobs, past.slots):
        past.slots.pop(digest, None)
        past.reusable.pop(digest, None)
    return past


def _reasons_to_run(
    jobs: Sequence[FrozenJob], old: StageLogs, kept: Slots, past: _Past
) -> Iterator[tuple[FrozenJob, str]]:
    running = {job.name for job in jobs if job.slot not in kept and job.digest not in past.reusable}
    for job in (job for job in jobs if job.name in running and job.digest not in past.redone):
        earlier, parent_runs = old.named.get(job.name), not running.isdisjoint(job.after)
        if earlier is None or earlier.slot not in kept:
            yield job, changes.NEW
        elif earlier.digest != job.digest:
            yield job, changes.since(earlier.part_sums, job, parent_runs=parent_runs)
        else:
            yield job, changes.PARENT_RUNS if parent_runs else changes.TAKEN_FILES_GONE


def _take_rules(ledger: Ledger, declaration: Declaration, scheduler: Scheduler, log: Log) -> None:
    rules = declaration.rules(scheduler)
    if ledger.has_grown and not ledger.current.cleared and rules.pack != ledger.rules.pack:
        # The jobs that were added are kept, and were checked and defined for the old way only.
        log.warning("The change to policy.pack waits for a clear, because jobs have been added to the stage.")
        rules = rules.model_copy(update={"pack": ledger.rules.pack, "max_allocations": ledger.rules.max_allocations})
    if rules.pack != ledger.rules.pack:
        # The jobs that wait might not fit in the new allocations.
        packed = (sub.live for sub in ledger.submissions if sub.queue or sub.allocation)
        mark_cancelling(ledger, Slots.joined(packed), time.time())
    ledger.rules, ledger.single = rules, declaration.single
    reuse.choose_scope(ledger, scheduler, declaration.reuse_completed)
    ledger.preassigns = ledger.packs and scheduler.shared_folder is None


def _adopt_first_digests(earlier: dict[str, int], old: StageLogs, jobs: Iterable[FrozenJob]) -> None:
    """Jobs that were stored under the first rules for digests stay the same jobs, unless the image is another."""
    known = {job.name: job for job in jobs if job.first_digest in earlier} if old.ledger.digest_rules == 1 else {}
    stored = {name: old.jobs[earlier[str(job.first_digest)]] for name, job in known.items()}
    changed = [name for name, job in known.items() if job.request.image != stored[name].request.image]
    for name in known.keys() - intact.with_descendants(known.values(), changed):
        earlier[known[name].digest] = earlier[stored[name].digest]


async def _unfit(tracker: Tracker, jobs: Sequence[FrozenJob], earlier: Mapping[str, int]) -> set[str]:
    """The digests of the jobs that must run again, since a child that has yet to start cannot have their files."""
    ledger, folder = tracker.ledger, tracker.watcher.scheduler.shared_folder
    if folder is None or not earlier or not any(job.after for job in jobs):
        return set()
    progress, slots = progress_of(ledger), {job.name: earlier.get(job.digest) for job in jobs}
    completed = progress.ended.get(COMPLETED, Slots()) - ledger.logs.reused - quorums.with_gaps(ledger)
    folders = {
        name: f"{root_of(ledger)}/{job_dir(slot)}"
        for name, slot in slots.items()
        if slot is not None and slot in completed
    }
    running = Slots() if ledger.current.cleared else progress.running
    waiting = [job for job in jobs if (slot := slots[job.name]) is None or slot not in running]
    names = await intact.unfit(folder, waiting, folders)
    if names := intact.with_descendants(jobs, names):
        tracker.log.info(
            "Running %d job(s) again: files that others take from %s have changed or gone.",
            len(names),
            min(names & folders.keys()),
        )
    return {job.digest for job in jobs if job.name in names}


async def _cancel_obsolete_jobs(tracker: Tracker, keep: Slots, *, reuses: bool) -> bool:
    """True once the earlier tries' jobs, but for ``keep``, have ended. The tracker may have a new ledger then."""
    ledger = tracker.ledger
    keep = Slots() if ledger.current.cleared else keep
    allocations = (submission.slots for submission, _ in ledger.allocations() if keep)
    tracker.require_cancel_in_time()
    if not await try_setup.retire(tracker, keep | Slots.joined(allocations)):
        return False
    if not reuses and (ledger.submissions or ledger.revision):
        tracker.ledger = try_setup.afresh(ledger)
    return True


def _completed(tracker: Tracker, slots: Slots) -> Slots:
    """All the jobs that earlier tries have completed. Tells how many of ``slots`` need not be sent."""
    completed, live = progress_of(tracker.ledger).ended.get(COMPLETED, Slots()), live_slots(tracker.ledger) & slots
    if slots & completed or live:
        tracker.log.info(
            "Keeping %d completed job(s) and attaching to %d live one(s).", len(slots & completed), len(live)
        )
    return completed


def _begin(ledger: Ledger, revision: str, slots: Slots, rerun: Rerun | None) -> None:
    if rerun and ledger.revision == rerun.revision:
        ledger.current.withdrawn |= rerun.left & slots
    ledger.revision, ledger.slots = revision, slots
    ledger.digest_rules = 2
    ledger.next_slot = max(ledger.next_slot, max(slots, default=-1) + 1)
    ledger.current.adopted = live_slots(ledger)
    ledger.current.opening = ledger.current.cleared = False


def _link(ledger: Ledger, jobs: Sequence[FrozenJob], added: Sequence[FrozenJob], completed: Slots) -> None:
    """An added job keeps its parents. If one has since left the stage unfinished, it is given up."""
    parents: Mapping[int, set[int]] = ledger.graph.parents
    theirs = {job.slot: ledger.quorums[job.slot] for job in added if job.quorums}
    ledger.unlink_all()
    ledger.quorums |= theirs
    ledger.temporary &= ledger.slots
    dependencies.link(ledger, jobs, {})
    for job in added:
        for parent in parents.get(job.slot, ()):
            if parent in ledger.slots:
                ledger.link(parent, job.slot)
            elif parent not in completed:
                ledger.search.dropped.add(job.slot)
