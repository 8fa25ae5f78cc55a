"""What the engine asks of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest, Observation
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.schedulers.inspection import Inspector
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

#: One stage's live jobs by slot, or what kept the scheduler from seeing that stage.
Look = dict[int, Observation] | HpcError


@dataclass(frozen=True)
class Workspace:
    """A stage, as the worker that submits for it holds it."""

    ledger: Ledger
    storage: Storage
    #: Stores the ledger. Call it after noting in a ``handle`` what a crash must not lose.
    save: Callable[[], None]


@dataclass(frozen=True)
class Batch:
    """A submission to make. ``jobs`` are in the order of its elements, and ``request`` is for each."""

    submission: Submission
    jobs: Sequence[FrozenJob]
    request: Request


class Scheduler(ABC):
    """One cluster. An instance serves many stages, and keeps what must last in their ledgers' handles.

    Any method may raise ``ClusterUnreachable``, and must be safe to call again afterwards. Making an instance
    does no I/O, and nothing here may block the event loop, which a triggerer shares.
    """

    #: It has the payloads from ``prepare`` on, so that Airflow's copy of the manifest can do without them.
    keeps_payloads: bool = False

    def __init__(self, endpoint: Endpoint) -> None:
        self.site = endpoint.settings(Site)

    @property
    @abstractmethod
    def title(self) -> str:
        """For messages: ``Slurm on login.example.org``."""

    @property
    def throttles(self) -> bool:
        """It obeys ``Submission.throttle``. Otherwise the engine keeps jobs back until there is room."""
        return False

    def complete(self, spec: JobSpec) -> JobSpec:
        """A job's declaration, with what the scheduler's own options imply, before anything is read for it."""
        return spec

    @abstractmethod
    def admit(self, job: FrozenJob) -> None:
        """Raise ``InvalidStage`` for what cannot be honoured. May set the job's ``header`` and ``request``."""

    async def read_scripts(self, patterns: Sequence[str]) -> Mapping[str, Mapping[str, bytes]]:
        """For each ``remote_script`` path or glob, the matching files by absolute path."""
        raise InvalidStage(f"{self.title} has no files of its own to run. Use script instead of remote_script.")

    @abstractmethod
    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> None:
        """Get ready to run ``jobs`` and set the ledger's ``batch_limit``. Called for each try; starts no job."""

    @abstractmethod
    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, str | HpcError]:
        """Send the batches, and answer by token with the scheduler's id or with what went wrong.

        ``InvalidStage`` and ``QueueFull`` say that the batch will never run, and so does leaving its token
        out, as for those after one that failed. Any other error, given or raised, leaves the matter open:
        the engine will ``find`` the submission before it sends the same one again.
        """

    @abstractmethod
    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        """The id of a submission that may have been made, or None if sending it cannot run a job twice.

        With ``abandon`` it will not be sent again, and None means that it will never run. Raise
        ``OutcomeUnknown`` when neither can be shown; the engine asks again for a grace period, then stops.
        """

    @abstractmethod
    async def poll(self, ledgers: Sequence[Ledger]) -> Sequence[Look]:
        """One look at the ``live`` jobs of each ledger's ``watched()`` submissions, with as few queries as can be.

        A job that is left out stays as it was. A ledger may not have been prepared yet. Give ``StageGone``
        for one whose files have been deleted.
        """

    async def glance(self, ledgers: Sequence[Ledger]) -> bool:
        """Whether a submission seems to have ended, if that can be told without asking the scheduler.

        It may wait some seconds for that; polls go on meanwhile.
        """
        return False

    @abstractmethod
    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        """Ask that the ``cancelling`` jobs which the last poll saw live be stopped. Later polls confirm it."""

    async def throttle(self, changes: Sequence[tuple[Ledger, Submission, int | None]]) -> Sequence[str | None]:
        """Give each submission its new throttle, and answer in order with None or with why the site forbids that.

        It may stop at the first refusal. Only called when ``throttles`` is true.
        """
        raise NotImplementedError

    async def read_logs(self, requests: Sequence[tuple[Ledger, LogRequest]]) -> Sequence[LogPiece | None]:
        """What running jobs have printed since the last time; None where there is nothing new to be had."""
        return [None] * len(requests)

    @abstractmethod
    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        """What each attempt left, by slot. An attempt that is left out left nothing."""

    def native_id(self, submission: Submission, element: int) -> str | None:
        """What a user would call one job of a submission."""
        return submission.native_id

    async def remove(self, ledger: Ledger) -> None:  # noqa: B027 - a service may keep nothing of ours
        """Delete what we made for a stage that has ended, and nothing else."""

    def inspector(self) -> Inspector:
        """For ``airflow hpc``. The default makes do with ``identify``, ``find`` and ``poll``."""
        return Inspector(self)

    @abstractmethod
    async def identify(self) -> str:
        """Log in, and say what answered."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of connections."""
