"""Gathers what clusterx jobs left: in the shared folder, or else in the platform's log."""

import asyncio
import base64
import contextlib
import io
import tarfile
import time
import zlib
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._core.model.ledger import Submission
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.base import Workspace
from airflow_hpc_provider._core.schedulers.batch.cluster import root_of
from airflow_hpc_provider._core.schedulers.clusterx import launching
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge
from airflow_hpc_provider._core.staging import budget, formats, layout, parcel, records
from airflow_hpc_provider._core.staging.collect import collect
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles

_LOGS_IN_ONE_CALL = 100
_LARGEST_ARCHIVE = 2 * budget.OBJECTIVES_EACH


async def collect(
    bridge: Bridge, workspace: Workspace, attempts: Sequence[Attempt], grace: float
) -> dict[int, JobFiles]:
    shared = [each for each in attempts if each.submission.handle.get("shared")]
    carried = [each for each in attempts if not each.submission.handle.get("shared")]
    limits = budget.tail_limits(attempts)
    remains: dict[int, JobFiles] = {}
    if shared:
        files = RemoteFiles(bridge.transport, root_of(workspace.ledger))
        remains |= await collect(files, shared, workspace.storage, grace)
        await _add_other_nodes(files, shared, remains, limits)
    # Only the platform's log can tell why a job never reached the wrapper.
    silent = [each for each in shared if _failed(each) and remains[each.job.slot].return_code is None]
    logs, held = await _read_logs(bridge, [*carried, *silent], limits, grace)

    answered = [each for each in carried if layout.record(each.submission.token, 1) in held]
    remains |= await collect(parcel.LocalFiles("", held), answered, workspace.storage, 0)
    for each in [*carried, *silent]:
        slot = each.job.slot
        log, left = logs.get(slot, {}), remains.setdefault(slot, JobFiles())
        if not each.submission.handle.get("shared"):
            left.work_dir = each.job.working_dir
        if left.return_code is None and each.outcome == COMPLETED:
            left.stdout = _text(log)
            if _gives_objectives(each):
                why = log.get("error", "it is cut short")
                left.fault, left.message = (
                    "lost",
                    f"ended well, but its objectives are not in the platform's log: {why}",
                )
        elif not left.return_code and each.outcome == "exit_code":
            left.return_code, left.stderr = None, _text(log) or left.stderr
            left.message = "failed, says the platform, which gives no exit code"
        elif left.return_code is None:
            left.stderr = left.stderr or _text(log)
    for each in attempts:
        if each.outcome == "timeout" and (limit := each.submission.handle.get("limit")):
            remains[each.job.slot].message = f"ran for longer than its limit of {limit:g} s"
    return remains


def log_request(submission: Submission, offset: int, limit: int) -> dict[str, Any]:
    return {"job_id": submission.native_id, "mark": launching.mark(submission), "offset": offset, "limit": limit}


async def _add_other_nodes(
    files: RemoteFiles, attempts: Sequence[Attempt], remains: dict[int, JobFiles], limits: dict[int, int]
) -> None:
    """A job that failed on another node than its first is explained by that node's code and errors."""
    spread = [each for each in attempts if _failed(each) and each.submission.handle.get("nodes", 1) > 1]
    written = records.parse_all(
        await files.read(Read(f"{layout.ends_dir(each.submission.token)}/", records.HEAD) for each in spread)
    )
    culprits = {}
    for each in spread:
        token, slot = each.submission.token, each.job.slot
        nodes = {rank: written.get((token, rank + 1)) for rank in range(each.submission.handle["nodes"])}
        # The first to fail takes the others with it.
        failures = [(record.ended_at, rank, record.code) for rank, record in nodes.items() if record and record.code]
        if failures and min(failures)[1]:
            _, rank, code = min(failures)
            remains[slot].return_code = code
            if each.outcome == "exit_code":
                remains[slot].message = f"exited with code {code} on node {rank}"
            if slot in limits:
                path = layout.log(slot, each.submission.attempt, "stderr").replace(".err", f"-{rank}.err")
                culprits[slot] = Read(path, limits[slot], tail=True)
    found = await files.read(culprits.values())
    for slot, read in culprits.items():
        remains[slot].stderr = formats.as_log(found.get(read.path, b""))


async def _read_logs(
    bridge: Bridge, attempts: Sequence[Attempt], limits: dict[int, int], grace: float
) -> tuple[dict[int, dict[str, Any]], dict[str, bytes]]:
    """The logs by slot, and the files that they carry. A platform shows the end of a log late."""
    logs: dict[int, dict[str, Any]] = {}
    held: dict[str, bytes] = {}
    began, delay = time.monotonic(), bridge.settings.log_delay
    while attempts:
        for start in range(0, len(attempts), _LOGS_IN_ONE_CALL):
            some = attempts[start : start + _LOGS_IN_ONE_CALL]
            requests = [log_request(each.submission, 0, limits.get(each.job.slot, 0)) for each in some]
            for each, log in zip(some, await bridge.ask("logs", requests=requests), strict=True):
                held |= _unpack(each, log.pop("marked", [])[1:])
                logs[each.job.slot] = log
        waited = time.monotonic() - began
        attempts = [
            each
            for each in attempts
            if (_failed(each) or each.outcome == COMPLETED)
            and layout.record(each.submission.token, 1) not in held
            and waited < (max(delay, grace) if each.outcome == COMPLETED and _gives_objectives(each) else delay)
        ]
        if attempts:
            await asyncio.sleep(delay / 2)
    return logs, held


def _unpack(attempt: Attempt, lines: list[str]) -> dict[str, bytes]:
    """Nothing unless the archive is whole and small. It is a job's word, and never touches the disk."""
    with contextlib.suppress(ValueError, zlib.error, tarfile.TarError):
        inflater = zlib.decompressobj(wbits=31)
        data = inflater.decompress(base64.b64decode("".join(lines)), _LARGEST_ARCHIVE)
        if inflater.eof:
            with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
                return {
                    path: data[member.offset_data : member.offset_data + member.size]
                    for member in archive
                    if member.isfile()
                    and (path := parcel.home_path(member.name, attempt.job.slot, attempt.submission.token))
                }
    return {}


def _failed(attempt: Attempt) -> bool:
    return attempt.outcome not in (None, COMPLETED, "cancelled")


def _gives_objectives(attempt: Attempt) -> bool:
    payload = attempt.job.payload
    return payload is None or payload.kind == "function" or b"HPC_OBJECTIVES" in payload.text


def _text(log: dict[str, Any]) -> str | None:
    return formats.as_log(log["text"].encode()) if log.get("text") else None
