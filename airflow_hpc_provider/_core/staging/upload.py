"""Sends files into a stage folder over a transport."""

import random
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception

from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.staging import tar_format
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.storage import CHUNK, Storage, in_thread
from airflow_hpc_provider._core.transports.base import Reply, Transport
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_FRUITLESS_TRIES = 4
_GZIP = 31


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


def require_written(reply: Reply, where: str, error: type[HpcError] = HpcError, *, failed: bool = False) -> None:
    if reply.code or failed:
        raise error(
            f"Could not write to {where}: {reply.complaint}. Check the free space, the quota and the "
            "permissions there, or set another work_dir in the connection."
        )


def archive(entries: Iterable[Entry], storage: Storage) -> AsyncIterator[bytes]:
    """Stream a .tar.gz, whose files are dated now."""

    def chunks() -> Iterator[bytes]:
        now = int(time.time()) * 10**9
        for entry in entries:
            yield tar_format.header(entry.path, entry.size, 0o644, now)
            yield from entry.read(storage)
            yield tar_format.padding(entry.size)
        yield tar_format.END

    return in_thread(compressed(chunks()))


def compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    packer = zlib.compressobj(1, wbits=_GZIP)
    yield from filter(None, map(packer.compress, chunks))
    yield packer.flush()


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
                in_thread(storage.read(file, blocks * CHUNK)),
            )
            require_written(reply, f"{transport.where}:{root}")
