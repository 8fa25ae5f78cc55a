"""Bohrium behind the scheduler protocol. Each submission is one job, and each try of a stage is one job group."""

from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Batch, Look, Scheduler, Workspace
from airflow_hpc_provider._core.schedulers.bohrium import logs
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, Refused, together
from airflow_hpc_provider._core.schedulers.bohrium.listing import Lister
from airflow_hpc_provider._core.schedulers.bohrium.order import order_of, tidy
from airflow_hpc_provider._core.schedulers.bohrium.polling import Poller
from airflow_hpc_provider._core.schedulers.bohrium.results import Results
from airflow_hpc_provider._core.schedulers.bohrium.settings import JOB_PAGE, BohriumSettings
from airflow_hpc_provider._core.schedulers.bohrium.submitting import Submitter
from airflow_hpc_provider._core.schedulers.bohrium.transfer import Transfer
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.exceptions import HpcError, InvalidStage


class BohriumScheduler(Scheduler):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.site = self.site.model_copy(update={"job_url": self.site.job_url or JOB_PAGE})
        self._settings = settings = endpoint.settings(BohriumSettings)
        self._api = Api(endpoint, settings)
        self._transfer = Transfer(settings)
        lister = Lister(self._api)
        self._submitter = Submitter(self._api, self._transfer, lister, settings)
        self._results = Results(self._api, self._transfer, settings)
        self._poller = Poller(self._api, lister, self._results, settings.parallel_requests, self.site.grace_period)

    @property
    def title(self) -> str:
        return self._api.title

    def admit(self, job: FrozenJob) -> None:
        order_of(job, job.request, self._settings)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> None:
        ledger, groups = workspace.ledger, {}
        await self._api.user()
        if self._settings.grouped:
            name = f"{tidy(ledger.stage_name)}-{ledger.stage_id[:12]}"
            for project in {order_of(job, job.request, self._settings).project for job in jobs}:
                try:
                    groups[str(project)] = await self._api.add_group(project, name)
                except Refused as refusal:
                    raise InvalidStage(f"{refusal} Check that the key's owner is a member of that project.") from None
        ledger.handle["groups"], ledger.batch_limit = groups, 1

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, str | HpcError]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        return await self._submitter.find(ledger, submission, abandon=abandon)

    async def poll(self, ledgers: Sequence[Ledger]) -> Sequence[Look]:
        return await self._poller.poll(ledgers)

    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        await self._poller.cancel(ledgers)

    async def read_logs(self, requests: Sequence[tuple[Ledger, LogRequest]]) -> Sequence[LogPiece | None]:
        async def read(ask: LogRequest) -> LogPiece | None:
            file = layout.log(ask.slot, ask.submission.attempt, ask.stream)
            return await logs.read(self._api, ask.submission.native_id, file, ask.offset, ask.limit)

        asked = requests if self._settings.output_log else ()
        answers = await together((read(ask) for _, ask in asked), self._settings.parallel_requests)
        pieces = [answer if isinstance(answer, LogPiece) else None for answer in answers]
        return pieces + [None] * (len(requests) - len(pieces))

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        return await self._results.collect(workspace, attempts)

    async def remove(self, ledger: Ledger) -> None:
        await self._results.remove(ledger)

    async def identify(self) -> str:
        return f"{self.title}: the access key is that of user {await self._api.user()} (API {self._api.version})"

    async def close(self) -> None:
        await self._api.http.close()
        await self._transfer.http.close()
