"""What some schedulers can tell of their site. It makes errors clearer and caps cheaper, but nothing needs it."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.schedulers.batch.terms import Query, Ticket

#: With which the command of ``sample`` exits if the scheduler took no job.
NOT_TAKEN = 91


class Cap(NamedTuple):
    """One of the site's limits on submitted jobs."""

    name: str
    limit: int
    used: int


class SiteQuestions:
    #: Prints the name of each queue.
    queues: str | None = None
    #: Prints the clusters, with commas between, to which the login's environment sends jobs.
    login_clusters = ":"

    def clusters(self, job: FrozenJob | None, from_login: list[str]) -> list[str]:
        """The clusters to which a job may go. Empty for the login node's own."""
        return []

    def parts(self, job: FrozenJob) -> int:
        """How many jobs a script counts as under a cap."""
        return 1

    def caps(self, ticket: Ticket, refusal: str) -> Query[list[Cap]] | None:
        """The user's caps of the kind that ``refusal`` names."""
        return None

    def sample(self, script: str) -> str | None:
        """Prints a queue listing that shows ``script``, held, and leaves no job behind."""
        return None

    def checks(self) -> Sequence[Query[Finding]]:
        """For ``airflow hpc check``: accounting, limits and the like."""
        return ()
