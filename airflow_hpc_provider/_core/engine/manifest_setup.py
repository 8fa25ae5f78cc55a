"""Makes a declaration the stage's manifest, at the start of a try."""

from collections.abc import Callable, Mapping, Sequence

from airflow_hpc_provider._core.engine import growing, try_setup
from airflow_hpc_provider._core.engine.progress import live_slots, progress_of
from airflow_hpc_provider._core.engine.roster import Roster
from airflow_hpc_provider._core.engine.store import Store, manifest_key
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.model.ledger import Growth, Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, dump_manifest
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.sources import dependencies
from airflow_hpc_provider._core.sources.freeze import require_distinct
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.storage import Storage


async def open_try(
    tracker: Tracker, store: Store, storage: Storage, save: Callable[..., None], declaration: Declaration
) -> Roster | None:
    """None while earlier jobs have yet to end. Can be repeated: until its last lines, the old manifest stays."""
    ledger, scheduler = tracker.ledger, tracker.watcher.scheduler
    old, cleared = Roster(store, ledger), ledger.current.cleared
    outdated, grown = ledger.revision, ledger.growth
    ledger.rules, ledger.single = declaration.rules(), declaration.single
    jobs = await declaration.frozen(scheduler, storage, ledger.rules, {})

    reusing = not cleared or declaration.reuse_completed
    earlier = {job.digest: slot for slot, job in old.jobs.items()} if reusing else {}
    # A retry keeps the jobs that were added, and a clear forgets them.
    added = [] if cleared else [job for job in old.jobs.values() if job.revision]
    if ledger.archived and earlier and [job.digest for job in jobs + added] == list(earlier):
        ledger.current.opening = ledger.current.cleared = False
        return old
    if ledger.archived or not await try_setup.take_stock(tracker):
        earlier, added, reusing = {}, [], False
    require_distinct(added, {job.name: job for job in jobs})
    spares = growing.spares_of(old) if grown and cleared and reusing else {}
    if grown and cleared:
        earlier = {digest: spare.slot for digest, spare in spares.items()}
    keep = Slots(earlier[job.digest] for job in jobs + added if job.digest in earlier)
    tracker.require_cancel_in_time()
    if not await try_setup.retire(tracker, Slots() if cleared else keep):
        return None
    if not earlier and (ledger.submissions or outdated):
        ledger = tracker.ledger = try_setup.afresh(ledger)
    try_setup.assign_slots(ledger, jobs, earlier)
    dependencies.bind(jobs, {})

    slots, revision = Slots(job.slot for job in jobs + added), try_setup.new_revision()
    completed, live = progress_of(ledger).ended.get(COMPLETED, Slots()), live_slots(ledger)
    if slots & completed or live:
        tracker.log.info(
            "Keeping %d completed job(s) and attaching to %d live one(s).", len(slots & completed), len(live)
        )
    if jobs:
        save()
        ledger.batch_limit = await scheduler.prepare(Workspace(ledger, storage, save), revision, jobs)
    payloads = try_setup.keeps_payloads_in_manifest(scheduler, ledger.rules, jobs)
    store.write(manifest_key(revision), dump_manifest(jobs, payloads=payloads))

    growth = None if cleared else ledger.growth
    if growth is None and (declaration.propose or spares):
        growth = Growth()
        old.write_spares(growth, spares)
    ledger.revision, ledger.slots, ledger.growth = revision, slots, growth
    ledger.next_slot = max(ledger.next_slot, max(slots, default=-1) + 1)
    _link(ledger, jobs, added, completed)
    roster = Roster(store, ledger)
    roster.jobs = {job.slot: job for job in jobs + added}
    if growth:
        growth.proposing = declaration.propose is not None
        growing.reuse(roster, jobs)
    ledger.current.adopted = live
    ledger.current.opening = ledger.current.cleared = False
    save()
    old.discard(outdated, None if grown is growth else grown)
    return roster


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
