"""The results of jobs that have ended while their stage has not. A worker reads them again for the verdict."""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider._airflow import xcom
from airflow_hpc_provider._airflow.observer import summary
from airflow_hpc_provider._airflow.observer.board import Board
from airflow_hpc_provider._core.engine import report
from airflow_hpc_provider._core.engine.progress import progress_of
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import JobStatus

# All of this is written again with each change, and a triggerer serves many tasks.
_MOST_JOBS, _IN_ONE_LOOK, _WITH_TAILS = 5000, 500, 200
_MOST_CHARACTERS, _TAIL = 8_000_000, 2000
_PATIENCE = 10


async def read(board: Board, ledger: Ledger, scheduler: Scheduler) -> bool:
    """True if the board has changed. The worker that is about to come reads for itself."""
    progress = progress_of(ledger)
    if progress.over or ledger.growth or not board.roster:
        return False
    ended = set().union(*progress.ended.values())
    stale = [key for key in board.results if int(key) not in ended]
    for key in stale:
        del board.results[key]
    room = min(_MOST_JOBS - len(board.results), _IN_ONE_LOOK) if board.results_size < _MOST_CHARACTERS else 0
    fresh = sorted(ended - set(map(int, board.results)))[:room]
    if not fresh:
        return bool(stale)
    needed = set(fresh).union(*(ledger.graph.parents.get(slot, ()) for slot in fresh))
    # Here, only their names are known. A header says that the request does not tell how many cores they had.
    jobs = {slot: FrozenJob(board.name_of(slot), slot, slot, "", Request(), header=("",)) for slot in needed}
    attempts = report.latest_attempts(ledger, {slot: jobs[slot] for slot in fresh})
    with contextlib.suppress(HpcError, TimeoutError):
        sent = [each for each in attempts if each.submission.native_id]
        files = await asyncio.wait_for(scheduler.staging.preview(ledger, sent), _PATIENCE) if sent else {}
        statuses = report.job_statuses(ledger, jobs, fresh, files, scheduler)
        for slot, left in files.items():
            if left.fault:
                statuses[slot].status, statuses[slot].message = "failed", left.message
        take(board, statuses)
    return True


def take(board: Board, statuses: Mapping[int, JobStatus]) -> bool:
    """True if any was new."""
    before = len(board.results)
    for slot, status in statuses.items():
        if str(slot) not in board.results and len(board.results) < _MOST_JOBS and board.results_size < _MOST_CHARACTERS:
            kept = status.model_dump(include={"job_id", "name", "status", "message", "return_code", "work_dir"})
            kept |= {
                "objectives": status.objectives,
                "metrics": status.metrics,
                "outputs": dict.fromkeys(status.outputs),
            }
            if len(board.results) < _WITH_TAILS:
                kept |= {"stdout": (status.stdout or "")[-_TAIL:], "stderr": (status.stderr or "")[-_TAIL:]}
            board.results[str(slot)] = kept
            board.results_size += len(json.dumps(kept))
    return len(board.results) > before


def xcom_values(results: Mapping[str, Any]) -> dict[str, Any]:
    return xcom.results_by_name([JobStatus.model_construct(**each) for each in results.values()])


def details(results: Mapping[str, Any]) -> dict[str, Any]:
    """For the tab, by slot."""
    statuses = [JobStatus.model_construct(**each) for each in results.values()]
    return dict(zip(results, summary.details_of(statuses), strict=True))
