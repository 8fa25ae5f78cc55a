"""The ledger as schedulers and staging see it. They can read it, and write nothing but notes of their own."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Protocol, Self

from pydantic import BaseModel, ConfigDict

from airflow_hpc_provider._core.model.scratch import ScratchPlan


class Noted(Protocol):
    @property
    def handle(self) -> Mapping[str, Any]: ...
    def note(self, handle: dict[str, Any]) -> None: ...


class Notes(BaseModel):
    """What one part of an adapter keeps on a stage or a submission. The fields' names and defaults are stored."""

    # Other parts' notes pass through.
    model_config = ConfigDict(extra="allow")

    @classmethod
    def of(cls, ref: Noted) -> Self:
        return cls.model_validate(ref.handle)

    @classmethod
    @contextlib.contextmanager
    def editing(cls, ref: Noted) -> Iterator[Self]:
        notes = cls.of(ref)
        yield notes
        notes.put(ref)

    def put(self, ref: Noted) -> None:
        ref.note(self.model_dump(mode="json", exclude_defaults=True))


class SubmissionRef(Noted, Protocol):
    """``ledger.Submission`` describes the fields."""

    @property
    def token(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def native_id(self) -> str | None: ...
    @property
    def attempt(self) -> int: ...
    @property
    def sends(self) -> int: ...
    @property
    def submitted_at(self) -> float: ...
    @property
    def throttle(self) -> int | None: ...
    @property
    def slots(self) -> Set[int]: ...
    @property
    def live(self) -> Set[int]: ...
    @property
    def is_live(self) -> bool: ...
    @property
    def is_queue(self) -> bool: ...
    @property
    def running(self) -> Set[int]: ...
    @property
    def cancelling(self) -> Set[int]: ...
    @property
    def revision(self) -> str | None: ...
    @property
    def after(self) -> Mapping[str, Set[int]]: ...
    @property
    def slice(self) -> int: ...
    @property
    def warn_after(self) -> int | None: ...
    @property
    def scratch(self) -> ScratchPlan | None: ...
    def elements(self) -> dict[int, int]: ...
    def note_on(self, slot: int, outcome: str) -> str | None: ...


class StageRef(Noted, Protocol):
    """``ledger.Ledger`` describes the fields."""

    @property
    def stage_id(self) -> str: ...
    @property
    def stage_name(self) -> str: ...
    @property
    def revision(self) -> str | None: ...
    @property
    def identity(self) -> Mapping[str, Any]: ...
    @property
    def timeout(self) -> float | None: ...
    @property
    def is_spent(self) -> bool: ...
    @property
    def is_eager(self) -> bool: ...
    @property
    def batch_limit(self) -> int: ...
    @property
    def hidden(self) -> Sequence[str]: ...
    @property
    def submissions(self) -> Sequence[SubmissionRef]: ...
    def watched(self) -> Iterator[SubmissionRef]: ...


def revision_of(stage: StageRef, submission: SubmissionRef) -> str:
    """The revision that defines a submission's jobs."""
    return submission.revision or str(stage.revision)
