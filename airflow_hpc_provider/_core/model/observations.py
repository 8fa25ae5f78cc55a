"""What a scheduler reports about jobs."""

from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import status_of
from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.whereabouts import Written
from airflow_hpc_provider.exceptions import HpcError

LIVE_STATES = ("queued", "running", "unknown")


@dataclass(frozen=True, slots=True)
class Observation:
    """One look at one job. Jobs of which the same is known can share the object.

    ``state`` is one of ``LIVE_STATES``, or an outcome. A ``provisional`` outcome lacks evidence that may
    yet appear, and counts only once it has lasted for the site's grace period.
    """

    state: str
    provisional: bool = False
    #: Why it waits or how it ended, in plain words.
    note: str | None = None
    #: For a queued job, the scheduler's estimate.
    started_at: float | None = None
    ended_at: float | None = None
    #: What ``Scheduler.cancel`` needs to reach the job, where its submission does not tell.
    address: str | None = None
    #: The exit code in its record.
    code: int | None = None
    #: The scheduler removed it for a dependency that it thought could never be met.
    unmet: bool = False
    #: Where it runs or ran, as ``hosts`` reads it.
    nodes: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state in LIVE_STATES


#: One stage's live jobs by slot, or what kept the scheduler from seeing that stage.
Look = dict[int, Observation] | HpcError


def unknown_state(word: object) -> Observation:
    return Observation("unknown", note=f"is in the state {word}, which this provider does not know")


@dataclass(frozen=True, slots=True)
class Attempt:
    """A job within a submission."""

    job: FrozenJob
    submission: SubmissionRef
    element: int
    #: None while it is live.
    outcome: str | None
    downloaded: bool = False

    @property
    def has_failed(self) -> bool:
        return self.outcome is not None and status_of(self.outcome) == "failed"


@dataclass(slots=True)
class JobFiles:
    """What an attempt left behind, ready for XCom."""

    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None
    objectives: Any = None
    outputs: dict[str, Any] = field(default_factory=dict)
    work_dir: str | None = None
    message: str | None = None
    #: The reason for which a completed job has failed after all.
    fault: str | None = None
    #: A job that it came after has such a fault, so its own files are not delivered as good ones.
    is_void: bool = False
    #: Its fault may only be a shared file system's delay.
    may_be_late: bool = False
    #: An output is given by a location that removing the stage's files would destroy.
    pinned: bool = False
    started_at: float | None = None
    ended_at: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    nodes: str | None = None
    #: From ``$HPC_REPORTS``, where ``propose`` will want them.
    reports: list[Any] = field(default_factory=list)
    #: How many it was given, where the scheduler says.
    cores: int | None = None
    #: Where the values in ``outputs``, and under None the objectives, were read: ``location`` and ``size``; and
    #: ``parsed``, the value's own size, if that is larger.
    origins: dict[str | None, dict[str, Any]] = field(default_factory=dict)
    #: By path, as in ``outputs``.
    written: dict[str, Written] = field(default_factory=dict)
    #: What its earlier attempts left, by token.
    earlier: dict[str, "JobFiles"] = field(default_factory=dict)
    #: What a user should know of it, though that has not failed it.
    remarks: list[str] = field(default_factory=list)
    #: Why some of its outputs have not reached their ``download_to``.
    undelivered: str | None = None
    #: What may help with its failure.
    advice: list[str] = field(default_factory=list)
    #: Its objectives are given by location: they hold a secret, or the stage has too many.
    withheld: bool = False
    #: They are withheld only because the stage has too many, so a reader with room for them may fetch them.
    gave_way: bool = False

    def strand_objectives(self) -> None:
        """For a job whose node is gone, with all its files."""
        if self.withheld:
            why = next((each for each in self.remarks if "objectives" in each), "its objectives stay where they are")
            self.objectives, self.remarks, self.pinned = None, [], False
            self.fault = "bad_output"
            self.message = f"{why}, but its node is gone. Leave secrets out of objectives, and put bulk in outputs"

    def hide(self, mask: Mask) -> None:
        self.stdout, self.stderr, self.message = (e and mask.text(e) for e in (self.stdout, self.stderr, self.message))
        self.undelivered = self.undelivered and (mask.text(self.undelivered) or "A download has failed.")
        self.remarks, self.advice = ([mask.text(e) or e for e in some] for some in (self.remarks, self.advice))


@dataclass(frozen=True, slots=True)
class LogRequest:
    """Asks for the last ``limit`` bytes, at most, of what an attempt's log holds beyond ``offset``."""

    submission: SubmissionRef
    slot: int
    stream: Literal["stdout", "stderr"]
    offset: int
    limit: int


@dataclass(frozen=True, slots=True)
class LogPiece:
    data: bytes
    #: The offset at which ``data`` ends.
    end: int
    #: None for UTF-8, as from a service that has decoded the log itself.
    encoding: str | None = None
