"""A scheduler made of a dialect, a transport and a shared folder."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import ClassVar

from airflow_hpc_provider._core.model.answers import Accepted, Answer
from airflow_hpc_provider._core.model.findings import Finding, Presence
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, Look
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Batch, Cancel, Scheduler
from airflow_hpc_provider._core.schedulers.batch import diagnosis, rehearsing
from airflow_hpc_provider._core.schedulers.batch.census import census
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode, placed
from airflow_hpc_provider._core.schedulers.batch.lookup import BatchLookup
from airflow_hpc_provider._core.schedulers.batch.polling import Poller
from airflow_hpc_provider._core.schedulers.batch.submitting import Submitter
from airflow_hpc_provider._core.schedulers.batch.terms import Target, Ticket
from airflow_hpc_provider._core.schedulers.refusals import Refusal, meaning_of
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage


class BatchScheduler(Scheduler):
    dialect_class: ClassVar[type[Dialect]]

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._node = self._node_for(endpoint)
        self._dialect = self._node.dialect
        self._submitter = Submitter(self._node, self.site)
        self._poller = Poller(self._node)
        self.lookup, self.transport = BatchLookup(self._node), self._node.transport
        self.title, self.staging = self._node.title, self._node.folder
        self.throttles = self.dialect_class.throttle is not Dialect.throttle
        self.dependencies, self.on_each_node = self._dialect.dependencies, self._dialect.on_each_node
        self.launcher, self.avoids_nodes = self._dialect.launcher, self._dialect.avoids_nodes

    def _node_for(self, endpoint: Endpoint) -> LoginNode:
        return LoginNode(endpoint, self.dialect_class(endpoint), self.site.grace_period)

    def credentials_stamp(self) -> object:
        return self._node.credentials_stamp()

    async def login_script(self) -> str:
        return await self._node.login.script()

    async def log_in(self) -> None:
        await self._node.login.script()

    def admit(self, job: FrozenJob) -> None:
        self._dialect.admit(job)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        node, dialect = self._node, self._dialect
        await node.ready(jobs)
        # With one queue, the first submission is refused. With several, the others' jobs would run for nothing.
        if len({job.request.queue for job in jobs}) > 1 and (advice := await node.queue_advice(jobs)):
            raise InvalidStage(f"{self.title} cannot take the stage. {advice}")
        query = node.site_query(workspace.stage, len(jobs))
        asking = await node.login.script() + query.command
        entries = list(contents.revision_entries(revision, jobs, tools=dialect.tools))
        said = await node.folder.fill(workspace, revision, entries, bind=dialect.bound_to_host, then=asking)
        return query.read(Reply(0, said.encode(), ""))

    async def extend(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        if len(jobs) > 1 and workspace.stage.batch_limit == 1:
            return await self.prepare(workspace, revision, jobs)
        entries = list(contents.revision_entries(revision, jobs, tools=self._dialect.tools))
        await self._node.folder.fill(workspace, revision, entries, bind=self._dialect.bound_to_host)
        return workspace.stage.batch_limit

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | None:
        return await self._submitter.find(stage, submission, abandon=abandon)

    async def poll(self, stages: Sequence[StageRef]) -> Sequence[Look]:
        return await self._poller.poll(stages)

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        targets, marks = [], ""
        for stage, submission, seen, whole in cancels:
            ticket, elements = placed(stage, submission), submission.elements()
            if seen:
                targets.append(Target(ticket, ticket.id, None if whole else sorted(elements[slot] for slot in seen)))
            # A scheduler can drop a job from the queue and still finish launching it, so its wrapper is told too.
            marked = submission.cancelling & submission.live
            words = "all" if marked == submission.live else " ".join(str(elements[slot]) for slot in marked)
            marks += f"printf '%s\\n' {words} 2>/dev/null >>{quote(f'{ticket.folder}/{layout.CANCELLED}')}\n"
        await self._node.cancel(marks, targets)

    async def throttle(self, changes: Sequence[tuple[StageRef, SubmissionRef, int | None]]) -> Sequence[str | None]:
        refusals: list[str | None] = []
        for said in await self._node.throttle([(placed(stage, sub), limit) for stage, sub, limit in changes]):
            refusal = (
                f"{self.title} did not release the next jobs: {' '.join((said or '').split())[-300:].rstrip('.')}."
            )
            if said is not None and meaning_of(said, self._dialect.refusals) is Refusal.UNCLEAR:
                raise ClusterUnreachable(refusal)
            refusals.append(None if said is None else refusal)
        return refusals

    async def add_usage(self, stage: StageRef, attempts: Sequence[Attempt], files: Mapping[int, JobFiles]) -> None:
        submissions = {each.submission.token: each.submission for each in attempts}
        past = await self._poller.history([Ticket.of(stage, submission) for submission in submissions.values()])
        for each in attempts:
            if row := past[each.submission.token].get(each.element):
                left = files[each.job.slot]
                left.cpu_seconds = max(left.cpu_seconds or 0, row.cpu_seconds or 0) or left.cpu_seconds
                left.peak_memory_bytes, left.cores = row.peak_memory_bytes, row.cores
                if left.return_code is None and not row.observation.is_live:
                    left.return_code = row.code or None
                    left.started_at, left.ended_at = row.observation.started_at, row.observation.ended_at

    def native_id(self, submission: SubmissionRef, element: int) -> str | None:
        if submission.native_id is None or len(submission.slots) == 1:
            return submission.native_id
        return self._dialect.element_id.format(id=submission.native_id, element=element)

    async def foresee(self, stage: StageRef, jobs: Sequence[FrozenJob]) -> int:
        return await rehearsing.foresee(self._node, stage, len(jobs))

    async def rehearse(self, workspace: Workspace, batches: Sequence[Batch]) -> Sequence[Rehearsal]:
        return await rehearsing.rehearse(self._node, workspace.stage, batches)

    def diagnose(self) -> AsyncIterator[Finding]:
        return diagnosis.diagnose(self._node)

    async def census(self, stages: Sequence[StageRef]) -> list[list[Presence] | HpcError]:
        return await census(self._node, stages)

    async def identify(self) -> str:
        return f"{self.title}: {await self._node.identify()}"

    async def close(self) -> None:
        await self._node.close()
