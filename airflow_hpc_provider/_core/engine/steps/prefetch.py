"""A trigger reads a small stage's results over the login that it has, which spares the worker one of its own."""

import asyncio
import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import HpcError

_MOST_JOBS, _MOST_CHARACTERS, _PATIENCE = 20, 512 * 1024, 10


def is_simple(ledger: Ledger) -> bool:
    """It has ended, and nothing but its jobs' outputs could call for a worker's own reading."""
    if (
        len(ledger.slots) > _MOST_JOBS
        or ledger.settled
        or ledger.gives_early
        or ledger.hidden
        or ledger.packs
        or ledger.current.opening
    ):
        return False
    return all(each.attempt == 1 and each.native_id for each in ledger.submissions) and progress_of(ledger).over


async def read(scheduler: Scheduler, ledger: Ledger) -> str | None:
    """For jobs that have no outputs. None if anything is amiss, which the worker will look into."""
    jobs = {slot: FrozenJob("", slot, slot, "", Request()) for slot in ledger.slots}
    attempts = report.latest_attempts(ledger, jobs)
    with contextlib.suppress(HpcError, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            files = await scheduler.staging.preview(ledger, attempts) if scheduler.shared_folder else {}
            if len(files) < len(jobs) or any(left.fault or not left.ended_at for left in files.values()):
                return None
            await scheduler.add_usage(ledger, attempts, files)
        text = json.dumps({_key(each): asdict(files[each.job.slot]) | {"origins": {}} for each in attempts})
        return text if len(text) <= _MOST_CHARACTERS else None
    return None


def adopted(text: str | None, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles] | None:
    """None unless it is of just these attempts."""
    found = json.loads(text or "{}")
    if not found or found.keys() != set(map(_key, attempts)) or any(each.job.outputs for each in attempts):
        return None
    try:
        return {each.job.slot: JobFiles(**found[_key(each)]) for each in attempts}
    except TypeError:
        # From a triggerer of a later release.
        return None


def _key(attempt: Attempt) -> str:
    return f"{attempt.submission.token} {attempt.job.slot} {attempt.outcome}"
