"""All results of a stage, at its ``results_location``: one line of JSON a job, in a file in the stage folder.

The result log's lines are copied without being parsed, which would take most of the time.
"""

import asyncio
import gzip
import json
import re
import sys
import tempfile
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from airflow_hpc_provider._core.engine.state.entries import Result
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.model import whereabouts
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging import budget, formats, layout
from airflow_hpc_provider._core.staging.pieces import Piece, read_pieces
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.staging.text import Unusable
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import JobStatus

_HEAD = re.compile(rb'\{"slot":(\d+)(?:,"index":(\d+))?(,"pinned":true)?(,"gave_way":true)?')
_STATUS = b',"status":{"job_id":'
# Begins the line of a job whose objectives are in a file of their own, which only the stage's size has caused.
_GAVE_WAY = b'{"gave_way":true,'
_FETCHED_AT_ONCE = 16 * budget.MIB
# Results come as jobs end. They are put in the order of definition so many at a time.
_SORTED_AT_ONCE = 10_000
_GZIP = 31


async def write(
    logs: StageLogs, folder: SharedFolder, wanted: Slots, *, cleans_up: bool = False
) -> tuple[str, list[Result], bool]:
    """The file's location, the ``wanted`` results, and whether any result points into the stage folder.

    If none does and the stage ``cleans_up``, the file tells how things will be after that.
    """
    ledger, found, pinned = logs.ledger, list[bytes](), False
    with tempfile.TemporaryDirectory(prefix="airflow-hpc-") as scratch:
        async for lines in logs.results.lines():
            heaps: dict[int, list[bytes]] = defaultdict(list)
            for line, (slot, index, pin, gave_way) in zip(lines, map(_head, lines), strict=True):
                if slot in ledger.slots:
                    status = line[line.index(_STATUS) + len(b',"status":') : -1]
                    status = _GAVE_WAY + status[1:] if gave_way else status
                    heaps[index // _SORTED_AT_ONCE].append(b"%09d%s\n" % (index, status))
                    found += [line] if slot in wanted else []
                    pinned |= pin
            await asyncio.to_thread(_pile_up, heaps, Path(scratch))
        whole = await asyncio.to_thread(_joined, Path(scratch), cleaned=cleans_up and not pinned)
        await folder.put(ledger, layout.all_results(str(ledger.revision)), whole.read_bytes())
    logs.heads.exported = _location(ledger), logs.heads.results.entries
    return _location(ledger), logs.results.parsed(found), pinned


def written(logs: StageLogs) -> str | None:
    """The file's location, if that has every result that there is now."""
    location = _location(logs.ledger)
    return location if logs.heads.exported == (location, logs.heads.results.entries) else None


async def pick(logs: StageLogs, wanted: Slots) -> list[Result]:
    found: list[bytes] = []
    if wanted:
        async for lines in logs.results.lines():
            found += (line for line in lines if _head(line)[0] in wanted)
    return logs.results.parsed(found)


def _location(ledger: Ledger) -> str:
    return f"{layout.root_of(ledger)}/{layout.all_results(str(ledger.revision))}"


def _head(line: bytes) -> tuple[int, int, bool, bool]:
    match = _HEAD.match(line)
    assert match
    return int(match[1]), int(match[2] or 0), bool(match[3]), bool(match[4])


def _pile_up(heaps: Mapping[int, list[bytes]], folder: Path) -> None:
    for number, heap in heaps.items():
        with (folder / f"{number:06}").open("ab") as file:
            file.writelines(heap)


def _joined(folder: Path, *, cleaned: bool) -> Path:
    heaps, target = sorted(folder.iterdir()), folder / "whole"
    with gzip.open(target, "wb", compresslevel=1) as file:
        for heap in heaps:
            with heap.open("rb") as lines:
                ordered = (line[9:] for line in sorted(lines))
                file.write(b"".join(map(_after_cleanup, ordered) if cleaned else ordered))
            heap.unlink()
    return target


def _after_cleanup(line: bytes) -> bytes:
    if b'"originals":' not in line:
        return line
    job = json.loads(line)
    job["files"], job["originals"] = whereabouts.after_cleanup(job.get("files", {}), job["originals"])
    return json.dumps(job, separators=(",", ":")).encode() + b"\n"


async def statuses(folder: SharedFolder, location: str) -> AsyncIterator[list[JobStatus]]:
    """The file's jobs, some at a time, with whole objectives."""
    async for lines in stored(folder, location):
        jobs, lacking, size = list[JobStatus](), list[JobStatus](), 0
        for line in lines:
            jobs.append(job := JobStatus.model_validate_json(line))
            if line.startswith(_GAVE_WAY):
                lacking.append(job)
                size += job.objectives["size"]
            if size >= _FETCHED_AT_ONCE:
                await _fetch_objectives(folder, lacking)
                yield jobs
                jobs, lacking, size = [], [], 0
        await _fetch_objectives(folder, lacking)
        yield jobs


async def _fetch_objectives(folder: SharedFolder, jobs: Sequence[JobStatus]) -> None:
    pieces = {job.objectives["location"]: Piece.at(**job.objectives) for job in jobs}
    found = await read_pieces(folder.transport, "/", pieces)
    for job in jobs:
        location = job.objectives["location"]
        try:
            job.objectives = formats.parse(found[location], "json", sys.maxsize, folder.encoding).value
        except (KeyError, Unusable):
            raise HpcError(f"The objectives of job {job.name!r} in {location} have been changed or removed.") from None
        remarks = [each for each in (job.message or "").split("; ") if not each.endswith(budget.BEYOND_THE_STAGE)]
        job.message = "; ".join(remarks) or None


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
