"""A job's whole log, for those who may read the task's."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException

from airflow_hpc_provider._airflow.compat.web import may_read_logs
from airflow_hpc_provider._core.staging import job_index
from airflow_hpc_provider._core.staging.log_pages import LONGEST_QUERY, LogReader
from airflow_hpc_provider.ui.parameters import Name, Offset, Slot
from airflow_hpc_provider.ui.stage_reader import StageReader
from airflow_hpc_provider.ui.task_address import PREFIX, Task

router = APIRouter(prefix=PREFIX, dependencies=[may_read_logs])


class _Chosen:
    """One stream of one attempt, by default the last."""

    def __init__(
        self,
        task: Task,
        stage_id: str,
        slot: Slot,
        name: Name,
        stream: Literal["stdout", "stderr"] = "stdout",
        attempt: int | None = None,
    ) -> None:
        self._task, self._stage_id, self._slot, self._name = task, stage_id, slot, name
        self._stream, self._attempt = stream, attempt

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[StageReader, LogReader | None, dict[str, Any]]]:
        """With what the page says about the log. There is no reader if the job has no log."""
        stage = StageReader(self._task, self._stage_id)
        options = ["--stderr"] * (self._stream == "stderr") + [f"--attempt={self._attempt}"] * bool(self._attempt)
        with stage.or_by(stage.command("logs", *options, job=self._name)):
            stage.require(self._slot)
            home, folder = stage.home_of(self._slot), stage.folder
            mask = stage.mask(stage.hidden_in(home))
            found = stage.run(job_index.logs_of(folder.transport, home.root, home.slot, self._stream))
            attempt = self._attempt or max(found, default=0)
            log = found.get(attempt)
            about = {"attempts": sorted(found), "attempt": attempt, "host": folder.transport.where}
            if log and log.path != "/dev/null" and log.size != 0:
                about |= {"path": log.path, "offset": log.offset}
            yield stage, log and LogReader(folder.transport, log, folder.encoding, mask), about


_Log = Annotated[_Chosen, Depends()]


@router.get("/log")
def log_page(log: _Log, start: Offset = None, end: Offset = None) -> dict[str, Any]:
    """The page that begins at ``start``, or ends at ``end``, or else the last."""
    with log.opened() as (stage, reader, about):
        if reader is None:
            return about
        return about | stage.run(reader.page_until(end) if start is None else reader.page_from(start))._asdict()


@router.get("/log/matches")
def log_matches(log: _Log, query: str, start: Offset = None) -> dict[str, Any]:
    if not 0 < len(query) <= LONGEST_QUERY or "\0" in query or "\n" in query:
        raise HTTPException(422, f"Search for one line, of 1 to {LONGEST_QUERY} characters.")
    with log.opened() as (stage, reader, _):
        if reader is None:
            return {"lines": [], "end": 0, "size": 0}
        return stage.run(reader.search(query, start or 0))._asdict()
