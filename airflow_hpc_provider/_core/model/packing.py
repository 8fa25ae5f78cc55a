"""What passes between the engine and a stage folder when jobs are packed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.model.answers import Accepted
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.scratch import ScratchPlan
from airflow_hpc_provider._core.model.slots import Slots

#: A runner's word for a job that it stopped because its allocation was told to end.
CUT = "cut"
#: A queue has no id of the scheduler's.
PUBLISHED = Accepted("packed")


class QueuePlan(BaseModel):
    """All that a runner needs to know of some like jobs. Zero stands for a limit that is not set."""

    revision: str
    at: float
    #: As ranges.
    slots: str
    attempt: int
    slice: int
    #: For each task.
    cpus: int
    tasks: int = 1
    nodes: int = 1
    memory: int
    gpus: int
    walltime: int
    timeout: float
    warn_after: int
    stall_after: float = 0
    scratch: ScratchPlan | None = None
    #: A runner on one of these nodes leaves the jobs alone while there is a runner elsewhere.
    avoid: tuple[str, ...] = ()
    #: For each slot, the token and slot of the attempts that must complete first. Empty if none must.
    parents: dict[int, list[tuple[str, int]]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Question:
    """What to read of one stage."""

    stage: StageRef
    #: By an allocation's slot, how far each of its runners' events have been read.
    runs: Mapping[int, Mapping[str, int]]
    #: The queues, by token, whose marks and claims are wanted, with their slots.
    queues: Mapping[str, Slots]


@dataclass
class RunNews:
    """What an allocation's runners have added to their events. Jobs are listed by their queue's token."""

    read: dict[str, int] = field(default_factory=dict)
    #: The runners that have said goodbye.
    gone: set[str] = field(default_factory=set)
    #: There was more than could be read at once.
    is_partial: bool = False
    restarted: bool = False
    note: str | None = None
    claimed: dict[str, Slots] = field(default_factory=lambda: defaultdict(Slots))
    started: dict[str, Slots] = field(default_factory=lambda: defaultdict(Slots))
    #: The nodes of the runners that have begun.
    hosts: dict[str, str] = field(default_factory=dict)
    #: By runner, token, outcome and exit code.
    ended: dict[tuple[str, str, str, int], Slots] = field(default_factory=lambda: defaultdict(Slots))
    #: By slot, when it started and ended. Left empty for many jobs.
    times: dict[int, Sequence[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class QueueNews:
    """``marked`` was read first, so a job that is in it and not in ``claimed`` will never start."""

    marked: Slots
    claimed: Slots


@dataclass
class News:
    runs: dict[int, RunNews] = field(default_factory=dict)
    queues: dict[str, QueueNews] = field(default_factory=dict)
