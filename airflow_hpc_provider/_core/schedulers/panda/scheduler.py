"""Sends each job to the grid or, where the connection says so, commands to this machine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.schedulers.base import Batch, Look, Scheduler, Workspace
from airflow_hpc_provider._core.schedulers.inspection import Inspector
from airflow_hpc_provider._core.schedulers.local import LocalScheduler
from airflow_hpc_provider._core.schedulers.panda.grid import BATCH_LIMIT, GridScheduler
from airflow_hpc_provider.exceptions import HpcError

# A key of a local job's options, which keeps the two kinds out of one submission, and of the handles.
_LOCAL = "local"
_LOCAL_EXTRAS = ("work_dir", "cpus", "min_poll_interval", "grace_period")


class PandaScheduler(Scheduler):
    keeps_payloads = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._grid = GridScheduler(endpoint)
        extra = {key: endpoint.extra[key] for key in _LOCAL_EXTRAS if key in endpoint.extra}
        self._local = LocalScheduler(Endpoint(endpoint.conn_id, extra=extra))

    @property
    def title(self) -> str:
        return self._grid.title

    def complete(self, spec: JobSpec) -> JobSpec:
        return self._grid.complete(spec)

    def admit(self, job: FrozenJob) -> None:
        if job.definition.kind == "function" or self._grid.connection.extras.command_jobs == "grid":
            self._grid.admit(job)
            return
        # A mixed stage shares its job_defaults, and these two say how to run on the grid.
        self._grid.connection.options(job.request.options)
        job.request = replace(job.request, queue=None, options={})
        self._local.admit(job)
        job.request = replace(job.request, options={_LOCAL: True})

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> None:
        for side in (self._grid, self._local):
            if own := [job for job in jobs if self._side_for(job.request) is side]:
                await side.prepare(self._workspace(side, workspace), revision, own)
        workspace.ledger.batch_limit = BATCH_LIMIT

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, str | HpcError]:
        answers: dict[str, str | HpcError] = {}
        if local := [batch for batch in batches if self._side_for(batch.request) is self._local]:
            for batch in local:
                batch.submission.handle[_LOCAL] = True
            workspace.save()
            answers |= await self._local.submit(self._workspace(self._local, workspace), local)
        if rest := [batch for batch in batches if self._side_for(batch.request) is self._grid]:
            answers |= await self._grid.submit(self._workspace(self._grid, workspace), rest)
        return answers

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        side = self._side_of(submission)
        return await side.find(self._part(side, ledger), submission, abandon=abandon)

    async def poll(self, ledgers: Sequence[Ledger]) -> Sequence[Look]:
        looks: list[Look] = [{} for _ in ledgers]
        for side, parts in self._watched_parts(ledgers):
            for at, look in zip(parts, await side.poll(list(parts.values())), strict=True):
                if isinstance(seen := looks[at], dict):
                    looks[at] = seen | look if isinstance(look, dict) else look
        return looks

    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        for side, parts in self._watched_parts(ledgers):
            await side.cancel(list(parts.values()))

    async def read_logs(self, requests: Sequence[tuple[Ledger, LogRequest]]) -> Sequence[LogPiece | None]:
        local = {
            at: (self._part(self._local, ledger), request)
            for at, (ledger, request) in enumerate(requests)
            if self._side_of(request.submission) is self._local
        }
        pieces = dict(zip(local, await self._local.read_logs(list(local.values())) if local else (), strict=True))
        return [pieces.get(at) for at in range(len(requests))]

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        remains: dict[int, JobFiles] = {}
        for side in (self._local, self._grid):
            if own := [each for each in attempts if self._side_of(each.submission) is side]:
                remains |= await side.collect(self._workspace(side, workspace), own)
        return remains

    def native_id(self, submission: Submission, element: int) -> str | None:
        return self._side_of(submission).native_id(submission, element)

    async def remove(self, ledger: Ledger) -> None:
        await self._local.remove(self._part(self._local, ledger))

    def inspector(self) -> Inspector:
        return Inspector(self, functions_only=True)

    async def identify(self) -> str:
        return await self._grid.identify()

    async def close(self) -> None:
        await self._local.close()
        await self._grid.close()

    def _side_for(self, request: Request) -> Scheduler:
        return self._local if _LOCAL in request.options else self._grid

    def _side_of(self, submission: Submission) -> Scheduler:
        return self._local if _LOCAL in submission.handle else self._grid

    def _part(self, side: Scheduler, ledger: Ledger) -> Ledger:
        """The ledger as one side sees it. Its submissions and handle are the whole ledger's own objects."""
        own = [submission for submission in ledger.submissions if self._side_of(submission) is side]
        handle = ledger.handle.setdefault(_LOCAL if side is self._local else "grid", {})
        return ledger.model_copy(update={"submissions": own, "handle": handle})

    def _workspace(self, side: Scheduler, workspace: Workspace) -> Workspace:
        return replace(workspace, ledger=self._part(side, workspace.ledger))

    def _watched_parts(self, ledgers: Sequence[Ledger]) -> Iterator[tuple[Scheduler, dict[int, Ledger]]]:
        """For each side that has live jobs, its parts by the ledgers' positions."""
        for side in (self._local, self._grid):
            parts = {
                at: self._part(side, ledger)
                for at, ledger in enumerate(ledgers)
                if any(self._side_of(submission) is side for submission in ledger.watched())
            }
            if parts:
                yield side, parts
