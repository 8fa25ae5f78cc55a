"""What passes between a dialect and the code that drives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

from pydantic import Field

from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.references import Notes, StageRef, SubmissionRef, revision_of
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.transports.base import Reply

_Answer = TypeVar("_Answer")


class Query(NamedTuple, Generic[_Answer]):
    """A command, and what makes sense of its reply."""

    command: str
    read: Callable[[Reply], _Answer]


class BatchNotes(Notes):
    #: The clusters that may have a submission. On a stage, the clusters that the login's environment names.
    clusters: list[str] = Field(default_factory=list)
    #: A script's own name.
    name: str | None = None
    #: Its limit in seconds, where the scheduler does not say that a job has reached it.
    walltime: int | None = None
    #: The user's own list of excluded nodes, kept while ours is added to it. None once ours has been lifted.
    excluded: str | None = None


@dataclass(frozen=True, slots=True)
class Ticket:
    """A submission on a cluster."""

    submission: SubmissionRef
    #: The absolute path of its token's folder.
    folder: str
    #: The absolute path of the folder with its try's remote files.
    tools: str
    #: Which of the scheduler's clusters is meant; empty for the login node's own.
    cluster: str = ""

    @classmethod
    def of(cls, stage: StageRef, submission: SubmissionRef) -> Self:
        root, tools = root_of(stage), layout.revision_dir(revision_of(stage, submission))
        return cls(submission, f"{root}/{layout.token_dir(submission.token)}", f"{root}/{tools}")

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
    #: What it asked for before any retry raised that.
    first_request: Request
    #: For the job's name: the stage's, in safe characters.
    stem: str
    #: Set for a user's script, which goes out alone and keeps its own name and output files.
    job: FrozenJob | None
    #: It must wait for these jobs, or elements of arrays as ``Dialect.element_id`` spells them, to end.
    after: Sequence[str] = ()
    #: Each of its elements must wait for the element of the same number in each of these arrays.
    after_each: Sequence[str] = ()
    #: The scheduler is only to say whether it would take it.
    test: bool = False

    @property
    def script(self) -> str:
        """The absolute path of the script to submit."""
        return f"{self.ticket.folder}/{layout.LAUNCHER}"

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
    #: For a queued job that only a person could free: the outcome with which it ends, once we have removed it.
    stuck: str | None = None
    #: It waits because no node that it may have is in service.
    lacks_nodes: bool = False


class Submit(NamedTuple):
    command: str
    #: The lines of the submitted script that come before the call of the wrapper.
    head: Sequence[str] = ("#!/bin/bash",)
    #: The job's own log files, from the folder in which it starts. Their folders are made.
    logs: Sequence[str] = ()
    name: str | None = None
    walltime: int | None = None
    #: The command's options, where they can also be sent another way.
    words: Sequence[str] = ()


class Sent(NamedTuple):
    """What came of one submission."""

    #: The submit command's exit code.
    code: str
    #: The job that has the token, if any has.
    owner: str
    text: str


class Target(NamedTuple):
    """A job to cancel: some elements, or with None the whole."""

    ticket: Ticket
    id: str
    elements: Sequence[int] | None = None
