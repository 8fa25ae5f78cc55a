"""Slurm's dialect, less what only its commands can do."""

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.site import Cap, SiteQuestions
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Query, Submit, Ticket
from airflow_hpc_provider._core.schedulers.slurm import options
from airflow_hpc_provider._core.schedulers.slurm.commands import Commands
from airflow_hpc_provider._core.schedulers.slurm.dialect import DEFAULT_ARRAY_LIMIT, SlurmDialect
from airflow_hpc_provider._core.schedulers.slurm.rest.options import Options, resolve
from airflow_hpc_provider._core.schedulers.slurm.site import SlurmSite
from airflow_hpc_provider._core.transports.shell import join


class _Site(SlurmSite):
    login_clusters = SiteQuestions.login_clusters

    def caps(self, ticket: Ticket, refusal: str) -> Query[list[Cap]] | None:
        return None


class RestDialect(SlurmDialect):
    has_test_mode = False
    knows_array_limit = False

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.site = _Site(Commands(self.program, None))

    def admit(self, job: FrozenJob) -> None:
        super().admit(job)
        self.options_of(job)

    def options_of(self, job: FrozenJob) -> Options:
        return resolve(job.header or (), options.arguments(job.header, job.request), {})

    def arrays(self) -> Query[int]:
        """A lower limit is learnt from refusals."""
        return Query(":", lambda _: DEFAULT_ARRAY_LIMIT)

    def submit(self, launch: Launch) -> Submit:
        submit = super().submit(launch)
        return submit._replace(command=f"POST job/submit {join(submit.words)}")
