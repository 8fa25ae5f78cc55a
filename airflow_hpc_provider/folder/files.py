"""Reads many files of a stage folder at once, each up to a limit."""

import random
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.folder.upload import resuming
from airflow_hpc_provider.models.faults import StageGone
from airflow_hpc_provider.transports.base import Sink, Transport
from airflow_hpc_provider.transports.shell import join, quote

_GONE = 96


class Read(NamedTuple):
    """The first, or last, ``limit`` bytes of a file. A path that ends in ``/`` means each file in it."""

    path: str
    limit: int
    tail: bool = False


class Files(Protocol):
    """A stage folder to read from. Paths are relative to it, or absolute."""

    async def read(self, reads: Iterable[Read]) -> dict[str, bytes]:
        """By path, leaving out what cannot be read."""

    async def copy(self, path: str, size: int, sink: Sink) -> None:
        """Stream the first ``size`` bytes of a file, or raise."""

    def locate(self, path: str) -> str:
        """Where a user finds the file."""


class RemoteFiles:
    """Files behind a transport, with no process started for each."""

    def __init__(self, transport: Transport, root: str = "/") -> None:
        self._transport = transport
        self._root = root

    def locate(self, path: str) -> str:
        return path if path.startswith("/") else f"{self._root.rstrip('/')}/{path}"

    async def read(self, reads: Iterable[Read]) -> dict[str, bytes]:
        groups: dict[tuple[bool, int, bool], list[str]] = defaultdict(list)
        for read in reads:
            word = quote(read.path) + ("*" if read.path.endswith("/") else "")
            groups[read.tail, read.limit, read.path.startswith("/")].append(word)
        if not groups:
            return {}
        # head and tail put "==> name <==" before each file. A random way of spelling "here" in front of
        # each name keeps a file's own text from passing for such a line.
        mark = "".join(random.choices(["./", ".//"], k=16)) + "./"
        lines = [f"cd {quote(self._root)} || exit {_GONE}"]
        for (tail, limit, absolute), words in groups.items():
            lines.append(
                f"printf '{'/' if absolute else ''}{mark}%s\\0' {' '.join(words)} | "
                f"xargs -0 {join(['tail' if tail else 'head', '-c', str(limit), '/dev/null'])} 2>/dev/null"
            )
        reply = await self._transport.run("\n".join([*lines, "exit 0"]))
        if reply.code == _GONE:
            raise StageGone(f"The stage folder {self._transport.where}:{self._root} has been deleted.")
        found = {}
        opening = f"\n==> {mark}".encode()
        text = reply.out.replace(f"\n==> /{mark}".encode(), opening)
        for piece in text.replace(b"==> /dev/null <==\n" + opening, opening).split(opening)[1:]:
            name, _, content = piece.partition(b" <==\n")
            # A run of head that could open none of its files leaves only its first line.
            while content.endswith(b"==> /dev/null <==\n"):
                content = content.removesuffix(b"==> /dev/null <==\n")
            found[name.decode(errors="surrogateescape")] = content
        return found

    async def copy(self, path: str, size: int, sink: Sink) -> None:
        copied = 0

        async def count(chunk: bytes) -> None:
            nonlocal copied
            await sink(chunk)
            copied += len(chunk)

        while copied < size:
            async for attempt in resuming():
                with attempt:
                    before = copied
                    script = f"tail -c +{copied + 1} {quote(self.locate(path))} | head -c {size - copied}"
                    reply = await self._transport.run(script, sink=count)
            if copied == before < size:
                raise HpcError(f"only {copied} of its {size} bytes could be read. {reply.err}".strip())
