"""The board: what has been seen of each job. The HPC tab draws it, and the log tells only what changes on it.

It passes from worker to trigger and back through XCom. A worker can do without it, so losing it costs only detail.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED, RECALLED
from airflow_hpc_provider._core.model.slots import format_ranges, parse_ranges
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler

# A scheduler revises its estimates all the time. One is news if it moves by this much, and a quarter of the wait.
_ESTIMATE_SLACK = 300


@dataclass
class Row:
    """A submission. Each list has an entry for each of its jobs."""

    token: str
    attempt: int
    submitted_at: float
    slots: list[int]
    native_id: str | None
    ids: list[str | None]
    #: None until the job has been looked at.
    states: list[str | None]
    notes: list[str | None]
    #: For a queued job, the scheduler's estimate.
    starts: list[float | None]
    ends: list[float | None]
    try_number: int = 0
    slice: int = 1
    nodes: list[str | None] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.nodes = self.nodes or [None] * len(self.slots)

    @classmethod
    def of(cls, submission: Submission) -> Self:
        ids, states, notes, starts, ends = (list[Any]([None] * len(submission.slots)) for _ in range(5))
        known = submission.token, submission.attempt, submission.submitted_at, sorted(submission.slots)
        return cls(*known, None, ids, states, notes, starts, ends, submission.try_number, submission.slice)

    def why_queued(self) -> Counter[str]:
        return Counter(note for state, note in zip(self.states, self.notes, strict=True) if note and state == "queued")


class Change(NamedTuple):
    """What is now known of the job at position ``at`` of a row differs from what was."""

    submission: Submission
    row: Row
    at: int
    was: str | None

    @property
    def slot(self) -> int:
        return self.row.slots[self.at]

    @property
    def state(self) -> str:
        return str(self.row.states[self.at])

    @property
    def ends(self) -> bool:
        return self.state not in (*LIVE_STATES, RECALLED) and self.state != self.was


@dataclass
class Output:
    """The end of what one attempt has printed, by stream."""

    token: str
    slot: int
    tails: dict[str, str] = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)
    #: The bytes, as Latin-1, of a line that has not been logged because it has not ended.
    unfinished: dict[str, str] = field(default_factory=dict)
    read_at: float = 0
    failed: bool = False
    encoding: str | None = None


@dataclass
class StageView:
    stage_id: str
    revision: str | None = None
    #: The manifest's jobs in order: ``names``, ``slots``, and ``asks`` and ``writes``, which are positions in
    #: ``requests`` and ``outputs``.
    roster: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    #: The last line of progress that was logged.
    progress: str = ""
    failures: int = 0
    #: Failures, as token and slot, that only a trigger has logged.
    untold: list[tuple[str, int]] = field(default_factory=list)
    outage_since: float | None = None
    #: Why an allocation is queued.
    allocation_note: str | None = None
    #: What ended jobs left, by slot as text, and the length of that as JSON.
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    results_size: int = 0
    #: What attempts left that later ones have replaced, by token and slot.
    earlier: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._signatures: dict[str, object] = {}
        self._handles: dict[str, object] = {}
        self._positions: dict[int, int] = {}
        self._late_since: dict[int, float] = {}

    @property
    def late_since(self) -> dict[int, float]:
        """When a completed job's files were first missed."""
        return self._late_since

    def name_of(self, slot: int) -> str:
        return f"#{slot}" if (at := self._position(slot)) is None else str(self.roster["names"][at])

    def job_of(self, slot: int, outcome: str | None) -> FrozenJob:
        """As much of a job as a trigger needs to tell why it has failed, or will. A trigger downloads nothing."""
        at = self._position(slot) if "writes" in self.roster else None
        outputs = [] if at is None else self.roster["outputs"][self.roster["writes"][at]]
        judged = outcome == COMPLETED and any(each["format"] for each in outputs)
        if outcome != "missing_output" and (not judged or any(each["downloaded"] for each in outputs)):
            outputs = []
        specs = (OutputSpec.model_construct(**each) for each in outputs)
        # A header says that the request does not tell how many cores it had.
        return FrozenJob(self.name_of(slot), slot, slot, "", Request(), tuple(specs), header=("",))

    def set_roster(self, revision: str | None, roster: dict[str, Any]) -> None:
        self.revision, self.roster, self._positions = revision, roster, {}
        if not roster.get("slots"):
            self.rows, self.results = {}, {}

    def output_of(self, token: str, slot: int) -> Output | None:
        return next((each for each in self.outputs if each.slot == slot and each.token == token), None)

    def note(
        self, ledger: Ledger, observations: Mapping[int, Observation], scheduler: Scheduler, now: float | None
    ) -> Iterator[list[Change]]:
        """Catch up with the ledger, a submission at a time. ``now`` stands in for times that a look does not give."""
        latest: dict[int, str] = {}
        for submission in ledger.submissions:
            if (
                (submission.native_id is None and submission.is_live)
                or submission.is_for_the_stage
                or not ledger.is_listed
            ):
                continue
            row = self.rows.get(submission.token)
            if row is None:
                row = self.rows[submission.token] = Row.of(submission)
                self._forget_results(submission.slots)
                if submission.try_number < ledger.current.number:
                    _inherit(row, submission, ledger.current.adopted)
            if not submission.queue:
                self._name_jobs(row, submission, scheduler)
            # Most looks find nothing new, and jobs share their observations, so this is far cheaper than a diff.
            column = list(map(observations.get, row.slots)) if submission.is_live else []
            distinct = list(dict(zip(map(id, column), column, strict=True)).values())
            ended = {outcome: len(slots) for outcome, slots in submission.ended.items()}
            if self._signatures.get(row.token) != (distinct, submission.running, ended):
                self._signatures[row.token] = distinct, set(submission.running), ended
                if submission.queue:
                    hosts = autoscale.allocation_ids(ledger, submission.slots)
                    row.ids = [hosts.get((row.token, slot)) for slot in row.slots]
                    row.native_id = next(filter(None, row.ids), None)
                if submission.ended and not latest:
                    latest = {slot: each.token for each in ledger.submissions for slot in each.slots}
                # An observation is of a job's latest attempt.
                retried = {slot for slot in submission.outcomes() if latest[slot] != row.token}
                yield _update(row, submission, observations, retried, now)

    def correct_times(self, observations: Mapping[int, Observation]) -> None:
        """Give each job's latest attempt the times that it recorded itself."""
        left = dict(observations)
        for row in reversed(self.rows.values()):
            for at, slot in enumerate(row.slots):
                if (seen := left.pop(slot, None)) and seen.started_at and seen.ended_at:
                    row.starts[at], row.ends[at] = round(seen.started_at, 1), round(seen.ended_at, 1)

    def dump(self) -> dict[str, Any]:
        """A copy that another thread may read while the board changes."""
        fields = {key: copy.copy(value) for key, value in vars(self).items() if not key.startswith("_")}
        rows = [{key: copy.copy(value) for key, value in vars(row).items()} for row in self.rows.values()]
        for row in rows:
            row["slots"] = format_ranges(row["slots"])
        return {**fields, "rows": rows, "outputs": [copy.deepcopy(vars(each)) for each in self.outputs]}

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        rows = {row["token"]: Row(**{**row, "slots": parse_ranges(row["slots"])}) for row in stored["rows"]}
        return cls(**{**stored, "rows": rows, "outputs": [Output(**each) for each in stored["outputs"]]})

    def _forget_results(self, slots: Set[int]) -> None:
        """A job that runs again may end before the next look."""
        for key in [key for key, kept in self.results.items() if int(key) in slots and not kept.get("final")]:
            del self.results[key]

    def _position(self, slot: int) -> int | None:
        if not self._positions and self.roster:
            self._positions = {each: at for at, each in enumerate(self.roster["slots"])}
        return self._positions.get(slot)

    def _name_jobs(self, row: Row, submission: Submission, scheduler: Scheduler) -> None:
        # A service may name a submission's jobs only later, in its handle.
        if self._handles.get(row.token) != (submission.native_id, submission.handle):
            self._handles[row.token] = submission.native_id, copy.deepcopy(submission.handle)
            row.native_id = submission.native_id
            row.ids = [scheduler.native_id(submission, element) for element in range(1, len(row.slots) + 1)]


