"""The scheduler: one platform job for each of ours, with or without a folder that it shares with us."""

from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Batch, Look, Scheduler, Workspace
from airflow_hpc_provider._core.schedulers.batch.cluster import root_of, stem_of
from airflow_hpc_provider._core.schedulers.batch.inspection import FolderInspector
from airflow_hpc_provider._core.schedulers.clusterx import collecting, launching, parameters
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge
from airflow_hpc_provider._core.schedulers.clusterx.polling import Poller
from airflow_hpc_provider._core.schedulers.clusterx.submitting import Submitter
from airflow_hpc_provider._core.schedulers.inspection import Inspector
from airflow_hpc_provider._core.staging import contents
from airflow_hpc_provider._core.staging.remote import RemoteFolder, read_logs, read_scripts
from airflow_hpc_provider.exceptions import HpcError, InvalidStage


class ClusterxScheduler(Scheduler):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._bridge = Bridge(endpoint)
        self._transport = self._bridge.transport
        self._work_dir = self._bridge.settings.work_dir
        self._submitter = Submitter(self._bridge, self.site.grace_period)
        self._poller = Poller(self._bridge, self.site.grace_period)
        self.keeps_payloads = self._work_dir is not None

    @property
    def title(self) -> str:
        return self._bridge.title

    def admit(self, job: FrozenJob) -> None:
        parameters.check(job.request)
        if self._work_dir is None:
            launching.require_portable(job)

    async def read_scripts(self, patterns: Sequence[str]) -> Mapping[str, Mapping[str, bytes]]:
        return await read_scripts(self._transport, patterns)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> None:
        ledger = workspace.ledger
        kinds = list({repr(job.request): job for job in reversed(jobs)}.values())
        params = [parameters.of_request(job.request) for job in kinds]
        for job, flaw in zip(kinds, await self._bridge.call("check", params=params), strict=True):
            if flaw:
                raise InvalidStage(f"Job {job.name!r} is invalid: {flaw}. Correct its resources.")
        place = ledger.handle.get("folder") or (
            self._work_dir and f"{self._work_dir}/{stem_of(ledger)}-{ledger.stage_id[:12]}"
        )
        if place:
            entries = list(contents.revision_entries(revision, jobs, containers=False))
            filled = await RemoteFolder(self._transport, place).fill(ledger, revision, entries, workspace.storage)
            ledger.handle["folder"] = filled.root
        ledger.batch_limit = 1

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, str | HpcError]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        return await self._submitter.find(ledger, submission, abandon=abandon)

    async def poll(self, ledgers: Sequence[Ledger]) -> Sequence[Look]:
        return await self._poller.poll(ledgers)

    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        await self._poller.cancel(ledgers)

    async def read_logs(self, requests: Sequence[tuple[Ledger, LogRequest]]) -> Sequence[LogPiece | None]:
        """The platform's log holds both streams, and is given as standard output."""
        shared, carried = {}, {}
        for at, (ledger, ask) in enumerate(requests):
            sub = ask.submission
            if sub.handle.get("shared"):
                shared[at] = root_of(ledger), ask
            elif ask.stream == "stdout" and sub.native_id:
                carried[at] = collecting.log_request(sub, ask.offset, ask.limit)
        pieces = dict(zip(shared, await read_logs(self._transport, list(shared.values())), strict=True))
        if carried:
            logs = await self._bridge.ask("logs", requests=list(carried.values()))
            for at, log in zip(carried, logs, strict=True):
                pieces[at] = LogPiece(log["text"].encode(), log["size"]) if log.get("text") else None
        return [pieces.get(at) for at in range(len(requests))]

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        return await collecting.collect(self._bridge, workspace, attempts, self.site.grace_period)

    async def remove(self, ledger: Ledger) -> None:
        if "folder" in ledger.handle:
            await RemoteFolder(self._transport, root_of(ledger)).remove(ledger)

    def inspector(self) -> Inspector:
        return FolderInspector(self, self._transport, self._work_dir) if self._work_dir else Inspector(self)

    async def identify(self) -> str:
        backend = await self._bridge.call("about")
        return f"{self.title}: the {backend} back end, {'with' if self._work_dir else 'without'} a shared folder"

    async def close(self) -> None:
        await self._transport.close()
