"""What a stage's jobs have reported. Only their files are asked, never the scheduler."""

from collections.abc import Iterable
from typing import Any

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout


async def read(scheduler: Scheduler, ledger: Ledger, slots: Iterable[int], mask: Mask | None) -> dict[int, list[Any]]:
    """Those of each job's latest attempt, with all its slices. There are none without a shared folder."""
    if (folder := scheduler.shared_folder) is None:
        return {}
    return await folder.reports.read(ledger, _paths(ledger, Slots(slots)), mask)


async def mark(scheduler: Scheduler, ledger: Ledger, slots: Slots) -> int:
    """A number that changes when one of these jobs has reported."""
    if (folder := scheduler.shared_folder) is None or not (paths := _paths(ledger, slots)):
        return 0
    return await folder.reports.mark(ledger, paths.values())


def _paths(ledger: Ledger, slots: Slots) -> dict[int, str]:
    return {
        slot: layout.reports(slot, submission.attempt - submission.slice + 1)
        for submission in ledger.submissions
        for slot in slots & submission.tried
    }
