"""Sends queues and allocations, in the terms in which a scheduler answers."""

import asyncio
from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.engine.backends.allocations import job_of, workspace_for_scheduler
from airflow_hpc_provider._core.engine.backends.preassigned import assign, with_its_jobs
from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.engine.decide.planning import queue_plan
from airflow_hpc_provider._core.model.answers import Answer
from airflow_hpc_provider._core.model.ledger import Allocation, Ledger, Submission, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.packing import PUBLISHED
from airflow_hpc_provider._core.model.references import revision_of
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.packs.definitions import Definitions


async def define(scheduler: Scheduler, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> None:
    """As ``Scheduler.prepare``. Jobs that are preassigned are defined with each allocation instead."""
    if folder := scheduler.shared_folder:
        with Definitions(revision) as definitions:
            await asyncio.to_thread(definitions.add, jobs)
            await folder.fill(workspace, revision, list(definitions.entries()))


def plan_allocations(ledger: Ledger, now: float) -> list[Submission]:
    """Gives each the stage's next slot."""
    if not (count := autoscale.allocations_due(ledger)):
        return []
    revision, tools = new_revision(), revision_of(ledger, autoscale.ready(ledger)[-1][0])
    shares = assign(ledger, count) if ledger.preassigns else [{} for _ in range(count)]
    ledger.next_slot += len(shares)
    return [
        Submission(
            slots=Slots([slot]),
            attempt=1,
            try_number=ledger.current.number,
            submitted_at=now,
            revision=revision,
            allocation=Allocation(tools=tools, held=held),
        )
        for slot, held in enumerate(shares, ledger.next_slot - len(shares))
    ]


async def send(
    scheduler: Scheduler,
    workspace: Workspace,
    ledger: Ledger,
    jobs: Mapping[int, FrozenJob],
    submissions: Sequence[Submission],
) -> Mapping[str, Answer]:
    """Either queues, or the allocations of one plan."""
    if submissions[0].queue:
        workspace.save(*submissions)
        if folder := scheduler.shared_folder:
            await folder.packs.publish(ledger, {each.token: queue_plan(ledger, each, jobs) for each in submissions})
        return {each.token: PUBLISHED for each in submissions}
    own = workspace_for_scheduler(workspace, ledger)
    define = scheduler.extend if any(sub.native_id for sub, _ in ledger.allocations()) else scheduler.prepare
    plain = [job_of(ledger, each, scheduler) for each in submissions]
    async with with_its_jobs(scheduler, workspace, ledger, jobs) as load:
        made = [await load(*pair) for pair in zip(submissions, plain, strict=True)] if ledger.preassigns else plain
        for job in made:
            scheduler.admit(job)
        await define(own, str(submissions[0].revision), made)
        workspace.save(*submissions)
        return await scheduler.submit(own, [Batch(s, [j], j.request) for s, j in zip(submissions, made, strict=True)])
