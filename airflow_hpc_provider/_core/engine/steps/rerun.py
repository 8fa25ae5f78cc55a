"""A user's wish that a task's next try run some jobs again, and keep the others as they are."""

import difflib
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import Store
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
    #: Instead of those, where only a worker can look the names up.
    names: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, logs: StageLogs, names: Sequence[str] | None) -> Self:
        """With no ``names``, of all the jobs that did not complete."""
        _require_possible(logs.ledger)
        if names and not logs.jobs:
            return cls(revision=str(logs.ledger.revision), names=list(names))
        return cls._chosen(logs, names)

    def resolved(self, logs: StageLogs) -> Self:
        try:
            wish = self._chosen(logs, self.names) if self.names and logs.jobs else self
        except InvalidStage as error:
            logs.store.delete(_KEY)
            raise InvalidStage(f"The task cannot be run again so. {error} No job was touched.") from None
        if wish is not self:
            wish.ask(logs.store)
        return wish

    @classmethod
    def _chosen(cls, logs: StageLogs, names: Sequence[str] | None) -> Self:
        ledger = logs.ledger
        completed = progress_of(ledger).ended.get(COMPLETED, Slots())
        slots = ledger.slots - completed if names is None else Slots(_slot(logs, name) for name in names)
        chosen, slots = slots, slots | quorums.whole_graph(ledger).descendants(slots)
        left = ledger.slots - completed - slots
        if not slots:
            raise InvalidStage("Every job of it has completed. Name those to run again with --jobs.")
        if blocking := ledger.graph.ancestors(chosen) & left:
            name = logs.jobs[min(blocking)].name if logs.jobs else "a job"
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


def _require_possible(ledger: Ledger) -> None:
    # Only a worker can find a mistake in the names of a stage that is not listed, which leaves its try unopened.
    if ledger.revision is None or (ledger.current.opening and ledger.is_listed):
        raise InvalidStage("Its last try did not get as far as any job. Clear the task instead.")
    if ledger.archived:
        raise InvalidStage("Its files have been cleaned up, so no job can be kept. Clear the task to run them all.")
    if ledger.gives_early:
        raise InvalidStage(
            "Its propose has built on the verdicts, so they are final. Clear the task with reuse_completed=True, which "
            "runs the failed jobs again if they are proposed again."
        )


def _slot(logs: StageLogs, name: str) -> int:
    if name not in logs.named:
        hint = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, logs.named, 1))
        raise InvalidStage(f"It has no job {name!r}.{hint}")
    return logs.named[name].slot
