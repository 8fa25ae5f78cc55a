"""Sends each job as one of the scheduler's, and feeds them in where the site caps their number."""

import time
from collections.abc import Collection, Mapping, Sequence

from airflow_hpc_provider._core.engine.backends import base
from airflow_hpc_provider._core.engine.backends.allocations import for_scheduler, workspace_for_scheduler
from airflow_hpc_provider._core.engine.backends.base import Backend, Foreseen, Jobs
from airflow_hpc_provider._core.engine.backends.file_relay import relaying
from airflow_hpc_provider._core.engine.decide import core_hours
from airflow_hpc_provider._core.engine.decide.planning import batch_of, may_probe, plan, sendable
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress, accept, live_slots, progress_of, withdraw
from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider._core.model.answers import Accepted, Answer, Full
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import InvalidStage


class Direct(Backend):
    def __init__(self, scheduler: Scheduler, ledger: Ledger) -> None:
        super().__init__(scheduler, ledger)
        #: How many more jobs than the known room to offer next.
        self._growth = int(may_probe(ledger, scheduler.site, time.time()))
        #: The ledger's ``submit_limit`` is only an upper bound, so the room is being found by halving.
        self._searching = False

    @property
    def most_jobs(self) -> int:
        return sizes.MOST_JOBS

    def admit(self, job: FrozenJob) -> None:
        asked = job.request
        self.scheduler.admit(job)
        if self.ledger.rules.max_core_hours is None:
            return
        if not job.request.walltime:
            raise InvalidStage("max_core_hours counts a live job at its resources.walltime, so give it one.")
        if job.header and None in (asked.nodes, asked.tasks_per_node, asked.cpus):
            raise InvalidStage(
                "max_core_hours cannot tell how many cores its directives ask for. Give nodes, tasks_per_node and "
                "cpus in its resources."
            )

    async def define(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob], *, is_first: bool) -> None:
        send = self.scheduler.prepare if is_first else self.scheduler.extend
        self.ledger.batch_limit = await send(workspace_for_scheduler(workspace, self.ledger), revision, jobs)

    def offer(self, progress: SlotProgress) -> int:
        current, ceiling = self.ledger.current, self.scheduler.site.max_submitted
        if not progress.due:
            current.submit_limit, current.backoff_count = None, 0
        ready, live = sendable(self.ledger, progress, self.scheduler.throttles), len(progress.live)
        if ready and self._growth and current.submit_limit is not None and current.submit_limit <= live:
            current.submit_limit, self._growth = live + self._growth, 2 * self._growth
        if ceiling and live + ready > ceiling:
            current.submit_limit = ceiling if current.submit_limit is None else min(current.submit_limit, ceiling)
        if current.submit_limit is None:
            return ready
        free = max(current.submit_limit - live, 0)
        return min(ready, (free + 1) // 2 if self._searching else free)

    def learn_room(self, refused: int, full: Full) -> str | None:
        """A site that does not say how much room it has is offered half of what is in doubt, until none is."""
        ledger, current = self.ledger, self.ledger.current
        is_news = current.submit_limit is None
        free = min(refused if full.room is None else full.room, refused - 1)
        room = len(live_slots(ledger)) + free
        current.submit_limit = min(room, full.limit or room)
        self._growth, self._searching, self._found_full = 0, full.room is None, True
        current.probe_at = time.time() + ledger.rules.poll_interval * 2 ** min(current.backoff_count, 3)
        current.backoff_count += not free
        return "The rest will be fed in as room appears." if is_news else None

    async def submit(self, workspace: Workspace, jobs: Jobs, submissions: Sequence[Submission]) -> Mapping[str, Answer]:
        ledger, scheduler = self.ledger, self.scheduler
        batches = [batch_of(ledger, submission, jobs) for submission in submissions]
        async with relaying(scheduler, workspace, ledger, jobs, batches) as loaded:
            base.store_tokens(workspace, submissions)
            return await self._submit_in_steps(workspace_for_scheduler(workspace, ledger), loaded)

    async def _submit_in_steps(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        """A batch names its parents by their ids, so it is left unsent unless the scheduler has taken them whole."""
        unsent, answers = {batch.submission.token: batch for batch in batches}, dict[str, Answer]()
        submissions = {each.token: each for each in self.ledger.submissions}
        known = {token for token, each in submissions.items() if each.native_id}
        while step := [token for token, batch in unsent.items() if batch.submission.after.keys() <= known]:
            answers |= await self.scheduler.submit(workspace, list(map(unsent.pop, step)))
            for token in step:
                if not isinstance(answer := answers.get(token), Accepted) or answer.refused:
                    return answers
                accept(submissions[token], answer)
                known.add(token)
        return answers

    async def foresee(self, jobs: Jobs) -> Foreseen:
        """As if the site had no cap, and every job completed."""
        ledger, now, batches = self.ledger, time.time(), []
        ledger.batch_limit = await self.scheduler.foresee(for_scheduler(ledger), list(jobs.values()))
        while not (progress := progress_of(ledger)).over:
            made = self.add_round(progress, jobs, sendable(ledger, progress, self.scheduler.throttles), now)
            for submission in () if made else list(ledger.watched()):
                submission.end(submission.live, COMPLETED)
                ledger.logs.verdicts.setdefault(COMPLETED, Slots()).update(submission.slots)
            for number, submission in enumerate(made, len(ledger.submissions) - len(made) + 1):
                submission.native_id = f"ID{number}"
                batches.append(batch_of(ledger, submission, jobs))
        return [(batch, batch.jobs) for batch in batches]

    def _plan_due(self, progress: SlotProgress, jobs: Jobs, most: int, now: float) -> list[Submission]:
        """Within the budget. What cannot fit is given up only once no live job could leave more room."""
        ledger, current = self.ledger, self.ledger.current
        while True:
            made = plan(ledger, progress, jobs, most, now, avoids_nodes=self.scheduler.avoids_nodes)
            fitting, too_dear = core_hours.within(ledger, made)
            current.hours_awaited = 0 if fitting else min((each.price.hours for each in made if each.price), default=0)
            if fitting or not made or progress.live:
                break
            too_dear |= core_hours.within(ledger, plan(ledger, progress, jobs, len(progress.due), now))[1]
            current.over_budget |= too_dear
            withdraw(ledger, too_dear, now)
            progress = progress_of(ledger)
            # With nothing left that fits, propose must not be asked again, or it would be for ever.
            current.closed |= not progress.unfinished
        return fitting

    def _dependencies(self) -> Collection[str]:
        """None, too, where a waiting job would take a place, or a share of the budget, from one that can run."""
        ledger, scheduler = self.ledger, self.scheduler
        counted = ledger.rules.max_concurrent is not None and (not scheduler.throttles or ledger.throttle_refusal)
        counted = counted or ledger.rules.max_core_hours is not None
        return () if counted or self._found_full or ledger.rules.continue_on else scheduler.dependencies
