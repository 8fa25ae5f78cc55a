"""Bohrium behind the scheduler protocol. Each submission is one job, and each try of a stage is one job group."""

from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Unknown
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Look
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Batch, Cancel, Scheduler
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, Refused
from airflow_hpc_provider._core.schedulers.bohrium.listing import Lister
from airflow_hpc_provider._core.schedulers.bohrium.lookup import BohriumLookup
from airflow_hpc_provider._core.schedulers.bohrium.order import order_of, tidy
from airflow_hpc_provider._core.schedulers.bohrium.polling import Poller
from airflow_hpc_provider._core.schedulers.bohrium.results import Results
from airflow_hpc_provider._core.schedulers.bohrium.settings import JOB_PAGE, BohriumSettings
from airflow_hpc_provider._core.schedulers.bohrium.states import GroupNotes
from airflow_hpc_provider._core.schedulers.bohrium.submitting import Submitter
from airflow_hpc_provider._core.schedulers.bohrium.transfer import Transfer
from airflow_hpc_provider._core.staging import parcel
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import InvalidStage


class BohriumScheduler(Scheduler):
    starts_images = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.site = self.site.model_copy(update={"job_url": self.site.job_url or JOB_PAGE})
        self._settings = settings = endpoint.settings(BohriumSettings)
        self.default_image = settings.image
        self._api = Api(endpoint, settings)
        self._transfer = Transfer(settings)
        self.lookup = BohriumLookup(self._api, settings.parallel_requests)
        lister = Lister(self._api)
        self._submitter = Submitter(self._api, self._transfer, lister, settings)
        results = Results(self._api, self._transfer, lister, settings, self.site.encoding)
        self.title, self.staging = self._api.title, results
        self._poller = Poller(self._api, lister, results, settings.parallel_requests, self.site.grace_period)

    def admit(self, job: FrozenJob) -> None:
        order_of(job, job.request, self._settings)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        await self._api.user()
        return await self._add_groups(workspace.stage, jobs, {})

    async def extend(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        return await self._add_groups(workspace.stage, jobs, GroupNotes.of(workspace.stage).groups or {})

    async def _add_groups(self, stage: StageRef, jobs: Sequence[FrozenJob], groups: dict[str, int]) -> int:
        if self._settings.grouped:
            name = f"{tidy(stage.stage_name)}-{stage.stage_id[:12]}"
            projects = {order_of(job, job.request, self._settings).project for job in jobs}
            for project in [each for each in projects if str(each) not in groups]:
                try:
                    groups[str(project)] = await self._api.add_group(project, name)
                except Refused as refusal:
                    raise InvalidStage(f"{refusal} Check that the key's owner is a member of that project.") from None
        GroupNotes(groups=groups).put(stage)
        return 1

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | Unknown | None:
        return await self._submitter.find(stage, submission, abandon=abandon)

    async def poll(self, stages: Sequence[StageRef]) -> Sequence[Look]:
        return await self._poller.poll(stages)

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        await self._poller.cancel(cancels)

    async def rehearse(self, workspace: Workspace, batches: Sequence[Batch]) -> Sequence[Rehearsal]:
        stage = workspace.stage

        def shown(batch: Batch) -> Rehearsal:
            order = order_of(batch.jobs[0], batch.request, self._settings)
            launcher = parcel.entries(stage, batch.submission, order.job, stage.timeout, order.header)[0].content
            script = launcher.decode() if isinstance(launcher, bytes) else None
            return Rehearsal.of_request(order.body(batch.submission, batch.submission.native_id, "UPLOAD"), script)

        return list(map(shown, batches))

    async def identify(self) -> str:
        return f"{self.title}: the access key is that of user {await self._api.user()} (API {self._api.version})"

    async def close(self) -> None:
        await self._api.http.close()
        await self._transfer.http.close()
