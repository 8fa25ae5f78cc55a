"""A stage's results as CSV, with the columns of ``airflow hpc results``."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import IO, Annotated, Any

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from airflow_hpc_provider._airflow.cli import results
from airflow_hpc_provider._airflow.compat.web import may_read_xcoms
from airflow_hpc_provider._core.engine.views.stage_result import has_been_removed
from airflow_hpc_provider._core.model import whereabouts
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.ui.stage_reader import StageReader
from airflow_hpc_provider.ui.task_address import PREFIX, Task

router = APIRouter(prefix=PREFIX, dependencies=[may_read_xcoms])

_Job = Mapping[str, Any]


class _Seen(BaseModel):
    """What the tab has of a job whose result no worker has stored."""

    status: str
    reason: str | None = None
    message: str | None = None
    native_id: str | None = None
    work_dir: str | None = None
    ended_at: Annotated[float, Field(gt=0, lt=1e11)] | None = None
    #: As JSON, which may have been cut short.
    objectives: str | None = None

    def as_job(self) -> dict[str, Any]:
        job = self.model_dump()
        with contextlib.suppress(ValueError, RecursionError):
            job["objectives"] = json.loads(self.objectives or "null")
        if self.ended_at:
            job["metrics"] = {"end_time": datetime.fromtimestamp(self.ended_at, UTC).isoformat(timespec="milliseconds")}
        return job


_UNSEEN = {"status": "unknown", "message": "has no result yet; a worker reads it when the stage ends"}


@router.post("/results.csv")
def results_as_csv(task: Task, stage_id: str, seen: dict[int, _Seen]) -> StreamingResponse:
    """It changes nothing. The file is written whole before any is sent, so that a failure cannot pass for its end."""
    stage, keys, rows = StageReader(task, stage_id), list[str](), tempfile.TemporaryFile()  # noqa: SIM115
    with stage.or_by(stage.command("results", "-o", "csv")):
        identity = stage.ledger.identity
        for some in _jobs(stage, seen):
            jobs = [results.row_of(identity, each) for each in some]
            keys = list(dict.fromkeys([*keys, *results.objective_keys(jobs)]))
            _, *lines = results.csv_of(jobs, keys)
            rows.write("".join(f"{line}\n" for line in lines).encode())
    (head,) = results.csv_of([], keys)
    name = f"{layout.safe_name(stage.ledger.stage_name) or 'results'}.csv"
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}", "Cache-Control": "no-store"}
    # Without the mark, Excel takes it for the machine's own code page.
    return StreamingResponse(_chunks(f"{head}\n".encode("utf-8-sig"), rows), 200, headers, "text/csv; charset=utf-8")


def _jobs(stage: StageReader, seen: Mapping[int, _Seen]) -> Iterator[Iterable[_Job]]:
    """All of them. Those of a stage that is listed come at once, in the order of definition."""
    ledger, logs = stage.ledger, stage.logs
    is_removed, unsettled = has_been_removed(ledger), ledger.slots - ledger.settled

    def batches() -> Iterator[dict[int, _Job]]:
        for some in stage.each(logs.results.batches()):
            yield {
                each.slot: vars(whereabouts.status_after_cleanup(each.status) if is_removed else each.status)
                for each in some
                if each.slot in ledger.slots
            }
        for jobs in stage.each(logs.job_batches()) if unsettled else ():
            yield {
                job.slot: {"name": job.name, "stage_id": ledger.stage_id}
                | (seen[job.slot].as_job() if job.slot in seen else _UNSEEN)
                for job in jobs
                if job.slot in unsettled
            }

    if ledger.is_listed:
        known = {slot: each for some in batches() for slot, each in some.items()}
        yield [known[job.slot] for jobs in stage.each(logs.job_batches()) for job in jobs if job.slot in known]
    else:
        yield from (some.values() for some in batches())


def _chunks(head: bytes, rows: IO[bytes]) -> Iterator[bytes]:
    with rows:
        rows.seek(0)
        yield head
        yield from iter(lambda: rows.read(1024**2), b"")
