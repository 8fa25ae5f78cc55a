"""Sends files into a stage folder over a transport."""

import random
import tarfile
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception

from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.storage import CHUNK, Storage
from airflow_hpc_provider._core.transports.base import Reply, Transport
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_FRUITLESS_TRIES = 4
_GZIP = 31
_BLOCK = tarfile.BLOCKSIZE


def resuming(progress: Callable[[], int] = lambda: 0) -> AsyncRetrying:
    """Takes a transfer up again for as long as it makes ``progress``. A longer outage is left to the engine."""
    reached = [0]

    def stuck(_: RetryCallState) -> bool:
        reached.append(progress())
        return reached.count(reached[-1]) > _FRUITLESS_TRIES

    return AsyncRetrying(
        retry=retry_if_exception(lambda error: type(error) is ClusterUnreachable),
        wait=lambda _: random.uniform(0, 0.3 * 2 ** reached.count(progress())),
        stop=stuck,
        reraise=True,
    )


def require_written(reply: Reply, where: str) -> None:
    if reply.code:
        raise HpcError(
            f"Could not write to {where}: {reply.complaint}. Check the free space, the quota and the "
            "permissions there, or set another work_dir in the connection."
        )


async def archive(entries: Iterable[Entry], storage: Storage) -> AsyncIterator[bytes]:
    """Stream a .tar.gz. tarfile cannot be read from as it writes, so only its headers are used."""
    packer = zlib.compressobj(1, wbits=_GZIP)
    now = int(time.time())
    for entry in entries:
        header = tarfile.TarInfo(entry.path)
        header.size, header.mtime = entry.size, now
        packed = packer.compress(header.tobuf())
        async for chunk in entry.chunks(storage):
            if packed := packed + packer.compress(chunk):
                yield packed
                packed = b""
        if packed := packed + packer.compress(bytes(-entry.size % _BLOCK)):
            yield packed
    yield packer.compress(bytes(2 * _BLOCK)) + packer.flush()


async def send_large(transport: Transport, root: str, entry: Entry, file: InputFile, storage: Storage) -> None:
    """Send one file unless it is there unchanged, continuing from whatever an earlier connection delivered."""
    final = quote(f"{root}/{entry.path}")
    names = f"final={final} draft={final}.part"
    blocks = 0
    async for attempt in resuming(lambda: blocks):  # noqa: B023 - the latest value is the one wanted
        with attempt:
            probe = await transport.run(
                f'{names}; [ ! -e "$final.changed" ] || rm -f "$final" "$final.stamp" "$final.changed"\n'
                'if [ -e "$final" ]; then echo whole; else wc -c <"$draft" || echo 0; fi 2>/dev/null'
            )
            if probe.text.strip() == "whole":
                return
            blocks = int(probe.text) // CHUNK
            # Written by position, so that a sender which the dropped connection left behind does no harm.
            reply = await transport.run(
                f'{names}; mkdir -p "${{final%/*}}" && dd of="$draft" bs={CHUNK} seek={blocks} conv=notrunc && '
                f'[ $(wc -c <"$draft") = {entry.size} ] && mv -f "$draft" "$final"',
                storage.chunks(file, blocks * CHUNK),
            )
            require_written(reply, f"{transport.where}:{root}")
