"""The results of jobs that have ended while their stage has not. A worker reads them again, whole."""

import asyncio
import contextlib
import json
import time
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider._airflow.display import summary, xcom
from airflow_hpc_provider._airflow.display.stage_view import StageView
from airflow_hpc_provider._core.engine.backends import collecting
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.steps import settling
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import status_of
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import JobStatus

# All of this is written again with each change, and a triggerer serves many tasks.
_MOST_JOBS, _IN_ONE_LOOK, _WITH_TAILS = 5000, 500, 200
# Beyond those, so many more may be failures, which keep their tails.
_FOR_FAILURES = 1000
_MOST_CHARACTERS, _TAIL = 8_000_000, 2000
_PATIENCE = 10


async def read(board: StageView, ledger: Ledger, scheduler: Scheduler, mask: Mask | None, *, last: bool) -> bool:
    """True if the board has changed. A worker that is about to come reads for itself, but none follows the ``last``."""
    progress = progress_of(ledger)
    # A search may be stopped between a batch's end and the worker's coming.
    if (progress.over and not last and not ledger.gives_early) or not ledger.is_listed or not board.roster:
        return False
    ended = set().union(*progress.ended.values())
    stale = [key for key in board.results if int(key) not in ended]
    for key in stale:
        del board.results[key]
    if not ended:
        return bool(stale)
    outcomes = {slot: outcome for outcome, slots in progress.ended.items() for slot in slots}
    unread = sorted(ended - set(map(int, board.results)) - set(ledger.settled))
    failed = [slot for slot in unread if status_of(outcomes[slot]) == "failed"][: _room(board, failed=True)]
    others = [slot for slot in unread if status_of(outcomes[slot]) != "failed"]
    fresh = (failed + others[: max(_room(board, failed=False) - len(failed), 0)])[:_IN_ONE_LOOK]
    if not fresh:
        return bool(stale)
    needed = set(fresh).union(*(ledger.graph.parents.get(slot, ()) for slot in fresh))
    jobs = {slot: board.job_of(slot, outcomes.get(slot)) for slot in needed}
    attempts = report.latest_attempts(ledger, {slot: jobs[slot] for slot in fresh})
    with contextlib.suppress(HpcError, TimeoutError):
        sent = [each for each in attempts if each.submission.native_id]
        files = await asyncio.wait_for(collecting.preview(scheduler, ledger, sent, mask), _PATIENCE) if sent else {}
        late = {slot for slot, left in files.items() if left.may_be_late and _is_awaited(board, slot, scheduler)}
        # A worker may know the secrets that a trigger only suspects.
        settling.judge(
            ledger, sent, {slot: left for slot, left in files.items() if slot not in late and not left.withheld}
        )
        take(board, report.job_statuses(ledger, jobs, [slot for slot in fresh if slot not in late], files, scheduler))
    return True


def _is_awaited(board: StageView, slot: int, scheduler: Scheduler) -> bool:
    return time.time() < board.late_since.setdefault(slot, time.time()) + scheduler.site.grace_period


def take(board: StageView, statuses: Mapping[int, JobStatus], *, final: bool = False) -> bool:
    """True if any was new. A worker's ``final`` ones replace those that were read early."""
    changed = False
    failures = sum(each["status"] == "failed" for each in board.results.values())
    for slot, status in statuses.items():
        failed = status.status == "failed"
        known = board.results.get(str(slot))
        if (final and not known.get("final")) if known else _room(board, failed=failed):
            changed = True
            failures += failed
            kept = status.model_dump(
                include={"job_id", "name", "status", "reason", "message", "return_code", "work_dir", "nodes"}
            )
            kept |= {
                "objectives": status.objectives,
                "metrics": status.metrics,
                "outputs": dict.fromkeys(status.outputs),
                **({"final": True} if final else {}),
            }
            if len(board.results) < _WITH_TAILS or (failed and failures <= _FOR_FAILURES):
                tails = {"stdout": status.stdout, "stderr": status.stderr}
                kept |= {stream: text and text[-_TAIL:] for stream, text in tails.items()}
            board.results[str(slot)] = kept
            board.results_size += len(json.dumps(kept))
    return changed


def _room(board: StageView, *, failed: bool) -> int:
    if board.results_size >= _MOST_CHARACTERS + failed * _FOR_FAILURES * _TAIL:
        return 0
    return max(_MOST_JOBS + failed * _FOR_FAILURES - len(board.results), 0)


def kept_in(final: list[dict[str, Any]], board: StageView) -> list[dict[str, Any]]:
    """A stage that was stopped has no time to read its results, but the tab need not lose those that it had."""
    early = details(board.results)
    return [
        early[str(slot)] if "return_code" not in each and "return_code" in early.get(str(slot), ()) else each
        for slot, each in zip(board.roster["slots"], final, strict=True)
    ]


def xcom_values(results: Mapping[str, Any]) -> dict[str, Any]:
    return xcom.results_by_name([JobStatus(**each) for each in results.values()])


def details(results: Mapping[str, Any]) -> dict[str, Any]:
    """For the tab, by slot."""
    statuses = [JobStatus(**each) for each in results.values()]
    return dict(zip(results, summary.details_of(statuses), strict=True))
