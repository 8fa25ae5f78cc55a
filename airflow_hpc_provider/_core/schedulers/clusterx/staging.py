"""Gathers what clusterx jobs left: in the shared folder, or else in the platform's log."""

import asyncio
import base64
import contextlib
import io
import tarfile
import time
import zlib
from collections.abc import Container, Mapping, Sequence
from typing import IO, Any

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.schedulers.clusterx import launching
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge
from airflow_hpc_provider._core.schedulers.clusterx.parameters import JobNotes
from airflow_hpc_provider._core.staging import budget, layout, records
from airflow_hpc_provider._core.staging.base import Staging, Workspace
from airflow_hpc_provider._core.staging.collect import collect
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.listing import StageFolder
from airflow_hpc_provider._core.staging.parcel import ReturnedFiles
from airflow_hpc_provider._core.staging.reading import RemoteInput
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.storage import NO_STORAGE
from airflow_hpc_provider._core.staging.text import as_log, as_tail

_LOGS_IN_ONE_CALL = 100
_MOST_ANCHORS = 1000
_LARGEST_ARCHIVE = 2 * budget.OBJECTIVES_EACH


class ClusterxStaging(Staging):
    """A shared folder, or a parcel that goes out in the job's command. Each submission says which it used."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._folder = bridge, bridge.folder
        self.keeps_payloads = self.shares_files = bridge.settings.work_dir is not None
        #: By job and offset, how the log ended there.
        self._anchors: dict[tuple[str, int], str] = {}

    async def read_scripts(self, patterns: Sequence[str]) -> Mapping[str, Mapping[str, bytes]]:
        return await self._folder.read_scripts(patterns)

    async def find_inputs(self, paths: Sequence[str], listed: Container[str]) -> Mapping[str, RemoteInput]:
        return await self._folder.find_inputs(paths, listed)

    async def preview(
        self, stage: StageRef, attempts: Sequence[Attempt], mask: Mask | None = None
    ) -> Mapping[int, JobFiles]:
        return await self.collect(Workspace(stage, NO_STORAGE, lambda: None, mask), attempts)

    async def read_records(self, stage: StageRef, attempts: Sequence[Attempt]) -> Mapping[tuple[str, int], Record]:
        return await self._folder.read_records(
            stage, [each for each in attempts if JobNotes.of(each.submission).shared]
        )

    async def read_logs(self, requests: Sequence[tuple[StageRef, LogRequest]]) -> Sequence[LogPiece | None]:
        """The platform's log holds both streams, and is given as standard output."""
        shared = {}
        carried: dict[int, dict[str, Any]] = {}
        for at, (stage, ask) in enumerate(requests):
            if JobNotes.of(ask.submission).shared:
                shared[at] = stage, ask
            elif ask.stream == "stdout" and ask.submission.native_id:
                anchor = self._anchors.get((ask.submission.native_id, ask.offset), "")
                carried[at] = _log_request(ask.submission, ask.offset, ask.limit) | {"anchor": anchor}
        pieces = dict(zip(shared, await self._folder.read_logs(list(shared.values())), strict=True))
        logs = await self._bridge.ask("logs", requests=list(carried.values())) if carried else ()
        for at, log in zip(carried, logs, strict=True):
            if log.get("text"):
                pieces[at] = LogPiece(log["text"].encode(), log["size"])
                self._anchors.pop((carried[at]["job_id"], carried[at]["offset"]), None)
                self._anchors[carried[at]["job_id"], log["size"]] = log["anchor"]
        self._anchors = dict(list(self._anchors.items())[-_MOST_ANCHORS:])
        return [pieces.get(at) for at in range(len(requests))]

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> dict[int, JobFiles]:
        notes = {each.job.slot: JobNotes.of(each.submission) for each in attempts}
        shared = [each for each in attempts if notes[each.job.slot].shared]
        carried = [each for each in attempts if not notes[each.job.slot].shared]
        limits, returned = budget.tail_limits(attempts), ReturnedFiles("")
        files = await self._folder.collect(workspace, shared) if shared else {}
        folder = RemoteFiles(self._bridge.transport, root_of(workspace.stage))
        await _add_other_nodes(folder, shared, files, limits, self._folder.encoding, workspace.mask)
        # Only the platform's log can tell why a job never reached the wrapper.
        silent = [each for each in shared if each.has_failed and files[each.job.slot].return_code is None]
        logs = await _read_logs(self._bridge, [*carried, *silent], limits, returned)
        recorded = [each for each in carried if returned.has_record(each)]
        files |= await collect(returned, recorded, workspace.storage, 0, self._folder.encoding, workspace.mask)
        for each in [*carried, *silent]:
            _explain(each, files.setdefault(each.job.slot, JobFiles()), logs.get(each.job.slot, {}))
        for each in carried:
            files[each.job.slot].work_dir = each.job.working_dir
            files[each.job.slot].strand_objectives()
        for each in attempts:
            if each.outcome == "timeout" and (limit := notes[each.job.slot].limit):
                files[each.job.slot].message = f"ran for longer than its limit of {limit:g} s"
        return files

    async def folders(self, stages: Sequence[StageRef]) -> list[StageFolder]:
        return await self._folder.folders(stages) if self.keeps_payloads else []

    async def remove(self, stage: StageRef) -> None:
        await self._folder.remove(stage)


