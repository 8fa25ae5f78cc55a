"""The scheduler: one platform job for each of ours, with or without a folder that it shares with us."""

from collections.abc import AsyncIterator, Mapping, Sequence

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Unknown
from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Look
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Batch, Cancel, Scheduler
from airflow_hpc_provider._core.schedulers.clusterx import launching, parameters
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge
from airflow_hpc_provider._core.schedulers.clusterx.lookup import ClusterxLookup
from airflow_hpc_provider._core.schedulers.clusterx.polling import Poller
from airflow_hpc_provider._core.schedulers.clusterx.staging import ClusterxStaging
from airflow_hpc_provider._core.schedulers.clusterx.submitting import Submitter
from airflow_hpc_provider._core.staging import contents
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.folder_check import try_work_folder
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider.exceptions import InvalidStage


class ClusterxScheduler(Scheduler):
    starts_images = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._bridge = Bridge(endpoint, self.site.grace_period)
        self._work_dir = self._bridge.settings.work_dir
        self._submitter = Submitter(self._bridge)
        self._poller = Poller(self._bridge)
        self.lookup, self.transport = ClusterxLookup(self._bridge), self._bridge.transport
        self.title, self.staging = self._bridge.title, ClusterxStaging(self._bridge)
        if self._work_dir is None:
            self.cannot_pack = "To pack jobs on clusterx, set the connection's work_dir to a folder that they see too."
        else:
            self.launcher = "each"

    @property
    def shared_folder(self) -> SharedFolder | None:
        return self._bridge.folder if self._work_dir else None

    def admit(self, job: FrozenJob) -> None:
        parameters.check(job.request)
        if self._work_dir is None:
            launching.require_portable(job)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        kinds = list({repr(job.request): job for job in reversed(jobs)}.values())
        params = [parameters.of_request(job.request) for job in kinds]
        checked = await self._bridge.call("check", params=params)
        with parameters.PlatformNotes.editing(workspace.stage) as notes:
            notes.backend = checked["backend"]
        for job, flaw in zip(kinds, checked["flaws"], strict=True):
            if flaw:
                raise InvalidStage(f"Job {job.name!r} is invalid: {flaw}. Correct its resources.")
        if self._work_dir or root_of(workspace.stage):
            entries = list(contents.revision_entries(revision, jobs, containers=False))
            await self._bridge.folder.fill(workspace, revision, entries)
        return 1

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | Unknown | None:
        return await self._submitter.find(stage, submission, abandon=abandon)

    async def poll(self, stages: Sequence[StageRef]) -> Sequence[Look]:
        return await self._poller.poll(stages)

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        await self._poller.cancel(cancels)

    async def foresee(self, stage: StageRef, jobs: Sequence[FrozenJob]) -> int:
        if self._work_dir:
            await self._bridge.folder.foresee(stage)
        return 1

    async def rehearse(self, workspace: Workspace, batches: Sequence[Batch]) -> Sequence[Rehearsal]:
        return await self._submitter.rehearse(workspace, batches)

    async def diagnose(self) -> AsyncIterator[Finding]:
        yield Finding("login", "ok", await self.identify())
        if self._work_dir:
            yield await try_work_folder(self._bridge.transport, self._work_dir)

    async def identify(self) -> str:
        backend = await self._bridge.call("about")
        return f"{self.title}: the {backend} back end, {'with' if self._work_dir else 'without'} a shared folder"

    async def close(self) -> None:
        await self._bridge.transport.close()
