"""The grid as a scheduler: one iDDS workflow for each try at a stage, and one work for each attempt at a job."""

import asyncio
import contextlib
import functools
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from airflow_hpc_provider._core.model.answers import Accepted, Answer
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, Look
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.schedulers.base import Batch, Cancel, Scheduler
from airflow_hpc_provider._core.schedulers.panda import results, sandbox
from airflow_hpc_provider._core.schedulers.panda.client import open_client, require_libraries
from airflow_hpc_provider._core.schedulers.panda.lookup import PandaLookup
from airflow_hpc_provider._core.schedulers.panda.notes import GridNotes, WorkNotes
from airflow_hpc_provider._core.schedulers.panda.pickling import with_pickled_params
from airflow_hpc_provider._core.schedulers.panda.polling import Poller
from airflow_hpc_provider._core.schedulers.panda.replies import mark
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.settings import Connection
from airflow_hpc_provider._core.schedulers.panda.submitting import Submitter
from airflow_hpc_provider._core.staging.base import Staging, Workspace
from airflow_hpc_provider._core.staging.storage import NO_STORAGE
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

# Works are sent one by one, and the ledger is stored between submissions.
BATCH_LIMIT = 100


class GridStaging(Staging):
    """One sandbox goes out for all jobs, and each job's parcel comes back as a message."""

    keeps_payloads = True

    def __init__(self, server: Server, encoding: str | None) -> None:
        self._server, self._encoding = server, encoding

    def complete(self, spec: JobSpec) -> JobSpec:
        if spec.function is None:
            return spec
        try:
            options = self._server.connection.options(spec.resources.options)
        except InvalidStage:
            # They are refused by admit, which knows the job's name.
            return spec
        if options.source_dir_parent_level is not None and not spec.source_dir:
            spec = sandbox.with_implied_source(spec, options.source_dir_parent_level)
        return with_pickled_params(spec) if options.pickle_params and spec.params else spec

    async def preview(
        self, stage: StageRef, attempts: Sequence[Attempt], mask: Mask | None = None
    ) -> Mapping[int, JobFiles]:
        return await results.read_results(
            self._server, Workspace(stage, NO_STORAGE, lambda: None, mask), attempts, self._encoding
        )

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        files = await results.read_results(self._server, workspace, attempts, self._encoding)
        await _close_workflows(self._server, workspace.stage)
        return files


class GridScheduler(Scheduler):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.connection = Connection(endpoint)
        self._server = Server(self.connection)
        self._submitter = Submitter(self._server, self.site)
        self._poller = Poller(self._server, self.site)
        self.lookup = PandaLookup(self._server)
        self._without_excluded = functools.lru_cache(16)(sandbox.without_excluded)
        self.title, self.staging = self._server.title, GridStaging(self._server, self.site.encoding)

    def admit(self, job: FrozenJob) -> None:
        job.request.refuse(self.title, "nodes", "tasks_per_node", "gpus", "account")
        options, payload = self.connection.options(job.request.options), job.definition
        if payload.source_dir and options.exclude_source_files:
            kept = self._without_excluded(payload.source_dir, options.exclude_source_files)
            payload = replace(payload, source_dir=kept)
        setup = None if sandbox.wraps(options.init_env) else options.init_env
        job.payload = sandbox.with_init_env(payload, setup) if setup else payload
        # What has gone into the payload need not be kept in Airflow's copy of the manifest.
        rest = options.model_dump(
            exclude={"exclude_source_files", *(["init_env"] if setup else [])}, exclude_defaults=True
        )
        job.request = replace(job.request, queue=job.request.queue or self.connection.extras.queue, options=rest)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        cache = await self._server.pick_cache(GridNotes.of(workspace.stage).cache)
        await self._upload(workspace, revision, jobs, cache)
        await _close_workflows(self._server, workspace.stage)
        with GridNotes.editing(workspace.stage) as notes:
            notes.workflow, notes.result_limit = None, results.result_limit(len(jobs))
            notes.cache, notes.uploaded_at = cache, int(time.time())
        return BATCH_LIMIT

    async def extend(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        await self._upload(workspace, revision, jobs, GridNotes.of(workspace.stage).cache)
        with GridNotes.editing(workspace.stage) as notes:
            limit = results.result_limit(1 + max(job.index for job in jobs))
            notes.result_limit = min(notes.result_limit or limit, limit)
        return BATCH_LIMIT

    async def _upload(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob], cache: str) -> None:
        require_libraries()
        with tempfile.TemporaryDirectory(prefix="airflow-hpc-") as folder:
            path = Path(folder, sandbox.name(workspace.stage.stage_id, revision))
            await asyncio.to_thread(path.write_bytes, await sandbox.pack(revision, jobs, workspace.storage))
            # The client's errors do not tell bad credentials from an outage.
            await self._server.ping()
            async with open_client(self._server, cache) as client:
                await client.upload(path)

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | None:
        return await self._submitter.find(submission, abandon=abandon)

    async def poll(self, stages: Sequence[StageRef]) -> Sequence[Look]:
        return await self._poller.poll(stages)

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        await self._poller.cancel(cancels)

    async def rehearse(self, workspace: Workspace, batches: Sequence[Batch]) -> Sequence[Rehearsal]:
        return [self._submitter.rehearse(workspace.stage, batch) for batch in batches]

    def native_id(self, submission: SubmissionRef, element: int) -> str | None:
        return submission.native_id and f"{submission.native_id}/{mark(submission.token, element)}"

    async def identify(self) -> str:
        status = await self._server.ping()
        require_libraries()
        note = ""
        with contextlib.suppress(ClusterUnreachable):
            if await self._server.has_broker():
                note = ". Jobs here publish over STOMP: results arrive only if the site's iDDS receiver stores them"
        return f"{self.title}: iDDS answers {self._server.quoted(status)}{note}"

    async def close(self) -> None:
        await self._server.close()


async def _close_workflows(server: Server, stage: StageRef) -> None:
    """Those in which nothing is live, as closing aborts. Any later job gets a new one."""
    notes, busy = GridNotes.of(stage), {WorkNotes.of(sub).request for sub in stage.submissions if sub.is_live}
    for request in [each for each in notes.open if each not in busy]:
        if notes.workflow and notes.workflow.request == request:
            notes.workflow = None
            notes.put(stage)
        # One that stays open is ended by iDDS in time.
        with contextlib.suppress(ClusterUnreachable):
            await server.end_request(request, abort=False)
            notes.open.remove(request)
            notes.put(stage)
