"""What sets one command-line scheduler apart: pure functions that build commands and read replies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from airflow_hpc_provider._core.model.faults import QueueFull
from airflow_hpc_provider._core.model.ledger import Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.site import Endpoint, FromJson, Settings
from airflow_hpc_provider._core.model.specs import Line
from airflow_hpc_provider._core.schedulers.batch.probe import Probe
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import quote_path
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

NOT_TAKEN = 91


class OwnQueueFull(QueueFull):
    """A cap on this user's jobs alone. If it is met while the user has none, it can never clear."""


class ArrayTooLarge(InvalidStage):
    """A smaller array may be taken."""


class Cap(NamedTuple):
    """One of the site's limits on submitted jobs."""

    name: str
    limit: int
    used: int


@dataclass(frozen=True, slots=True)
class Ticket:
    """A submission on a cluster."""

    submission: Submission
    #: The absolute path of its token's folder.
    folder: str
    #: The absolute path of the folder with its try's remote files.
    tools: str
    #: Which of the scheduler's clusters is meant; empty for the login node's own.
    cluster: str = ""

    @property
    def id(self) -> str:
        return str(self.submission.native_id)

    @property
    def is_array(self) -> bool:
        """It is an array of ours. A lone job is not, even if its script makes an array of its own."""
        return len(self.submission.slots) > 1


@dataclass(frozen=True, slots=True)
class Launch:
    """All that goes into one submit command. The command runs in the folder that the job should start in."""

    ticket: Ticket
    request: Request
    #: For the job's name: the stage's, in safe characters.
    stem: str
    #: The absolute path of the script to submit.
    script: str
    #: Set for a user's script, which goes out alone and keeps its own name and output files.
    job: FrozenJob | None

    @property
    def header(self) -> tuple[str, ...]:
        return (self.job.header or ()) if self.job else ()

    @property
    def count(self) -> int:
        return len(self.ticket.submission.slots)

    @property
    def name(self) -> str:
        return f"{self.stem}-{self.ticket.submission.label}"


@dataclass(frozen=True, slots=True)
class Row:
    """One line of the scheduler's queue or history."""

    id: str
    #: Text that holds the submission's label or its launcher's path if the job is ours.
    label: str
    observation: Observation
    #: The array elements that it stands for; None for a job that is no array.
    elements: Sequence[int] | None = None
    code: int | None = None
    restarts: int = 0
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    cores: int | None = None
    cluster: str = ""


class _Commands(Settings):
    commands: Annotated[dict[str, Line], FromJson] = Field(default_factory=dict)


