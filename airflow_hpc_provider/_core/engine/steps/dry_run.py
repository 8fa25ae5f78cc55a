"""Works out the submissions that a stage would make if every job completed, and makes none."""

import time
from collections.abc import Iterator, Mapping, Sequence

from airflow_hpc_provider._core.engine.backends import allocations
from airflow_hpc_provider._core.engine.backends.submitting import plan_allocations
from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.engine.decide.planning import batch_of, plan, plan_ahead, sendable, shares
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.sources import dependencies
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.models.plans import PlannedSubmission


async def dry_run(
    scheduler: Scheduler, storage: Storage, ledger: Ledger, declaration: Declaration
) -> list[PlannedSubmission]:
    """``ledger`` is a new one, which is never stored."""
    ledger.rules = declaration.rules(scheduler)
    ledger.preassigns = ledger.packs and scheduler.shared_folder is None
    frozen = await declaration.frozen(scheduler, storage, ledger.rules, {})
    if not frozen:
        return []
    dependencies.bind(frozen, {})
    jobs = {job.slot: job for job in frozen}
    ledger.revision, ledger.slots, ledger.current.opening = new_revision(), Slots(jobs), False
    for parent, child in dependencies.edges(frozen, {}):
        ledger.link(parent, child)
    stage = allocations.for_scheduler(ledger)
    if ledger.rules.pack:
        planned = list(_allocations(scheduler, ledger, jobs))
        await scheduler.foresee(stage, planned[0][0].jobs)
    else:
        ledger.batch_limit = await scheduler.foresee(stage, frozen)
        planned = [(batch, batch.jobs) for batch in _batches(scheduler, ledger, jobs)]
    rehearsals = await scheduler.rehearse(Workspace(stage, storage, lambda *_: None), [batch for batch, _ in planned])
    return [
        PlannedSubmission(id=str(batch.submission.native_id), jobs={j.name: _text(j) for j in own}, **shown._asdict())
        for (batch, own), shown in zip(planned, rehearsals, strict=True)
    ]


def _allocations(
    scheduler: Scheduler, ledger: Ledger, jobs: Mapping[int, FrozenJob]
) -> Iterator[tuple[Batch, Sequence[FrozenJob]]]:
    """The first ones, each with the jobs that it may take."""
    ledger.next_slot, now = len(jobs), time.time()
    while queues := plan(ledger, progress_of(ledger), jobs, len(jobs), now):
        ledger.submissions += [each.model_copy(update={"native_id": "packed"}) for each in queues]
    for number, submission in enumerate(plan_allocations(ledger, now), 1):
        assert submission.allocation
        submission.native_id, job = f"ID{number}", allocations.job_of(ledger, submission, scheduler)
        scheduler.admit(job)
        hand = Slots.joined(held for _, held in autoscale.held_by(ledger, submission.allocation))
        yield Batch(submission, [job], job.request), [jobs[slot] for slot in hand or jobs]


def _batches(scheduler: Scheduler, ledger: Ledger, jobs: Mapping[int, FrozenJob]) -> Iterator[Batch]:
    """As ``Sender`` would send them, to a site with no cap."""
    rules, now = ledger.rules, time.time()
    ahead = scheduler.dependencies and not rules.continue_on and (scheduler.throttles or not rules.max_concurrent)
    while not (progress := progress_of(ledger)).over:
        made = plan(ledger, progress, jobs, sendable(ledger, progress, scheduler.throttles), now)
        if not made and ahead and progress.waiting and not progress.due:
            made = plan_ahead(ledger, progress, jobs, scheduler.dependencies, now)
        for submission in () if made else list(ledger.watched()):
            submission.end(submission.live, COMPLETED)
        ledger.submissions += made
        for submission, share in shares(ledger) if scheduler.throttles else ():
            if submission.native_id is None:
                submission.throttle = share
        for number, submission in enumerate(made, len(ledger.submissions) - len(made) + 1):
            submission.native_id = f"ID{number}"
            yield batch_of(ledger, submission, jobs)


def _text(job: FrozenJob) -> str:
    return job.definition.function or job.definition.text.decode(errors="replace")
