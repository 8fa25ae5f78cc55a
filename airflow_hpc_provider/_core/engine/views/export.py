"""All results of a stage that has too many for XCom: one line of JSON a job, in a file in the stage folder.

The result log's lines are copied without being parsed, which would take most of the time.
"""

import asyncio
import gzip
import re
import secrets
import tempfile
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from airflow_hpc_provider._core.engine.state.entries import Result
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.staging.upload import send_large
from airflow_hpc_provider.exceptions import HpcError

_HEAD = re.compile(rb'\{"slot":(\d+)(?:,"index":(\d+))?(,"pinned":true)?')
_STATUS = b',"status":{"job_id":'
# Results come as jobs end. They are put in the order of definition so many at a time.
_SORTED_AT_ONCE = 10_000
_GZIP = 31


async def write(
    logs: StageLogs, folder: SharedFolder, storage: Storage, wanted: Slots
) -> tuple[str, list[Result], bool]:
    """The file's location, the ``wanted`` results, and whether any result points into the stage folder."""
    ledger, found, pinned = logs.ledger, list[bytes](), False
    root, path = layout.root_of(ledger), layout.all_results(secrets.token_hex(4))
    with tempfile.TemporaryDirectory(prefix="airflow-hpc-") as scratch:
        async for lines in logs.results.lines():
            heaps: dict[int, list[bytes]] = defaultdict(list)
            for line, (slot, index, pin) in zip(lines, map(_head, lines), strict=True):
                if slot in ledger.slots:
                    status = line[line.index(_STATUS) + len(b',"status":') : -1]
                    heaps[index // _SORTED_AT_ONCE].append(b"%09d%s\n" % (index, status))
                    found += [line] if slot in wanted else []
                    pinned |= pin
            await asyncio.to_thread(_pile_up, heaps, Path(scratch))
        whole = await asyncio.to_thread(_joined, Path(scratch))
        content = InputFile(path, "", whole.stat().st_size, source=str(whole))
        await send_large(folder.transport, root, Entry(path, content), content, storage)
    return f"{root}/{path}", logs.results.parsed(found), pinned


async def pick(logs: StageLogs, wanted: Slots) -> list[Result]:
    found: list[bytes] = []
    if wanted:
        async for lines in logs.results.lines():
            found += (line for line in lines if _head(line)[0] in wanted)
    return logs.results.parsed(found)


def _head(line: bytes) -> tuple[int, int, bool]:
    match = _HEAD.match(line)
    assert match
    return int(match[1]), int(match[2] or 0), bool(match[3])


def _pile_up(heaps: Mapping[int, list[bytes]], folder: Path) -> None:
    for number, heap in heaps.items():
        with (folder / f"{number:06}").open("ab") as file:
            file.writelines(heap)


def _joined(folder: Path) -> Path:
    heaps, target = sorted(folder.iterdir()), folder / "whole"
    with gzip.open(target, "wb", compresslevel=1) as file:
        for heap in heaps:
            with heap.open("rb") as lines:
                file.write(b"".join(line[9:] for line in sorted(lines)))
            heap.unlink()
    return target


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
