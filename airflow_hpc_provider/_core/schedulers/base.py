"""What the engine asks of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Unknown
from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.model.findings import Finding, Presence
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, Look, Observation
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.schedulers.lookup import Lookup
from airflow_hpc_provider._core.staging.base import Staging, Workspace
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider.exceptions import HpcError, InvalidStage


@dataclass(frozen=True)
class Batch:
    """A submission to make. ``jobs`` are in the order of its elements, and ``request`` is for each."""

    submission: SubmissionRef
    jobs: Sequence[FrozenJob]
    request: Request


class Cancel(NamedTuple):
    """A submission with live jobs that are ``cancelling``."""

    stage: StageRef
    submission: SubmissionRef
    #: Those that the last look saw live, by slot. Only they are known to be ours.
    seen: Mapping[int, Observation]
    #: That look saw no other job of the submission live.
    whole: bool


class Scheduler(ABC):
    """One cluster. An instance serves many stages, and keeps what must last in ``Notes`` on them.

    Any method may raise ``ClusterUnreachable``, and must be safe to call again afterwards. Making an instance
    does no I/O, and nothing here may block the event loop, which a triggerer shares.
    """

    #: For messages: ``Slurm on login.example.org``.
    title: str
    staging: Staging
    #: It obeys ``SubmissionRef.throttle``. Otherwise the engine keeps jobs back until there is room.
    throttles = False
    #: What ``SubmissionRef.after`` may hold, as ``Dialect.dependencies``. The engine keeps other jobs back.
    dependencies: Collection[str] = ()
    #: It obeys ``SubmissionRef.avoid``.
    avoids_nodes = False
    #: A command might not reach the cluster, so only a function can test it.
    tested_by_function = False
    #: For sensors: the way to anybody's jobs, and to the cluster's files.
    lookup: Lookup | None = None
    transport: Transport | None = None
    #: It starts a job's ``image`` itself. Otherwise the payload's script does, with Apptainer.
    starts_images = False
    #: The image of a job that names none, where the connection has one.
    default_image: str | None = None
    #: Shell words that run a command once on each node of an allocation, where we know how.
    on_each_node: str | None = None
    #: How ``ranks.sh`` starts a job's tasks on its other nodes: a program that it knows, or ``each`` if the platform
    #: runs the job on each.
    launcher: str | None = None
    #: Why its jobs cannot be packed, and what to do.
    cannot_pack: str | None = None

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.site = endpoint, endpoint.settings(Site)

    @abstractmethod
    def admit(self, job: FrozenJob) -> None:
        """Raise ``InvalidStage`` for what cannot be honoured. May set the job's ``header`` and ``request``."""

    @abstractmethod
    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        """Get ready to run ``jobs``, starting none. Returns the most jobs that one submission can hold."""

    @abstractmethod
    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        """By token. One that is left out was not sent this time. An error leaves every one ``Unknown``."""

    @abstractmethod
    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | Unknown | None:
        """A submission that may have been made. None means that sending it again cannot run a job twice.

        With ``abandon`` it will not be sent again, and None means that it will never run.
        """

    @abstractmethod
    async def poll(self, stages: Sequence[StageRef]) -> Sequence[Look]:
        """One look at the ``live`` jobs of each stage's ``watched()`` submissions, with as few queries as can be.

        An ending comes from ``verdict``, and a job that is left out stays as it was. A stage may not be prepared yet.
        """

    @abstractmethod
    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        """Ask that these jobs be stopped. Later polls confirm it."""

    @abstractmethod
    async def identify(self) -> str:
        """Log in, and say what answered."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of connections."""

    # The rest is optional.

    @property
    def shared_folder(self) -> SharedFolder | None:
        """The stage folder, if its jobs see it."""
        return self.staging if isinstance(self.staging, SharedFolder) and self.staging.shares_files else None

    async def log_in(self) -> None:  # noqa: B027 - most log in with their first request
        """Ahead of ``prepare``, so that the wait for the cluster and the checking of many jobs overlap."""

    def credentials_stamp(self) -> object:
        """Changes when there are new credentials to log in with."""
        return self.transport and self.transport.credentials_stamp()

    async def login_script(self) -> str:
        """Shell text that gives a command on the ``shared_folder``'s host the environment of a login."""
        return ""

    async def extend(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        """As ``prepare``, for more jobs of a stage that has been prepared. The earlier revisions stay in use."""
        return await self.prepare(workspace, revision, jobs)

    async def throttle(self, changes: Sequence[tuple[StageRef, SubmissionRef, int | None]]) -> Sequence[str | None]:
        """Give each its new throttle, and answer in order with None or why the site forbids that. May stop there."""
        raise NotImplementedError

    async def add_usage(self, stage: StageRef, attempts: Sequence[Attempt], files: Mapping[int, JobFiles]) -> None:  # noqa: B027
        """Add what only the scheduler knows of these attempts, such as their peak memory."""

    def native_id(self, submission: SubmissionRef, element: int) -> str | None:
        """What a user would call one job of a submission."""
        return submission.native_id

    async def foresee(self, stage: StageRef, jobs: Sequence[FrozenJob]) -> int:
        """For a dry run, in place of ``prepare``. It leaves nothing on the cluster."""
        return 1

    async def rehearse(self, workspace: Workspace, batches: Sequence[Batch]) -> Sequence[Rehearsal]:
        """For a dry run, in place of ``submit``. It starts no job."""
        raise InvalidStage(f"{self.title} has no dry run.")

    async def diagnose(self) -> AsyncIterator[Finding]:
        """For ``airflow hpc check``. An error ends it, as the failure of the login."""
        yield Finding("login", "ok", await self.identify())

    async def census(self, stages: Sequence[StageRef]) -> list[list[Presence] | HpcError] | None:
        """What is live under the stages' tokens, whether or not its id is known. None if it cannot be listed so."""
        return None


def require_an_answer(looks: Sequence[Look], asked: int) -> None:
    """One stage's trouble leaves the others alone. A denial, or everybody's trouble, makes the watcher back off."""
    errors = [look for look in looks if isinstance(look, HpcError)]
    for error in errors:
        if isinstance(error, AccessDenied) or len(errors) >= asked:
            raise error
