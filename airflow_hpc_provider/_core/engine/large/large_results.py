"""The results of a stage that has too many for XCom: one line of JSON a job, in a file in the stage folder."""

import gzip
import itertools
import secrets
import tempfile
import zlib
from collections.abc import AsyncIterator

from airflow_hpc_provider._core.engine import report, results
from airflow_hpc_provider._core.engine.progress import progress_of
from airflow_hpc_provider._core.engine.roster import Roster
from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.packs.files import EndIndex
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.staging.upload import send_large
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import JobStatus

# So many share the limits of a stage, which still gives each the ends of its logs.
_AT_ONCE = 2000
_FAILURES, _OF_EACH_REASON = 100, 5
_GZIP = 31


async def write(roster: Roster, scheduler: Scheduler, workspace: Workspace) -> str | None:
    """Judge all jobs by what they left, and return the file's location. None if some are to run again."""
    ledger, folder = roster.ledger, scheduler.shared_folder
    assert folder
    root, path = layout.root_of(ledger), layout.large_results(secrets.token_hex(4))
    index, slots = EndIndex(folder.transport, root), iter(roster.jobs)
    await index.load()
    with tempfile.NamedTemporaryFile(prefix="airflow-hpc-") as file:
        with gzip.open(file, "wb", compresslevel=1) as lines:
            while some := list(itertools.islice(slots, _AT_ONCE)):
                statuses = await read(roster, scheduler, workspace, some, index)
                lines.write("".join(each.model_dump_json(exclude_defaults=True) + "\n" for each in statuses).encode())
        file.flush()
        if not progress_of(ledger).over:
            return None
        content = InputFile(path, "", file.tell(), source=file.name)
        await send_large(folder.transport, root, Entry(path, content), content, workspace.storage)
    return f"{root}/{path}"


async def read(
    roster: Roster, scheduler: Scheduler, workspace: Workspace, slots: list[int], index: EndIndex | None = None
) -> list[JobStatus]:
    jobs = {slot: roster.jobs[slot] for slot in slots}
    ended = [each for each in report.latest_attempts(roster.ledger, jobs) if each.outcome]
    files = await results.collect(roster, scheduler, workspace, ended, final=True, index=index)
    return list(report.job_statuses(roster.ledger, jobs, slots, files, scheduler).values())


def first_failures(roster: Roster) -> list[int]:
    """With some of every reason, so that a rare one is not buried."""
    failed = [slots for outcome, slots in progress_of(roster.ledger).ended.items() if outcome != COMPLETED]
    chosen = Slots.joined(slots.first(_OF_EACH_REASON) for slots in failed)
    return list(chosen | (Slots.joined(failed) - chosen).first(_FAILURES - len(chosen)))


async def stored(folder: SharedFolder, location: str) -> AsyncIterator[list[bytes]]:
    """The file's lines, some at a time."""
    unpacker, rest = zlib.decompressobj(_GZIP), b""
    try:
        async for chunk in folder.pieces_of(location, 256 * 1024):
            *lines, rest = (rest + unpacker.decompress(chunk)).split(b"\n")
            yield lines
    except zlib.error as error:
        raise HpcError(f"{location} holds no results: {error}. Give a result's results_location.") from None
    if not unpacker.eof:
        raise HpcError(f"{location} has been cut short. Clear its task, with reuse_completed, to write it again.")
