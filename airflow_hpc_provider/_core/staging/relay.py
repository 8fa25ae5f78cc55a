"""Reads files on any connection's cluster, so that the worker can pass them on to another without storing them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote as url_quote
from urllib.parse import unquote

from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.units import MIB
from airflow_hpc_provider._core.transports.base import Reply, Transport
from airflow_hpc_provider._core.transports.choice import transport_for
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import HpcError

_SCHEME = "hpc://"
# So much is read in one round trip: a piece of a large file, or many small ones.
_PIECE, _MOST_FILES = 16 * MIB, 2000
_IDLE_SECONDS = 5
# What must be equal for the jobs of two connections to see the same files.
_WHERE = ("work_dir", "transport", "jump_host")


def url_of(conn_id: str | None, path: str) -> str:
    """For an ``InputFile.source``."""
    return f"{_SCHEME}{url_quote(conn_id or '', safe='')}{path}"


def is_relayed(source: str | None) -> bool:
    return bool(source and source.startswith(_SCHEME))


def _parts(file: InputFile) -> tuple[str | None, str]:
    conn_id, _, path = str(file.source).removeprefix(_SCHEME).partition("/")
    return unquote(conn_id) or None, f"/{path}"


class Relay:
    """It logs in when it is first asked, and out when it has not been for some seconds."""

    def __init__(
        self,
        endpoint_of: Callable[[str | None], Awaitable[Endpoint]],
        start: Callable[[Coroutine[Any, Any, bytes]], Future[bytes]],
    ) -> None:
        """``start`` hands work to the event loop from another thread."""
        self._endpoint_of, self._start = endpoint_of, start
        self._endpoints: dict[str | None, Endpoint] = {}
        self._transports: dict[str | None, Transport] = {}
        self._busy = 0
        self._closing: asyncio.Task[None] | None = None
        #: By source: the small files that will be asked for, and those of them that have been read.
        self._expected: dict[str, InputFile] = {}
        self._read: dict[str, bytes] = {}

    async def endpoint(self, conn_id: str | None) -> Endpoint:
        if conn_id not in self._endpoints:
            self._endpoints[conn_id] = await self._endpoint_of(conn_id)
        return self._endpoints[conn_id]

    async def is_same_cluster(self, conn_id: str | None, other: Endpoint) -> bool:
        def where(each: Endpoint) -> tuple[object, ...]:
            return each.host, each.port, each.login, *(each.extra.get(key) or None for key in _WHERE)

        return conn_id == other.conn_id or where(await self.endpoint(conn_id)) == where(other)

    async def transport(self, conn_id: str | None) -> Transport:
        """For use within ``with relay``."""
        if conn_id not in self._transports:
            self._transports[conn_id] = transport_for(await self.endpoint(conn_id))
        return self._transports[conn_id]

    def __enter__(self) -> None:
        self._busy += 1
        if self._closing:
            self._closing.cancel()

    def __exit__(self, *_: object) -> None:
        self._busy -= 1
        if not self._busy:
            self._closing = asyncio.create_task(self._close_when_idle())

    async def run(self, conn_id: str | None, script: str) -> Reply:
        with self:
            return await (await self.transport(conn_id)).run(script)

    def expect(self, files: Iterable[InputFile]) -> None:
        """Small ones are then read many at a time."""
        self._expected.update((str(each.source), each) for each in files if each.size < MIB)

    def read(self, file: InputFile, offset: int) -> Iterator[bytes]:
        """It blocks. No piece is given unless the file was still as expected once that had been read."""
        if file.size < MIB:
            data = self._read.get(str(file.source))
            yield (self._start(self._read_from(file)).result() if data is None else data)[offset:]
            return
        conn_id, path = _parts(file)

        def piece(start: int) -> Future[bytes]:
            size = min(_PIECE, file.size - start)
            script = f"tail -c +{start + 1} {quote(path)} | head -c {size}"
            return self._start(self._checked(conn_id, script, size, [file]))

        coming = piece(offset)
        try:
            for start in range(offset + _PIECE, file.size, _PIECE):
                data, coming = coming.result(), piece(start)
                yield data
            yield coming.result()
        finally:
            coming.cancel()

    async def _read_from(self, first: InputFile) -> bytes:
        conn_id, size = _parts(first)[0], first.size
        group = {str(first.source): first}
        for source, each in itertools.islice(self._expected.items(), _MOST_FILES):
            if _parts(each)[0] == conn_id and (size := size + each.size) <= _PIECE:
                group[source] = each
        files = list(group.values())
        script = f"printf '%s\\0' {join(_parts(each)[1] for each in files)} | xargs -0 cat"
        data, start = await self._checked(conn_id, script, sum(each.size for each in files), files), 0
        # They are asked for in about the order in which they were expected.
        while len(self._read) > 2 * _MOST_FILES or sum(map(len, self._read.values())) > 4 * _PIECE:
            self._read = dict(list(self._read.items())[len(self._read) // 2 + 1 :])
        for source, each in group.items():
            self._read[source], start = data[start : start + each.size], start + each.size
            self._expected.pop(source, None)
        return data[: first.size]

    async def _checked(self, conn_id: str | None, script: str, size: int, files: list[InputFile]) -> bytes:
        paths = [_parts(each)[1] for each in files]
        reply = await self.run(conn_id, f"{script}\nprintf '%s\\0' {join(paths)} | xargs -0 stat -Lc '%s %Y %n'")
        at = size
        for each, path in zip(files, paths, strict=True):
            stamp = f"{each.size} {(each.mtime_ns or 0) // 10**9} {path}\n".encode(errors="surrogateescape")
            if not reply.out.startswith(stamp, at):
                said = reply.err.strip()[-300:] or f"{path} has changed"
                raise HpcError(
                    f"An input could not be brought from connection {conn_id!r}: {said}. If it has changed or been "
                    "purged, run the task that made it again."
                )
            at += len(stamp)
        return reply.out[:size]

    async def _close_when_idle(self) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        transports, self._transports, self._closing, self._read = self._transports, {}, None, {}
        for transport in transports.values():
            await transport.close()