def _explain(attempt: Attempt, left: JobFiles, log: dict[str, Any]) -> None:
    text = as_log(log["text"].encode()) if log.get("text") else None
    record = launching.record_in(log)
    if left.return_code is None and attempt.outcome == COMPLETED:
        left.stdout, left.return_code = text, record.code if record else None
        # Any program that a job starts can write objectives, so only its record shows that there are none.
        if record is None or record.objectives:
            left.fault = "lost"
            left.message = (
                f"ended well, but its result is not in the platform's log: {log.get('error', 'it is cut short')}. "
                "Set the connection's work_dir, so that results need not go through the log"
            )
    elif left.return_code is None and record and record.code:
        left.return_code, left.stderr = record.code, text
    elif not left.return_code and attempt.outcome == "exit_code":
        left.return_code, left.stderr = None, text or left.stderr
        left.message = "failed, says the platform, which gives no exit code"
    elif left.return_code is None:
        left.stderr = left.stderr or text


def _log_request(submission: SubmissionRef, offset: int, limit: int) -> dict[str, Any]:
    return {"job_id": submission.native_id, "mark": launching.mark(submission), "offset": offset, "limit": limit}


async def _add_other_nodes(
    folder: RemoteFiles,
    attempts: Sequence[Attempt],
    files: dict[int, JobFiles],
    limits: dict[int, int],
    encoding: str | None,
    mask: Mask | None,
) -> None:
    """A job that failed on another node than its first is explained by that node's code and errors."""
    spread = [each for each in attempts if each.has_failed and (JobNotes.of(each.submission).nodes or 1) > 1]
    written = records.parse_all(
        await folder.read(Read(f"{layout.ends_dir(each.submission.token)}/", records.HEAD) for each in spread)
    )
    culprits = {}
    for each in spread:
        token, slot = each.submission.token, each.job.slot
        nodes = {rank: written.get((token, rank + 1)) for rank in range(JobNotes.of(each.submission).nodes or 1)}
        # The first to fail takes the others with it.
        failures = [(record.ended_at, rank, record.code) for rank, record in nodes.items() if record and record.code]
        if failures and min(failures)[1]:
            _, rank, code = min(failures)
            files[slot].return_code = code
            if each.outcome == "exit_code":
                files[slot].message = f"exited with code {code} on node {rank}"
            if slot in limits:
                path = layout.log(slot, each.submission.attempt, "stderr").replace(".err", f"-{rank}.err")
                culprits[slot] = Read(path, limits[slot], tail=True)
    found = await folder.read(culprits.values())
    for slot, read in culprits.items():
        files[slot].stderr = as_tail(found.get(read.path, b""), read.limit, encoding, mask)


async def _read_logs(
    bridge: Bridge, attempts: Sequence[Attempt], limits: dict[int, int], returned: ReturnedFiles
) -> dict[int, dict[str, Any]]:
    """By slot. The files that they carry go to ``returned``. A platform shows the end of a log late."""
    logs: dict[int, dict[str, Any]] = {}
    began, delay = time.monotonic(), bridge.settings.log_delay
    while attempts:
        for start in range(0, len(attempts), _LOGS_IN_ONE_CALL):
            some = attempts[start : start + _LOGS_IN_ONE_CALL]
            requests = [_log_request(each.submission, 0, limits.get(each.job.slot, 0)) for each in some]
            for each, log in zip(some, await bridge.ask("logs", requests=requests), strict=True):
                returned.unpack(each, _members(log.pop("packed", [])), _LARGEST_ARCHIVE)
                logs[each.job.slot] = log
        waited, longest = time.monotonic() - began, max(delay, bridge.folder.grace)
        attempts = [
            each
            for each in attempts
            if each.outcome not in (None, "cancelled")
            and not returned.has_record(each)
            and waited < (longest if each.outcome == COMPLETED and not logs[each.job.slot].get("verdict") else delay)
        ]
        if attempts:
            await asyncio.sleep(delay / 2)
    return logs


def _members(lines: list[str]) -> list[tuple[str, IO[bytes]]]:
    """Nothing unless the archive is whole and small."""
    with contextlib.suppress(ValueError, zlib.error, tarfile.TarError):
        inflater = zlib.decompressobj(wbits=31)
        data = inflater.decompress(base64.b64decode("".join(lines)), _LARGEST_ARCHIVE)
        if inflater.eof:
            with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
                files = (each for each in archive if each.isfile())
                return [(each.name, io.BytesIO(data[each.offset_data :][: each.size])) for each in files]
    return []
