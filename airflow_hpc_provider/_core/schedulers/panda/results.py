"""Puts the jobs' messages together as a stage folder in memory, and harvests that."""

import asyncio
import base64
import contextlib
import io
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.remote.panda_work import INFLATION
from airflow_hpc_provider._core.schedulers.panda.notes import GridNotes, WorkNotes
from airflow_hpc_provider._core.schedulers.panda.polling import by_request, explain
from airflow_hpc_provider._core.schedulers.panda.replies import Message
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.states import Facts, observe
from airflow_hpc_provider._core.staging import layout, parcel, records
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.collect import collect
from airflow_hpc_provider._core.staging.parcel import BadParcel, ReturnedFiles
from airflow_hpc_provider.exceptions import ClusterUnreachable

_SMALLEST, _LARGEST, _IN_ALL = 32 * 1024, 1024**2, 16 * 1024**2
_ROOM = INFLATION * _LARGEST + records.HEAD
_NOWHERE = "panda:/"


def result_limit(jobs: int) -> int:
    """The size of each job's message. iDDS keeps them in its database, and sends them all at each look."""
    return max(min(_IN_ALL // jobs, _LARGEST), _SMALLEST)


async def read_results(
    server: Server, workspace: Workspace, attempts: Sequence[Attempt], encoding: str | None
) -> dict[int, JobFiles]:
    cases, returned, ready = await _gather(server, attempts), ReturnedFiles(_NOWHERE), []
    too_large: dict[int, str] = {}
    for attempt in attempts:
        if (case := cases.get(attempt.job.slot)) and case.message and case.message.verdict:
            with contextlib.suppress(BadParcel):
                await asyncio.to_thread(returned.unpack, attempt, _members(attempt, case.message), _ROOM)
        if absent := _absent(attempt, returned.held or {}):
            too_large[attempt.job.slot] = absent
            # There is nothing to download, and the job is to fail for that, not the task.
            outputs = tuple(each.model_copy(update={"download_to": None}) for each in attempt.job.outputs)
            attempt = replace(attempt, job=replace(attempt.job, outputs=outputs))
        ready.append(attempt)

    files = await collect(returned, ready, workspace.storage, 0, encoding, workspace.mask)
    limit = show_size(GridNotes.of(workspace.stage).result_limit or _LARGEST)
    for attempt in attempts:
        left, case = files[attempt.job.slot], cases.get(attempt.job.slot)
        stranded = [path for path, value in left.outputs.items() if _is_stranded(value)]
        left.outputs = {path: value for path, value in left.outputs.items() if path not in stranded}
        left.strand_objectives()
        for each in left.written.values():
            each.place, each.original = each.place if each.place and each.place.lasts else None, None
        left.work_dir = f"panda://task/{case.work.task}" if case and case.work.task else None
        left.pinned = False
        if attempt.outcome != COMPLETED:
            seen = observe(replace(case, masked=workspace.mask.text if workspace.mask else str)) if case else None
            if seen and seen.state == attempt.outcome and seen.note:
                left.message = seen.note
            elif attempt.outcome == "timeout" and (walltime := WorkNotes.of(attempt.submission).walltime):
                left.message = f"ran for longer than its walltime of {walltime} s"
        elif attempt.job.slot in too_large:
            left.fault = "bad_output"
            left.message = (
                f"{too_large[attempt.job.slot]} did not fit in the job's result, which holds {limit}, compressed. "
                "Let the job copy large files to grid storage, and return where they are"
            )
        elif stranded and not left.fault and not left.undelivered:
            left.fault = "bad_output"
            left.message = (
                f"output {stranded[0]!r} is binary, too large for XCom or holds a secret, and its node is gone. "
                "Give it a download_to"
            )
    return files


async def _gather(server: Server, attempts: Sequence[Attempt]) -> dict[int, Facts]:
    cases: dict[int, Facts] = {}
    for request in by_request({each.submission.token: each.submission for each in attempts}.values()):
        owners = (await server.works(request)).owners
        found = {
            each.job.slot: Facts(work)
            for each in attempts
            if (work := owners.get((each.submission.token, each.element)))
        }
        messages = await server.messages(request, [each.work for each in found.values() if each.work.task])
        errors = {}
        if any(each.has_failed and not each.work.task for each in found.values()):
            with contextlib.suppress(ClusterUnreachable):
                errors = await server.submit_errors(request)
        for each in found.values():
            each.message, each.submit_error = messages.get(each.work.id or 0), errors.get(each.work.id or 0)
        cases |= found
    failed = [each.job.slot for each in attempts if each.outcome not in (COMPLETED, "cancelled")]
    await explain(server, [cases[slot] for slot in failed if slot in cases])
    return cases


def _members(attempt: Attempt, message: Message) -> Iterator[tuple[str, IO[bytes]]]:
    # A record that did not fit still has its first line.
    yield layout.record(attempt.submission.token, 1), io.BytesIO(str(message.verdict).encode(errors="replace"))
    for name, packed in message.files.items():
        with contextlib.suppress(TypeError, ValueError, zlib.error):
            yield name, io.BytesIO(zlib.decompressobj().decompress(base64.b64decode(packed), _ROOM))


def _absent(attempt: Attempt, files: dict[str, bytes]) -> str | None:
    """The first thing that the record lists and the message lacks."""
    slot, submission = attempt.job.slot, attempt.submission
    record = parcel.parse_verdict(files.get(layout.record(submission.token, attempt.element), b""))
    if record is None:
        return None
    for part, run, size in record.objectives:
        if layout.objectives(slot, submission.attempt, run, part) not in files:
            return f"its objectives ({show_size(size)})"
    for file in record.outputs or ():
        if not file.is_folder and f"{layout.work_dir(slot)}/{file.path}" not in files:
            return f"output {file.path!r} ({show_size(file.size)})"
    return None


def _is_stranded(output: object) -> bool:
    """Given by its location on the node."""
    return isinstance(output, dict) and str(output.get("location")).startswith(f"{_NOWHERE}/jobs/")
