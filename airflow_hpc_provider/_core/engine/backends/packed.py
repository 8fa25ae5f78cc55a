"""Puts jobs in queues, which are lists in the stage folder, and asks the scheduler for allocations that take them."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence

from airflow_hpc_provider._core.engine.backends import base
from airflow_hpc_provider._core.engine.backends.allocations import for_scheduler, job_of, workspace_for_scheduler
from airflow_hpc_provider._core.engine.backends.base import Backend, Foreseen, Jobs
from airflow_hpc_provider._core.engine.backends.preassigned import assign, with_its_jobs
from airflow_hpc_provider._core.engine.decide import autoscale, bad_nodes, core_hours, resources
from airflow_hpc_provider._core.engine.decide.dependencies import ANY
from airflow_hpc_provider._core.engine.decide.planning import plan, queue_plan, wait_for_room
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress, accept, progress_of
from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider._core.model.answers import Answer, Full
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.packing import PUBLISHED
from airflow_hpc_provider._core.model.references import revision_of
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Allocation, Submission
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.packs.definitions import Definitions


class Packed(Backend):
    def __init__(self, scheduler: Scheduler, ledger: Ledger, pack: Request) -> None:
        super().__init__(scheduler, ledger)
        self._pack = pack

    @property
    def most_jobs(self) -> int:
        return sizes.MOST_PACKED if self.scheduler.shared_folder else sizes.MOST_JOBS

    @property
    def default_image(self) -> str | None:
        return self._pack.image or self.scheduler.default_image

    def admit(self, job: FrozenJob) -> None:
        resources.admit(job, self._pack, self.scheduler)

    def admit_together(self, jobs: Sequence[FrozenJob]) -> None:
        resources.require_few(jobs)

    def needs_payloads(self, jobs: Sequence[FrozenJob]) -> bool:
        return not self.scheduler.staging.shares_files or super().needs_payloads(jobs)

    async def define(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob], *, is_first: bool) -> None:
        """Jobs that are preassigned are defined with each allocation instead."""
        if folder := self.scheduler.shared_folder:
            with Definitions(revision) as definitions:
                await asyncio.to_thread(definitions.add, jobs)
                await folder.fill(workspace, revision, list(definitions.entries()))

    def offer(self, progress: SlotProgress) -> int:
        return len(progress.due)

    def learn_room(self, refused: int, full: Full) -> str | None:
        self._found_full = True
        wait_for_room(self.ledger, time.time())
        return "The allocation will be sent when there is room."

    async def submit(self, workspace: Workspace, jobs: Jobs, submissions: Sequence[Submission]) -> Mapping[str, Answer]:
        """Either queues, or the allocations of one plan."""
        ledger, scheduler = self.ledger, self.scheduler
        if submissions[0].queue:
            base.store_tokens(workspace, submissions)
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
            base.store_tokens(workspace, submissions)
            batches = [Batch(sub, [job], job.request) for sub, job in zip(submissions, made, strict=True)]
            return await scheduler.submit(own, batches)

    async def foresee(self, jobs: Jobs) -> Foreseen:
        """The first allocations, each with the jobs that it may take."""
        ledger, now, foreseen = self.ledger, time.time(), Foreseen()
        ledger.next_slot = len(jobs)
        while queues := plan(ledger, progress_of(ledger), jobs, len(jobs), now):
            ledger.submissions += queues
            for queue in queues:
                accept(queue, PUBLISHED)
        for number, submission in enumerate(self._plan_more(now), 1):
            assert submission.allocation
            submission.native_id, job = f"ID{number}", job_of(ledger, submission, self.scheduler)
            self.scheduler.admit(job)
            given = Slots.joined(held for _, held in autoscale.held_by(ledger, submission.allocation))
            foreseen.append((Batch(submission, [job], job.request), [jobs[slot] for slot in given or jobs]))
        await self.scheduler.foresee(for_scheduler(ledger), foreseen[0][0].jobs if foreseen else [])
        return foreseen

    def _plan_due(self, progress: SlotProgress, jobs: Jobs, most: int, now: float) -> list[Submission]:
        return plan(self.ledger, progress, jobs, most, now, avoids_nodes=True)

    def _dependencies(self) -> Collection[str]:
        return () if self.ledger.preassigns or self.ledger.rules.continue_on else [ANY]

    def _plan_more(self, now: float) -> list[Submission]:
        """The allocations that are due. Each gets the stage's next slot."""
        ledger = self.ledger
        if self._found_full or not (lanes := autoscale.allocations_due(ledger)):
            return []
        queues = [queue for queue, _ in autoscale.ready(ledger)]
        revision, tools = new_revision(), revision_of(ledger, queues[-1])
        shares = assign(ledger, len(lanes)) if ledger.preassigns else [{} for _ in lanes]
        waits = autoscale.may_get_more(ledger, progress_of(ledger))
        ledger.next_slot += len(shares)
        return [
            Submission(
                slots=Slots([slot]),
                attempt=1,
                try_number=ledger.current.number,
                submitted_at=now,
                revision=revision,
                price=core_hours.price_of(ledger, self._pack),
                avoid=bad_nodes.for_allocations(ledger, queues) if self.scheduler.avoids_nodes else (),
                allocation=Allocation(tools=tools, lanes=most, waits=waits, held=held),
            )
            for slot, (held, most) in enumerate(zip(shares, lanes, strict=False), ledger.next_slot - len(shares))
        ]
