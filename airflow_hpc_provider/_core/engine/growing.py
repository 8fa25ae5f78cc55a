"""What a stage does that takes more jobs as it goes."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

from airflow_hpc_provider._core.engine import handing_out, secret_files
from airflow_hpc_provider._core.engine.packing.allocations import workspace_for_scheduler
from airflow_hpc_provider._core.engine.progress import mark_cancelling, progress_of
from airflow_hpc_provider._core.engine.report import job_id
from airflow_hpc_provider._core.engine.roster import Report, Roster, Spare
from airflow_hpc_provider._core.engine.try_setup import Declaration, keeps_payloads_in_manifest
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources import dependencies
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import InvalidStage, StopStage
from airflow_hpc_provider.models.results import Progress


async def ask(roster: Roster, propose: Callable[[Progress], object]) -> Sequence[object] | None:
    """The jobs that ``propose`` wants, or None to stop."""
    ledger, reports = roster.ledger, roster.reports
    settled, answered = ledger.settled, (ledger.growth and ledger.growth.answered) or 0
    progress = Progress.model_construct(
        ended=[each.status for each in reports if each.slot in ledger.slots],
        fresh=[each.status for each in reports[answered:] if each.slot in ledger.slots],
        live=[job.name for slot, job in roster.jobs.items() if slot not in settled],
        params=dict(roster.params),
    )

    def call() -> Sequence[object] | None:
        try:
            jobs = propose(progress)
            return list(jobs) if isinstance(jobs, Iterator) else _as_jobs(jobs)
        except StopStage:
            return None

    return await asyncio.to_thread(call)


def _as_jobs(jobs: object) -> Sequence[object]:
    if jobs is not None and not isinstance(jobs, list | tuple):
        raise InvalidStage(f"propose returned a {type(jobs).__name__}. Return a list of jobs, which may be empty.")
    return jobs or []


def stop(ledger: Ledger) -> None:
    assert ledger.growth
    ledger.growth.stopped, ledger.growth.dropped = True, progress_of(ledger).unfinished
    mark_cancelling(ledger, ledger.growth.dropped, time.time())


async def add(roster: Roster, scheduler: Scheduler, workspace: Workspace, declaration: Declaration) -> None:
    """The ledger's list of jobs changes only after the last thing that can fail."""
    ledger = roster.ledger
    jobs = await declaration.frozen(scheduler, workspace.storage, ledger.rules, roster.named)
    secrets = secret_files.references(jobs, ledger.secrets)
    secret_files.resolve(secrets, workspace.storage, busy=False)
    revision, following = new_revision(), ledger.next_slot
    for job in jobs:
        if spare := roster.spares.get(job.digest):
            job.slot = spare.slot
        else:
            job.slot, following = following, following + 1
        job.revision = revision
    dependencies.bind(jobs, roster.named)
    if ledger.rules.pack:
        await handing_out.define(scheduler, workspace, revision, jobs)
    else:
        define = scheduler.extend if ledger.slots else scheduler.prepare
        ledger.batch_limit = await define(workspace_for_scheduler(workspace, ledger), revision, jobs)
    roster.add(jobs, payloads=keeps_payloads_in_manifest(scheduler, ledger.rules, jobs))
    ledger.slots.update(job.slot for job in jobs)
    ledger.next_slot, ledger.secrets = following, secrets
    for parent, child in dependencies.edges(jobs, roster.named):
        ledger.link(parent, child)
    reuse(roster, jobs)


def spares_of(roster: Roster) -> dict[str, Spare]:
    """After a clear, all that has completed in the stage's tries."""
    completed, reports = progress_of(roster.ledger).ended.get(COMPLETED, ()), {r.slot: r for r in roster.reports}
    return roster.spares | {roster.jobs[slot].digest: Spare(slot=slot, report=reports.get(slot)) for slot in completed}


def reuse(roster: Roster, jobs: Sequence[FrozenJob]) -> None:
    """Jobs that were reported before a clear are reported again, under their present names."""
    settled, reports = roster.ledger.settled, list[Report]()
    for job in jobs:
        if (spare := roster.spares.get(job.digest)) and spare.report and job.slot not in settled:
            status = spare.report.status.model_copy(update={"job_id": job_id(roster.ledger, job)})
            reports.append(spare.report.model_copy(update={"status": status}))
    if reports:
        roster.report(reports)


def compact(roster: Roster, *, shares_files: bool) -> None:
    """Forget the submissions of which the reports tell all.

    The last stays, as the sign that something was sent; and so do those that a job may yet need for its inputs.
    """
    ledger = roster.ledger
    if ledger.growth is None or not ledger.growth.settled:
        return
    forgettable = ledger.settled
    if not shares_files:
        forgettable -= {
            slot
            for slot in ledger.growth.settled.get(COMPLETED, ())
            if slot in ledger.slots and roster.jobs[slot].outputs
        }
    awaited = {token for submission in ledger.submissions if submission.is_live for token in submission.after}
    needed = {sub.token for sub in ledger.submissions if sub.queue and (sub.is_live or not sub.slots <= forgettable)}
    forgettable |= Slots.joined(
        s.slots for s, own in ledger.allocations() if own.released and needed.isdisjoint(own.held)
    )
    ledger.submissions[:-1] = [
        each
        for each in ledger.submissions[:-1]
        if each.is_live or each.token in awaited or not each.slots <= forgettable
    ]