def _inherit(row: Row, submission: Submission, adopted: Set[int]) -> None:
    """What started or ended in an earlier try was told and counted there."""
    outcomes = submission.outcomes()
    for at, slot in enumerate(row.slots):
        row.states[at] = "running" if slot in submission.running else None if slot in adopted else outcomes.get(slot)


def _update(
    row: Row, submission: Submission, observations: Mapping[int, Observation], retried: set[int], now: float | None
) -> list[Change]:
    outcomes, changes = submission.outcomes(), []
    for at, slot in enumerate(row.slots):
        was, outcome, seen = row.states[at], outcomes.get(slot), None if slot in retried else observations.get(slot)
        state = outcome or ("running" if slot in submission.running else "queued")
        if (state == was and (outcome or not seen)) or (state == "queued" and not seen and was is None):
            continue
        seen = seen or Observation(state)
        if not outcome and seen.state not in LIVE_STATES:
            # It seems to have ended, and the evidence is awaited.
            continue
        note, start, end = seen.note, None if was == "queued" else row.starts[at], None
        row.nodes[at] = None if state == "queued" else seen.nodes or row.nodes[at]
        if outcome:
            note = note or submission.note_on(slot, outcome)
            start, end = seen.started_at or start, seen.ended_at or row.ends[at] or now
        elif state == "running":
            start = start or seen.started_at or now
        else:
            start = _estimate(row.starts[at] if was == state else None, seen.started_at, now or 0)
        start, end = start and round(start, 1), end and round(end, 1)
        if (state, note, start) != (was, row.notes[at], row.starts[at]):
            row.states[at], row.notes[at], row.starts[at], row.ends[at] = state, note, start, end
            changes.append(Change(submission, row, at, was))
    return changes


def _estimate(old: float | None, new: float | None, now: float) -> float | None:
    if new is None or new <= now:
        return old if old and old > now else None
    return old if old and abs(new - old) < max(_ESTIMATE_SLACK, (old - now) / 4) else new
