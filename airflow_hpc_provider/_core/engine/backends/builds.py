"""Follows the builds of environments that a stage waits for, and stops them when it no longer does."""

import contextlib

from airflow_hpc_provider._core.engine.decide.progress import mark_cancelling, progress_of
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import environments
from airflow_hpc_provider.exceptions import HpcError


def job_for(ledger: Ledger, key: str) -> Submission | None:
    return next((each for each in reversed(ledger.submissions) if each.token == ledger.builds[key].token), None)


async def look(scheduler: Scheduler, ledger: Ledger, now: float) -> None:
    """Notes whether one has ended, which a worker must see to."""
    await stop_needless(scheduler, ledger, now)
    current, folder = ledger.current, scheduler.shared_folder
    if not current.building or folder is None:
        return
    here = {key: ledger.builds[key] for key in current.building if not ledger.builds[key].request}
    jobs = [job_for(ledger, key) for key in current.building if key not in here]
    if not all(job and job.is_live for job in jobs) or not all(each.is_started for each in here.values()):
        current.has_built = True
    elif here:
        current.has_built = not await environments.are_building(folder, ledger, here)


async def stop_needless(scheduler: Scheduler, ledger: Ledger, now: float) -> None:
    """One that cannot be told ends by itself, once nobody has asked for it for a while."""
    if not ledger.current.building or (folder := scheduler.shared_folder) is None:
        return
    if not ((progress := progress_of(ledger)).due or progress.waiting):
        keys, ledger.current.building = ledger.current.building, []
        mark_cancelling(ledger, Slots.joined(each.live for each in ledger.submissions if each.builds), now)
        with contextlib.suppress(HpcError):
            await environments.stop(folder, ledger, keys)
