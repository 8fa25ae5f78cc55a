"""The grid as a scheduler: one iDDS workflow for each try at a stage, and one work for each attempt at a job."""

import asyncio
import contextlib
import functools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.schedulers.base import Batch, Look, Scheduler, Workspace
from airflow_hpc_provider._core.schedulers.panda import results, sandbox
from airflow_hpc_provider._core.schedulers.panda.client import open_client, require_libraries
from airflow_hpc_provider._core.schedulers.panda.polling import Poller
from airflow_hpc_provider._core.schedulers.panda.replies import mark
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.settings import Connection
from airflow_hpc_provider._core.schedulers.panda.submitting import Submitter
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# Works are sent one by one, and the ledger is stored between submissions.
BATCH_LIMIT = 100


class GridScheduler(Scheduler):
    keeps_payloads = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.connection = Connection(endpoint)
        self._server = Server(self.connection)
        self._submitter = Submitter(self._server, self.site)
        self._poller = Poller(self._server, self.site)
        self._without_excluded = functools.lru_cache(16)(sandbox.without_excluded)

    @property
    def title(self) -> str:
        return self._server.title

    def complete(self, spec: JobSpec) -> JobSpec:
        level = spec.resources.options.get("source_dir_parent_level", self.connection.extras.source_dir_parent_level)
        # A level that is no number is refused by admit, which knows the job's name.
        if spec.function is None or spec.source_dir or not str(level).isdecimal():
            return spec
        return sandbox.with_implied_source(spec, int(str(level)))

    def admit(self, job: FrozenJob) -> None:
        job.request.refuse(self.title, "nodes", "tasks_per_node", "gpus", "account")
        options, payload = self.connection.options(job.request.options), job.definition
        if payload.source_dir and options.exclude_source_files:
            kept = self._without_excluded(payload.source_dir, options.exclude_source_files)
            payload = replace(payload, source_dir=kept)
        job.payload = sandbox.with_init_env(payload, options.init_env) if options.init_env else payload
        # What has gone into the payload need not be kept in Airflow's copy of the manifest.
        rest = options.model_dump(exclude={"init_env", "exclude_source_files"}, exclude_defaults=True)
        job.request = replace(job.request, queue=job.request.queue or self.connection.extras.queue, options=rest)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> None:
        require_libraries()
        ledger = workspace.ledger
        with tempfile.TemporaryDirectory(prefix="airflow-hpc-") as folder:
            # All users' sandboxes share one namespace.
            path = Path(folder, f"airflow-hpc-{ledger.stage_id}-{revision}.tar.gz")
            await asyncio.to_thread(path.write_bytes, await sandbox.pack(revision, jobs, workspace.storage))
            # The client's errors do not tell bad credentials from an outage.
            await self._server.ping()
            async with open_client(self._server) as client:
                await client.upload(path)
        await self._close_workflow(ledger)
        ledger.handle.pop("workflow", None)
        ledger.handle.update(sandbox=path.name, result_limit=results.result_limit(len(jobs)))
        ledger.batch_limit = BATCH_LIMIT

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, str | HpcError]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        return await self._submitter.find(submission, abandon=abandon)

    async def poll(self, ledgers: Sequence[Ledger]) -> Sequence[Look]:
        return await self._poller.poll(ledgers)

    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        failure = None
        for ledger in ledgers:
            try:
                await self._poller.cancel(ledger)
            except ClusterUnreachable as error:
                failure = error
        if failure:
            raise failure

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        remains = await results.collect(self._server, workspace, attempts)
        await self._close_workflow(workspace.ledger)
        return remains

    def native_id(self, submission: Submission, element: int) -> str | None:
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

    async def _close_workflow(self, ledger: Ledger) -> None:
        """Close the workflows in which nothing is live, as closing aborts. Any later job gets a new one."""
        handle = ledger.handle
        busy = {sub.handle.get("request") for sub in ledger.submissions if sub.is_live}
        for request in [each for each in handle.get("open", ()) if each not in busy]:
            if handle.get("workflow", {}).get("request") == request:
                del handle["workflow"]
            # One that stays open is ended by iDDS in time.
            with contextlib.suppress(ClusterUnreachable):
                await self._server.end_request(request, abort=False)
                handle["open"].remove(request)
