"""Runs a script through any channel that leads to a bash, and tells its reply from everything else."""

import asyncio
import contextlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from airflow_hpc_provider._core.transports.exchanges import exchange
from airflow_hpc_provider._core.transports.settings import TransportSettings
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# All that the login shell ever sees, whichever shell it is.
REMOTE_COMMAND = "bash -s"

# Each read takes all that has arrived. asyncssh invites more data at every read, however much it still holds,
# so with smaller reads a download would pile up in memory whenever the disk is slower than the network.
_CHUNK = 64 * 1024**2
_MAX_REPLY = 256 * 1024**2
_MAX_ERRORS = 64 * 1024

Sink = Callable[[bytes], Awaitable[None]]


class Reader(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...
    def write_eof(self) -> None: ...
    async def drain(self) -> None: ...


@dataclass(frozen=True)
class Channel:
    stdin: Writer
    stdout: Reader
    stderr: Reader


@dataclass(frozen=True)
class Reply:
    code: int
    out: bytes
    err: str

    @property
    def text(self) -> str:
        return self.out.decode(errors="replace")

    @property
    def complaint(self) -> str:
        """The end of what the script said, on one line, for an error message."""
        return " ".join((self.err.strip() or self.text).split())[-600:] or f"exit code {self.code}"


class Transport(ABC):
    def __init__(self, where: str, settings: TransportSettings) -> None:
        #: The host, for messages.
        self.where = where
        self._silence_limit = settings.command_timeout

    @abstractmethod
    def _channel(self) -> AbstractAsyncContextManager[Channel]:
        """Start ``REMOTE_COMMAND``. Failures, also those inside the block, become ``ClusterUnreachable``."""

    async def close(self) -> None:  # noqa: B027 - not every transport holds something open
        """Let go of the connection. The next script opens a new one."""

    def credentials_stamp(self) -> object:
        """Changes when the files with which it logs in do."""
        return None

    def _cut_short(self, errors: str) -> ClusterUnreachable:
        return ClusterUnreachable(f"The command on {self.where} was cut short. {errors}".strip())

    async def run(self, script: str, data: AsyncIterable[bytes] | None = None, sink: Sink | None = None) -> Reply:
        """Run ``script``, which is ASCII, with ``data`` as its input and its output streamed to ``sink``.

        Raises ``ClusterUnreachable`` unless the script was seen to end. It may have run all the same.
        """
        with exchange("shell", script) as noted:
            noted.received = reply = await self._run(script, data, sink)
        return reply

    async def _run(self, script: str, data: AsyncIterable[bytes] | None, sink: Sink | None) -> Reply:
        frame = _Frame(sink)
        loop = asyncio.get_running_loop()
        async with self._channel() as channel:
            try:
                async with asyncio.timeout(self._silence_limit) as silence:

                    def alive() -> None:
                        if not silence.expired():
                            silence.reschedule(loop.time() + self._silence_limit)

                    errors = await _exchange(channel, frame, script, data, alive)
            except TimeoutError:
                raise ClusterUnreachable(
                    f"{self.where} was silent for {self._silence_limit:g} s (the connection's command_timeout)."
                ) from None
        if frame.code is None:
            raise self._cut_short(" ".join(errors.split())[-600:])
        return Reply(frame.code, bytes(frame.collected), errors)


class _Frame:
    """Random markers around a script's output, so that banners and rc files cannot pass for it."""

    def __init__(self, sink: Sink | None) -> None:
        self.marker = secrets.token_hex(12)
        self.collected = bytearray()
        self.code: int | None = None
        # Storing self._collect here would make a reference cycle, which keeps a large reply in memory.
        self._sink = sink
        self._pending = b""
        self._inside = False

    def wrap(self, script: str) -> bytes:
        # The braces keep a script that arrives in part from running in part. Reading it by length leaves
        # the rest of the input to the script; the bash 3 of macOS has no read -N.
        body = f"{{\n{script}\n}}"
        loader = (
            f"IFS= read -r -N {len(body)} hpc_script 2>/dev/null || "
            f"hpc_script=$(dd bs=1 count={len(body)} 2>/dev/null); "
            f"[ ${{#hpc_script}} = {len(body)} ] || exit 1; "
            f'echo {self.marker}; echo {self.marker} >&2; (eval "$hpc_script"); '
            f'echo "{self.marker} $?"; exit\n'
        )
        return (loader + body).encode("ascii")

    async def _collect(self, data: bytes) -> None:
        self.collected += data
        if len(self.collected) > _MAX_REPLY:
            raise HpcError(f"The cluster's reply is larger than {_MAX_REPLY} bytes.")

    async def feed(self, data: bytes) -> None:
        marker = self.marker.encode()
        self._pending += data
        if not self._inside:
            _, found, rest = self._pending.partition(marker + b"\n")
            self._inside = bool(found)
            self._pending = rest if found else self._pending[-len(marker) :]
        if self._inside:
            at = self._pending.find(marker)
            safe = at if at >= 0 else max(len(self._pending) - len(marker), 0)
            output, self._pending = self._pending[:safe], self._pending[safe:]
            if output:
                await (self._sink or self._collect)(output)
            if at >= 0 and b"\n" in self._pending:
                self.code = int(self._pending.split()[1])


async def _exchange(
    channel: Channel, frame: _Frame, script: str, data: AsyncIterable[bytes] | None, alive: Callable[[], None]
) -> str:
    async def write(chunk: bytes) -> bool:
        try:
            channel.stdin.write(chunk)
            await channel.stdin.drain()
        except OSError:
            # The script has stopped reading, and its reply will say why.
            return False
        alive()
        return True

    async def send() -> None:
        if await write(frame.wrap(script)) and data is not None:
            async for chunk in data:
                if not await write(chunk):
                    break
        with contextlib.suppress(OSError):
            channel.stdin.write_eof()

    async def receive() -> None:
        while chunk := await channel.stdout.read(_CHUNK):
            if frame.code is None:
                await frame.feed(chunk)
            alive()

    errors = bytearray()

    async def receive_errors() -> None:
        while chunk := await channel.stderr.read(_CHUNK):
            errors.extend(chunk)
            del errors[:-_MAX_ERRORS]

    try:
        async with asyncio.TaskGroup() as group:
            for part in (send, receive, receive_errors):
                group.create_task(part())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return errors.decode(errors="replace").rpartition(frame.marker + "\n")[2]
