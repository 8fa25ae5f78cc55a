"""Makes a declaration the stage's manifest, at the start of a try."""

import contextlib
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence

from airflow_hpc_provider._core.engine import dealing, growing, handing_out, intact, lending, secret_files, try_setup
from airflow_hpc_provider._core.engine.large import large_manifest
from airflow_hpc_provider._core.engine.packing.allocations import workspace_for_scheduler
from airflow_hpc_provider._core.engine.progress import live_slots, mark_cancelling, progress_of
from airflow_hpc_provider._core.engine.rerun import Rerun
from airflow_hpc_provider._core.engine.roster import Roster
from airflow_hpc_provider._core.engine.store import Store, manifest_key
from airflow_hpc_provider._core.engine.tracker import Log, Tracker
from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Growth, Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob, dump_manifest
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources import dependencies
from airflow_hpc_provider._core.sources.freeze import require_distinct
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.layout import job_dir, root_of
from airflow_hpc_provider._core.staging.storage import Storage


async def open_try(
    tracker: Tracker, store: Store, storage: Storage, save: Callable[..., None], declaration: Declaration
) -> Roster | None:
    """None while earlier jobs have yet to end. Can be repeated: until its last lines, the old manifest stays."""
    ledger, scheduler = tracker.ledger, tracker.watcher.scheduler
    old, cleared = Roster(store, ledger), ledger.current.cleared
    outdated, grown = ledger.revision, ledger.growth
    _take_rules(ledger, declaration, scheduler, tracker.log)
    if not isinstance(listed := await large_manifest.jobs_of(declaration, ledger.rules), Declaration):
        return await _open_large(tracker, old, storage, save, declaration, listed)
    jobs = await listed.frozen(scheduler, storage, ledger.rules, {})

    rerun = Rerun.asked_of(store, ledger)
    reusing = bool(not cleared or declaration.reuse_completed or rerun)
    earlier = await _slots_by_digest(old, scheduler) if reusing else {}
    _adopt_first_digests(earlier, old, jobs)
    redone = {digest for digest, slot in earlier.items() if rerun and slot in rerun.afresh}
    earlier = {digest: slot for digest, slot in earlier.items() if digest not in redone}
    # A retry keeps the jobs that were added, and a clear forgets them.
    added = [] if cleared or not grown else [job for job in old.jobs.values() if job.revision]
    if ledger.archived and earlier and [earlier.get(job.digest) for job in jobs + added] == list(old.jobs):
        ledger.current.opening = ledger.current.cleared = False
        return old
    if ledger.archived or not await try_setup.take_stock(tracker):
        earlier, added, reusing = {}, [], False
    if earlier:
        # What failed before this try must not count against it.
        await dealing.release_ended(scheduler, Workspace(ledger, storage, save), ledger)
    secrets = secret_files.references(jobs, ledger.secrets if added else ())
    require_distinct(added, {job.name: job for job in jobs})
    spares = growing.spares_of(old) if grown and cleared and reusing else {}
    if grown and cleared:
        earlier = {digest: spare.slot for digest, spare in spares.items()}
    if unfit := await _unfit(tracker, jobs, earlier):
        earlier = {digest: slot for digest, slot in earlier.items() if digest not in unfit}
        spares = {digest: spare for digest, spare in spares.items() if digest not in unfit}
    keep = Slots(earlier[job.digest] for job in jobs + added if job.digest in earlier)
    if not await _make_way(tracker, keep, reuses=bool(earlier)):
        return None
    ledger = tracker.ledger
    for job, slot in zip(jobs, try_setup.slots_for(ledger, (job.digest for job in jobs), earlier), strict=True):
        job.slot = slot
    dependencies.bind(jobs, {})

    slots, revision = Slots(job.slot for job in jobs + added), new_revision()
    completed, workspace = _completed(tracker, slots), Workspace(ledger, storage, save)
    if jobs:
        save()
        if ledger.rules.pack:
            await handing_out.define(scheduler, workspace, revision, jobs)
        else:
            ledger.batch_limit = await scheduler.prepare(workspace_for_scheduler(workspace, ledger), revision, jobs)
    payloads = try_setup.keeps_payloads_in_manifest(scheduler, ledger.rules, jobs)
    store.write(manifest_key(revision), dump_manifest(jobs, payloads=payloads))

    borrowed = []
    if ledger.lends and jobs and not grown:
        sent = Slots.joined(submission.slots for submission in ledger.submissions)
        wanted = [job for job in jobs if job.slot not in sent and job.digest not in redone]
        unfinished = [job for job in jobs if job.slot not in completed or job.slot not in sent]
        borrowed = await lending.borrow(tracker, store, workspace, wanted, unfinished)
        old.write_borrowed(revision, borrowed)

    growth = None if cleared else ledger.growth
    if growth is None and (declaration.propose or spares):
        growth = Growth()
        old.write_spares(growth, spares)
    _begin(ledger, revision, slots, growth, rerun, large=False)
    ledger.secrets, ledger.borrowed = secrets, Slots(each.slot for each in borrowed)
    _link(ledger, jobs, added, completed)
    roster = Roster(store, ledger)
    roster.listed = {job.slot: job for job in jobs + added}
    if growth:
        growth.proposing = declaration.propose is not None
        growing.reuse(roster, jobs)
    save()
    old.discard(outdated, None if grown is growth else grown)
    return roster


