"""Reads many files of a stage folder at once, each up to a limit."""

import asyncio
import random
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.staging.upload import resuming
from airflow_hpc_provider._core.transports.base import Reply, Sink, Transport
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import HpcError

_GONE = 96


class Read(NamedTuple):
    """The first, or last, ``limit`` bytes of a file. A path that ends in ``/`` means each file in it."""

    path: str
    limit: int
    tail: bool = False


class Status(NamedTuple):
    size: int
    mtime_ns: int
    #: It is within the stage folder, whichever links lead there.
    is_inside: bool


class Files(Protocol):
    """A stage folder to read from. Paths are relative to it, or absolute."""

    async def read(self, reads: Iterable[Read]) -> dict[str, bytes]:
        """By path, leaving out what cannot be read."""

    async def stat(self, paths: Iterable[str]) -> dict[str, Status]:
        """Likewise. Only asked of files that others can reach."""

    def settle(self, path: str, mode: int, mtime_ns: int, *, is_folder: bool) -> None:
        """Give an output what it has lost on its way here."""

    async def copy(self, path: str, size: int, sink: Sink) -> None:
        """Stream the first ``size`` bytes of a file, or raise."""

    def locate(self, path: str) -> str:
        """Where a user finds the file."""


def nanoseconds(seconds: str) -> int:
    whole, _, fraction = seconds.partition(".")
    return int(whole) * 10**9 + int(fraction[:9].ljust(9, "0"))


class RemoteFiles:
    """Files behind a transport, with no process started for each."""

    def __init__(self, transport: Transport, root: str = "/") -> None:
        self._transport = transport
        self._root = root

    def locate(self, path: str) -> str:
        return path if path.startswith("/") else f"{self._root.rstrip('/')}/{path}"

    async def read(self, reads: Iterable[Read], *, then: str = ":") -> dict[str, bytes]:
        """``then`` is shell text that prints nothing, to run in the same round trip."""
        groups: dict[tuple[bool, int, bool], list[str]] = defaultdict(list)
        for read in reads:
            word = quote(read.path) + ("*" if read.path.endswith("/") else "")
            groups[read.tail, read.limit, read.path.startswith("/")].append(word)
        if not groups:
            return {}
        # head and tail put "==> name <==" before each of several files, so each run begins with an empty one. A
        # random way of spelling "here" in front of each name keeps a file's own text from passing for such a line.
        mark = "".join(random.choices(["./", ".//"], k=24)) + "./"
        empty = f"/{mark}dev/null"
        lines = []
        for (tail, limit, absolute), words in groups.items():
            names = f"printf '{'/' if absolute else ''}{mark}%s\\0' {' '.join(words)}"
            lines.append(f"{names} | xargs -0 {'tail' if tail else 'head'} -c {limit} {empty} 2>/dev/null")
        reply = await self._run("\n".join([*lines, then, "exit 0"]))
        pieces = re.split(f"\n==> /?{re.escape(mark)}".encode(), reply.out.replace(f"==> {empty} <==\n".encode(), b""))
        files = (piece.partition(b" <==\n") for piece in pieces[1:])
        return {name.decode(errors="surrogateescape"): content for name, _, content in files}

    async def stat(self, paths: Iterable[str]) -> dict[str, Status]:
        if not (paths := list(paths)):
            return {}
        reply = await self._run(
            f"set -- {join(paths)}; printf '%s/\\0' \"$(pwd -P)\"\n"
            "printf '%s\\0' \"$@\" | xargs -0 realpath -mz --\n"
            'printf \'%s\\0\' "$@" | xargs -0 sh -c \'find -L "$@" -prune -printf "%p\\\\0%s\\\\0%T@\\\\0"\' sh; :'
        )
        root, *fields = reply.out.decode(errors="surrogateescape").split("\0")
        real, facts = dict(zip(paths, fields, strict=False)), iter(fields[len(paths) :])
        return {
            path: Status(int(size), nanoseconds(time), real[path].startswith(root))
            for path, size, time in zip(facts, facts, facts, strict=False)
        }

    def settle(self, path: str, mode: int, mtime_ns: int, *, is_folder: bool) -> None:
        pass

    async def copy(self, path: str, size: int, sink: Sink) -> None:
        copied = 0

        async def count(chunk: bytes) -> None:
            nonlocal copied
            # A dropped connection cancels us, perhaps while a thread writes. That chunk must count all the same.
            writing = asyncio.ensure_future(sink(chunk))
            try:
                await asyncio.shield(writing)
            finally:
                await writing
                copied += len(chunk)

        async for attempt in resuming(lambda: copied):
            with attempt:
                file, rest = quote(self.locate(path)), f"head -c {size - copied}"
                script = f"tail -c +{copied + 1} {file} | {rest}" if copied else f"{rest} <{file}"
                reply = await self._transport.run(script if copied < size else ":", sink=count)
        if copied != size:
            raise HpcError(f"only {copied} of its {size} bytes could be read. {reply.err}".strip())

    async def _run(self, script: str) -> Reply:
        """In the stage folder."""
        reply = await self._transport.run(f"cd {quote(self._root)} || exit {_GONE}\n{script}")
        if reply.code == _GONE:
            raise StageGone(f"The stage folder {self._transport.where}:{self._root} has been deleted.")
        return reply
