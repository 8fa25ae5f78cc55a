"""A user's wish that a task's next try run some jobs again, and keep the others as they are."""

import difflib
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.engine.progress import progress_of
from airflow_hpc_provider._core.engine.roster import Roster
from airflow_hpc_provider._core.engine.store import Store
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider.exceptions import InvalidStage

_KEY = "rerun"


class Rerun(BaseModel):
    #: It holds until a try has replaced this manifest.
    revision: str
    #: The jobs that are to run, and those of them that had completed, which start in a new folder.
    slots: Slots = Field(default_factory=Slots)
    afresh: Slots = Field(default_factory=Slots)
    #: The other jobs that did not complete, which a new try would otherwise run too.
    left: Slots = Field(default_factory=Slots)

    @classmethod
    def of(cls, roster: Roster, names: Sequence[str] | None) -> Self:
        """With no ``names``, of all the jobs that did not complete."""
        ledger = roster.ledger
        _require_possible(ledger, by_name=names is not None)
        completed = progress_of(ledger).ended.get(COMPLETED, Slots())
        slots = ledger.slots - completed if names is None else Slots(_slot(roster, name) for name in names)
        chosen, slots = slots, slots | ledger.graph.descendants(slots)
        left = ledger.slots - completed - slots
        if not slots:
            raise InvalidStage("Every job of it has completed. Name those to run again with --jobs.")
        if blocking := ledger.graph.ancestors(chosen) & left:
            name = roster.jobs[min(blocking)].name
            raise InvalidStage(f"These jobs come after {name!r}, which did not complete. Name that one too.")
        if left and ledger.rules.fail_fast:
            raise InvalidStage("With fail_fast, its other failures would cancel these jobs at once. Use --failed.")
        return cls(revision=str(ledger.revision), slots=slots, afresh=slots & completed, left=left)

    @classmethod
    def asked_of(cls, store: Store, ledger: Ledger) -> Self | None:
        # Only a clear makes the try that it is for.
        text = store.read(_KEY) if ledger.current.cleared else None
        return wish if text and (wish := cls.model_validate_json(text)).revision == ledger.revision else None

    def ask(self, store: Store) -> None:
        store.write(_KEY, self.model_dump_json())


def _require_possible(ledger: Ledger, *, by_name: bool) -> None:
    if ledger.revision is None or ledger.current.opening:
        raise InvalidStage("Its last try did not get as far as any job. Clear the task instead.")
    if ledger.archived:
        raise InvalidStage("Its files have been cleaned up, so no job can be kept. Clear the task to run them all.")
    if ledger.growth:
        raise InvalidStage(
            "Its propose has built on the verdicts, so they are final. Clear the task with reuse_completed=True, which "
            "runs the failed jobs again if they are proposed again."
        )
    if ledger.large and by_name:
        raise InvalidStage("It has too many jobs for Airflow to hold their names. Use --failed.")


def _slot(roster: Roster, name: str) -> int:
    if name not in roster.named:
        hint = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, roster.named, 1))
        raise InvalidStage(f"It has no job {name!r}.{hint}")
    return roster.named[name].slot
