"""A submission, as the ledger has it: of the scheduler's own jobs, of a queue of packed ones, or of an allocation."""

import functools
import secrets
from collections.abc import Iterable, Set
from typing import Any

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.model.outcomes import RECALLED
from airflow_hpc_provider._core.model.scratch import ScratchPlan
from airflow_hpc_provider._core.model.slots import Slots

_MOST_NOTES = 200


class Noted(BaseModel):
    #: The adapter's own notes.
    handle: dict[str, Any] = Field(default_factory=dict)

    def note(self, handle: dict[str, Any]) -> None:
        self.handle = handle


class Queue(BaseModel):
    """Makes a submission one of packed jobs, which the scheduler never sees: allocations take them."""

    #: How many of them one allocation runs at once.
    width: int
    #: Jobs that an allocation's end has cut off, and that run again without spending a retry.
    free_retries: Slots = Field(default_factory=Slots)


class Allocation(BaseModel):
    """Makes a submission an allocation. It has one slot, which is in no manifest."""

    #: The revision that has its runner.
    tools: str
    #: The most jobs that it runs at once on each node.
    lanes: int = 1
    #: With no job left, it waits for more until it is dismissed, or for ``idle_timeout``.
    waits: bool = False
    #: The jobs that it has claimed or was given, by their queue's token.
    held: dict[str, Slots] = Field(default_factory=dict)
    #: How far each runner's events have been read, and the runners that have said goodbye.
    read: dict[str, int] = Field(default_factory=dict)
    gone: list[str] = Field(default_factory=list)
    #: Each runner's node.
    hosts: dict[str, str] = Field(default_factory=dict)
    note: str | None = None
    #: A job has finished in it.
    finished_a_job: bool = False
    #: It was ended early through no fault of its jobs.
    interrupted: bool = False
    #: It has ended, and none of its jobs is live any more.
    released: bool = False


class Price(BaseModel):
    """What each job of a submission may cost, in a stage that has a budget."""

    cores: int
    walltime: int

    @property
    def hours(self) -> float:
        return self.cores * self.walltime / 3600


class Standing(Noted):
    """The part of a submission that looks change, and that a trigger therefore hands back."""

    #: How many of its jobs may run at once; 0 is held, None is no limit.
    throttle: int | None = None
    queue: Queue | None = None
    allocation: Allocation | None = None

    running: Slots = Field(default_factory=Slots)
    #: Jobs by outcome. An ending is final.
    ended: dict[str, Slots] = Field(default_factory=dict)
    #: Jobs by exit code, for the codes that the rules name.
    codes: dict[int, Slots] = Field(default_factory=dict)
    #: What the scheduler said of an outcome, where nothing else will remember it.
    notes: dict[str, str] = Field(default_factory=dict)
    #: By note, the jobs whose note differs from the one that ``notes`` has for their outcome.
    own_notes: dict[str, Slots] = Field(default_factory=dict)
    #: Jobs that seem to have ended but lack evidence, by the time at which that was first seen.
    awaiting_evidence: dict[int, Slots] = Field(default_factory=dict)
    cancelling: Slots = Field(default_factory=Slots)
    #: By a list of nodes, the jobs that have ended there, unless they completed at their first attempt.
    nodes: dict[str, Slots] = Field(default_factory=dict)
    #: With a ``price``, how long its ended jobs ran in all.
    seconds: float = 0


class Submission(Standing):
    """One attempt at each of some jobs, sent to the scheduler as a unit."""

    token: str = Field(default_factory=lambda: secrets.token_hex(8))
    slots: Slots
    attempt: int
    try_number: int
    submitted_at: float
    #: None until the scheduler is known to have it.
    native_id: str | None = None
    #: How often it has been sent.
    sends: int = 1
    #: Where its jobs' definitions are, if they came later than the stage's own.
    revision: str | None = None
    #: By token, the elements that its jobs wait for. With none, each waits for the element of its own number.
    after: dict[str, Slots] = Field(default_factory=dict)
    #: For each of its jobs that has a quorum, the parents that did not complete.
    left_out: dict[int, Slots] = Field(default_factory=dict)
    slice: int = 1
    #: It is one job, in no manifest, that builds the environment with this key.
    builds: str | None = None
    #: The seconds after which its jobs are warned of their walltime.
    warn_after: int | None = None
    stall_after: float | None = None
    price: Price | None = None
    #: The nodes that it is to stay off, as long as it can start without them.
    avoid: tuple[str, ...] = ()
    scratch: ScratchPlan | None = None
    #: Ended jobs that a user wants run again, which spends no retry.
    redone: Slots = Field(default_factory=Slots)
    #: Jobs whose outputs have reached their ``download_to``.
    downloaded: Slots = Field(default_factory=Slots)

    @property
    def label(self) -> str:
        """The token as it stands in a job's name."""
        return f"hpc-{self.token}"

    @property
    def is_for_the_stage(self) -> bool:
        """It has none of the user's jobs."""
        return bool(self.allocation or self.builds)

    @property
    def is_queue(self) -> bool:
        return self.queue is not None

    @property
    def free_retries(self) -> Slots:
        return self.queue.free_retries if self.queue else Slots()

    @property
    def live(self) -> Slots:
        return functools.reduce(Slots.__sub__, self.ended.values(), self.slots) if self.ended else Slots(self.slots)

    @property
    def tried(self) -> Slots:
        """The jobs for which it counts as an attempt."""
        return self.slots - self.ended[RECALLED] if RECALLED in self.ended else self.slots

    @property
    def is_live(self) -> bool:
        return sum(map(len, self.ended.values())) < len(self.slots)

    def elements(self) -> dict[int, int]:
        """Each slot's position in the submission, from 1."""
        return {slot: element for element, slot in enumerate(sorted(self.slots), 1)}

    def outcomes(self) -> dict[int, str]:
        return {slot: outcome for outcome, slots in self.ended.items() for slot in slots}

    def outcome_of(self, slot: int) -> str | None:
        return next((outcome for outcome, slots in self.ended.items() if slot in slots), None)

    def ended_by(self, causes: Iterable[str | int]) -> Slots:
        """The jobs that ended for one of these reasons, or with one of these exit codes."""
        found = (self.codes.get(each) if isinstance(each, int) else self.ended.get(each) for each in causes)
        return Slots.joined(filter(None, found))

    def end(self, slots: Set[int], outcome: str, note: str | None = None) -> None:
        self.revive(slots)
        if note and not self.ended.get(outcome):
            self.notes[outcome] = note
        elif (note or None) != self.notes.get(outcome):
            self.own_notes.setdefault(note if note and len(self.own_notes) < _MOST_NOTES else "", Slots()).update(slots)
        self.ended.setdefault(outcome, Slots()).update(slots)
        self.running -= slots

    def revive(self, slots: Set[int]) -> None:
        for earlier in (*self.ended.values(), *self.own_notes.values(), *self.codes.values()):
            earlier -= slots

    def nodes_of(self, slot: int) -> str | None:
        return next((nodes for nodes, slots in self.nodes.items() if slot in slots), None)

    def note_on(self, slot: int, outcome: str) -> str | None:
        return next((note for note, slots in self.own_notes.items() if slot in slots), self.notes.get(outcome)) or None
