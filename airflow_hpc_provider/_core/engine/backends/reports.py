"""What a stage's jobs have reported. Only their files are asked, never the scheduler."""

import zlib
from collections.abc import Iterable
from typing import Any

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout, reports
from airflow_hpc_provider._core.staging.files import RemoteFiles
from airflow_hpc_provider._core.transports.shell import join, quote


async def read(scheduler: Scheduler, ledger: Ledger, slots: Iterable[int], mask: Mask | None) -> dict[int, list[Any]]:
    """Those of each job's latest attempt, with all its slices. There are none without a shared folder."""
    if (folder := scheduler.shared_folder) is None:
        return {}
    files = RemoteFiles(folder.transport, layout.root_of(ledger))
    return await reports.read(files, _paths(ledger, Slots(slots)), folder.encoding, mask)


async def mark(scheduler: Scheduler, ledger: Ledger, slots: Slots) -> int:
    """A number that changes when one of these jobs has reported."""
    if (folder := scheduler.shared_folder) is None or not (paths := _paths(ledger, slots)):
        return 0
    listing = f"printf '%s\\0' {join(sorted(paths.values()))} | xargs -0 stat -c '%n %s' 2>/dev/null"
    return zlib.crc32((await folder.transport.run(f"cd {quote(layout.root_of(ledger))} && {listing}")).out)


def _paths(ledger: Ledger, slots: Slots) -> dict[int, str]:
    return {
        slot: layout.reports(slot, submission.attempt - submission.slice + 1)
        for submission in ledger.submissions
        for slot in slots & submission.tried
    }
