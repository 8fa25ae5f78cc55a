"""The Python or conda environment that jobs ask for, and how far a stage has come with it."""

import re

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.model.manifest import Request

#: A user and password in a URL, or a conda channel's token.
CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=/t/)[\w${}-]{8,}/")
# Of all its jobs' results together.
_MOST_VERSIONS = 100_000


def without_credentials(text: str) -> str:
    return CREDENTIALS.sub("", text)


def masked(text: str) -> str:
    """Also where a password has a slash that should have been escaped."""
    return CREDENTIALS.sub(lambda found: f"***{found[0][-1]}", re.sub(r"(?<=://)[^/\s:]*:\S*@", "***@", text))


class Build(BaseModel):
    """One of a stage's environments, in its ledger."""

    #: The first job that has it, for messages.
    job: str
    #: The revision that has its recipe.
    revision: str
    #: What a job that builds it asks for. None on the login node.
    request: Request | None = None
    #: In this try.
    is_started: bool = False
    is_ready: bool = False
    has_wheels: bool = False
    kills: int = 0
    #: Of the last job that was to build it.
    token: str | None = None
    #: Its packages' versions, from each try on in which they were new.
    versions: dict[int, dict[str, str]] = Field(default_factory=dict)

    def versions_in(self, try_number: int, jobs: int = 1) -> dict[str, str] | None:
        """For a stage of very many ``jobs``, only the first: Python's, and those of what was asked for by name."""
        found = self.versions.get(max((each for each in self.versions if each <= try_number), default=0))
        return found and dict(list(found.items())[: max(_MOST_VERSIONS // max(jobs, 1), 3)])