class Dialect(ABC):
    """Commands are bash, in ASCII, with every value that is not ours passed through ``transports.shell``."""

    title: ClassVar[str]
    #: The programs that it runs, for which a connection may name other paths.
    programs: ClassVar[tuple[str, ...]]
    #: Finds the id, as group 1, in a submit command's output. Read by bash, so an extended regular expression.
    accepted: ClassVar[str]
    #: Shell words that give, on the node: the submission's id, the element (from 1), the times that the job has
    #: been restarted and, for a script's own array, this part's index and the number of parts.
    array_identity: ClassVar[str]
    lone_identity: ClassVar[str]
    #: Files of ``remote`` that its commands need, beside the wrapper.
    tools: ClassVar[tuple[str, ...]] = ()
    #: It can hold a submission, and limit how many of an array's elements run.
    throttles: ClassVar[bool] = False
    #: Only the host that took a job can see it.
    bound_to_host: ClassVar[bool] = False

    def __init__(self, endpoint: Endpoint) -> None:
        self._paths = endpoint.settings(_Commands).commands
        if unknown := set(self._paths) - set(self.programs):
            raise InvalidStage(
                f"The commands of connection {endpoint.conn_id!r} name {min(unknown)!r}, which is not run for "
                f"{self.title}. Choose from: {', '.join(self.programs)}."
            )

    def program(self, name: str) -> str:
        return quote_path(self._paths.get(name, name))

    @abstractmethod
    def admit(self, job: FrozenJob) -> None:
        """As ``Scheduler.admit``. Setting ``job.header`` makes the job go out as a user's script."""

    @abstractmethod
    def version_command(self) -> str:
        """Prints the scheduler's version on its first line, and fails if the scheduler does not answer."""

    def probes(self) -> Sequence[Probe]:
        """What ``airflow hpc check`` asks beyond the version and the queue: accounting, limits and the like."""
        return ()

    def sample_command(self, script: str) -> str | None:
        """Prints a queue listing that shows ``script``, held, and leaves no job behind. May exit with ``NOT_TAKEN``."""
        return None

    def limits_command(self) -> str:
        """Run once a try for a stage of several jobs. What it prints goes to ``array_limit``."""
        return ":"

    def cluster_command(self) -> str:
        """Prints the clusters, with commas between, to which the login's environment sends jobs."""
        return ":"

    def clusters(self, job: FrozenJob, from_login: str) -> list[str]:
        """Those on one of which a job will be; none for the login node's own."""
        return []

    def cluster_in_reply(self, text: str) -> str | None:
        """The one that accepted a job, if the submit command says."""
        return None

    @abstractmethod
    def array_limit(self, text: str) -> int:
        """The most elements in one array; 1 where there are no arrays."""

    def launcher_head(self, launch: Launch) -> list[str]:
        """The lines of the submitted script that come before the call of the wrapper."""
        return ["#!/bin/bash", *launch.header]

    def notes(self, launch: Launch) -> dict[str, Any]:
        """What to keep in the submission's handle."""
        return {}

    @abstractmethod
    def submit_command(self, launch: Launch) -> str:
        """Unless it is a user's script, the job's own output goes to ``<ticket.folder>/<element>.log``."""

    @abstractmethod
    def refusal(self, text: str) -> HpcError:
        """Read a failed submit command: ``InvalidStage``, ``QueueFull`` or ``OutcomeUnknown``."""

    def parts(self, job: FrozenJob) -> int:
        """How many jobs a script counts as under a cap."""
        return 1

    def caps_command(self, ticket: Ticket) -> str | None:
        return None

    def parse_caps(self, text: str, refusal: str) -> list[Cap]:
        """The user's caps of the kind that ``refusal`` names."""
        return []

    def queues_command(self) -> str | None:
        """Prints the name of each queue."""
        return None

    @abstractmethod
    def queue_command(self, tickets: Sequence[Ticket]) -> str:
        """Lists at least these submissions' jobs, also those whose id is not known yet, in one query.

        Here and in ``history_command``, all tickets are for the same cluster.
        """

    @abstractmethod
    def parse_queue(self, reply: Reply) -> list[Row]:
        """Raise ``ClusterUnreachable``, or ``UnreadableReply``, unless it is beyond doubt a whole listing."""

    def history_command(self, tickets: Sequence[Ticket]) -> str | None:
        """Asks after jobs that have left the queue, and what they used."""
        return None

    def parse_history(self, reply: Reply, tickets: Sequence[Ticket]) -> list[Row] | None:
        """None if the site keeps no history. Raise ``ClusterUnreachable`` if it is only out of reach."""
        return None

    def reason_in_log(self, text: str) -> str | None:
        """Why the scheduler ended a job, if the end of the job's own output file tells."""
        return None

    @abstractmethod
    def cancel_command(self, targets: Sequence[tuple[Ticket, str, Sequence[int] | None]]) -> str:
        """Cancels, for each ticket and id, those elements or the whole job."""

    def throttle_command(self, ticket: Ticket, throttle: int | None) -> str:
        """Changes the submission's throttle from the one that it has."""
        raise NotImplementedError

    def element_id(self, native_id: str, element: int) -> str:
        return f"{native_id}_{element}"
