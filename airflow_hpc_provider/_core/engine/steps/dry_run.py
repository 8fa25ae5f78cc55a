"""Works out the submissions that a stage would make if every job completed, and makes none."""

from airflow_hpc_provider._core.engine.backends import allocations
from airflow_hpc_provider._core.engine.backends.choice import backend_for
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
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
    backend = backend_for(scheduler, ledger)
    frozen = await declaration.frozen(backend, storage, {})
    if not frozen:
        return []
    dependencies.bind(frozen, {})
    jobs = {job.slot: job for job in frozen}
    ledger.revision, ledger.slots, ledger.current.opening = new_revision(), Slots(jobs), False
    dependencies.link(ledger, frozen, {})
    planned, stage = await backend.foresee(jobs), allocations.for_scheduler(ledger)
    rehearsals = await scheduler.rehearse(Workspace(stage, storage, lambda *_: None), [batch for batch, _ in planned])
    return [
        PlannedSubmission(id=str(batch.submission.native_id), jobs={j.name: _text(j) for j in own}, **shown._asdict())
        for (batch, own), shown in zip(planned, rehearsals, strict=True)
    ]


def _text(job: FrozenJob) -> str:
    return job.definition.function or job.definition.text.decode(errors="replace")