async def _open_large(
    tracker: Tracker,
    old: Roster,
    storage: Storage,
    save: Callable[..., None],
    declaration: Declaration,
    jobs: Iterable[object],
) -> Roster | None:
    ledger, scheduler = tracker.ledger, tracker.watcher.scheduler
    outdated, grown = ledger.revision, ledger.growth
    if ledger.lends:
        lending.require_possible(scheduler, grows=True)
    with large_manifest.Draft(new_revision()) as draft:
        draft.renamed = [] if ledger.revision and ledger.digest_rules == 1 else None
        await draft.freeze(jobs, declaration, scheduler, storage, ledger.rules)
        rerun = Rerun.asked_of(old.store, ledger)
        reusing = (not ledger.current.cleared or declaration.reuse_completed or rerun) and not (
            ledger.archived or grown
        )
        earlier = await _slots_by_digest(old, scheduler) if await try_setup.take_stock(tracker) and reusing else {}
        _adopt_first_digests(earlier, old, draft.renamed or ())
        old.large = {}
        keep = Slots(earlier[digest] for digest in draft.digests() if digest in earlier)
        if not await _make_way(tracker, keep, reuses=bool(earlier)):
            return None
        ledger, folder = tracker.ledger, scheduler.shared_folder
        assert folder
        order = array("I", try_setup.slots_for(ledger, draft.digests(), earlier))
        earlier.clear()
        manifest, slots = draft.finish(order), Slots(order)
        _completed(tracker, slots)
        save()
        await folder.fill(Workspace(ledger, storage, save), draft.revision, list(draft.entries()))
    _begin(ledger, draft.revision, slots, None, rerun, large=True)
    ledger.secrets, ledger.borrowed = list(draft.secrets), Slots()
    ledger.unlink_all()
    save()
    old.discard(outdated, grown)
    roster = Roster(old.store, ledger)
    roster.large = manifest
    return roster


def _take_rules(ledger: Ledger, declaration: Declaration, scheduler: Scheduler, log: Log) -> None:
    rules = declaration.rules(scheduler)
    if ledger.growth and ledger.growth.added and not ledger.current.cleared and rules.pack != ledger.rules.pack:
        # The jobs that were added are kept, and were checked and defined for the old way only.
        log.warning("The change to policy.pack waits for a clear, because jobs have been added to the stage.")
        rules = rules.model_copy(update={"pack": ledger.rules.pack, "max_allocations": ledger.rules.max_allocations})
    if rules.pack != ledger.rules.pack:
        # The jobs that wait might not fit in the new allocations.
        packed = (sub.live for sub in ledger.submissions if sub.queue or sub.allocation)
        mark_cancelling(ledger, Slots.joined(packed), time.time())
    ledger.rules, ledger.single = rules, declaration.single
    ledger.lends = declaration.reuse_completed == lending.ANY_RUN
    if ledger.lends:
        lending.require_possible(scheduler, grows=declaration.propose is not None)
    ledger.deals = ledger.packs and scheduler.shared_folder is None


async def _slots_by_digest(old: Roster, scheduler: Scheduler) -> dict[str, int]:
    with contextlib.suppress(StageGone):
        await large_manifest.load(old, scheduler)
    return {job.digest: slot for slot, job in old.jobs.items()}


def _adopt_first_digests(earlier: dict[str, int], old: Roster, jobs: Iterable[FrozenJob]) -> None:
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
    completed = progress.ended.get(COMPLETED, Slots()) - ledger.borrowed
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


async def _make_way(tracker: Tracker, keep: Slots, *, reuses: bool) -> bool:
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


def _begin(
    ledger: Ledger, revision: str, slots: Slots, growth: Growth | None, rerun: Rerun | None, *, large: bool
) -> None:
    if rerun and ledger.revision == rerun.revision:
        ledger.current.withdrawn |= rerun.left & slots
    ledger.revision, ledger.slots, ledger.growth, ledger.large = revision, slots, growth, large
    ledger.digest_rules = 2
    ledger.next_slot = max(ledger.next_slot, max(slots, default=-1) + 1)
    ledger.current.adopted = live_slots(ledger)
    ledger.current.opening = ledger.current.cleared = False


def _link(ledger: Ledger, jobs: Sequence[FrozenJob], added: Sequence[FrozenJob], completed: Slots) -> None:
    """An added job keeps its parents. If one has since left the stage unfinished, it is given up."""
    parents: Mapping[int, set[int]] = ledger.graph.parents
    ledger.unlink_all()
    for parent, child in dependencies.edges(jobs, {}):
        ledger.link(parent, child)
    for job in added:
        for parent in parents.get(job.slot, ()):
            if parent in ledger.slots:
                ledger.link(parent, job.slot)
            elif parent not in completed and ledger.growth:
                ledger.growth.dropped.add(job.slot)
