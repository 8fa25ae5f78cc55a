"""A list that only grows, in pages. They lie in the stage's store or, if they are too many for that, in its folder."""

import asyncio
import gzip
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Generic, TypeVar

from airflow_hpc_provider._core.engine.state.store import Store, read_required
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.log_heads import LogHead
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder

# The last page is written again with each addition, until it has the smaller number of entries.
_OPEN_BELOW, _FULL = 64, 2000

_Entry = TypeVar("_Entry")


class Pages:
    """Each is a JSON list with an entry on each line, so that it can also be read without being parsed."""

    def __init__(self, store: Store, ledger: Ledger, folder: SharedFolder | None, *, read_only: bool = False) -> None:
        self.store, self.ledger, self.folder = store, ledger, folder
        #: For a reader that does not own the stage, and so keeps to itself what it converts.
        self._unstored: dict[str, list[bytes]] | None = {} if read_only else None

    async def read(self, key: str, *, in_folder: bool) -> list[bytes]:
        if self._unstored and key in self._unstored:
            return self._unstored[key]
        if not in_folder:
            data = read_required(self.store, key).encode()
        else:
            assert self.folder
            path = f"{layout.root_of(self.ledger)}/{layout.page(key)}"
            data = await asyncio.to_thread(
                gzip.decompress, b"".join([each async for each in self.folder.pieces_of(path)])
            )
        return data[2:-2].split(b",\n")

    async def write(self, key: str, lines: list[bytes], *, in_folder: bool) -> None:
        data = b"[\n%s\n]" % b",\n".join(lines)
        if self._unstored is not None:
            self._unstored[key] = lines
        elif not in_folder:
            self.store.write(key, data.decode())
        else:
            assert self.folder
            await self.folder.put(self.ledger, layout.page(key), await asyncio.to_thread(gzip.compress, data, 1))


class PagedLog(Generic[_Entry]):
    """The ledger holds its length. So an entry counts from the ledger's next write, and a crash loses it whole."""

    def __init__(
        self,
        pages: Pages,
        name: str,
        head: LogHead,
        dump: Callable[[_Entry], bytes],
        load: Callable[[bytes], list[_Entry]],
    ) -> None:
        self._pages, self._name, self.head, self._dump, self._load = pages, name, head, dump, load
        self._whole: list[_Entry] | None = None if head.entries else []
        #: The page that was last asked for by ``since``, and how many entries come before it.
        self._cursor = 0, 0

    @property
    def known(self) -> list[_Entry]:
        """All entries after ``whole``, and otherwise perhaps none."""
        return self._whole or []

    async def whole(self) -> list[_Entry]:
        if self._whole is None:
            self._whole = [entry async for some in self.batches() for entry in some]
        return self._whole

    async def batches(self) -> AsyncIterator[list[_Entry]]:
        if self._whole is not None:
            yield self._whole
            return
        async for lines in self.lines():
            yield self.parsed(lines)

    async def lines(self) -> AsyncIterator[list[bytes]]:
        for number in range(self.head.pages):
            yield await self._lines(number)

    def parsed(self, lines: Sequence[bytes]) -> list[_Entry]:
        return self._load(b"[%s]" % b",".join(lines))

    async def since(self, count: int) -> list[_Entry]:
        """Some of those beyond the first ``count``, if there are any."""
        if self._whole is not None or count >= self.head.entries:
            return self.known[count:]
        number, before = self._cursor if self._cursor[1] <= count else (0, 0)
        while before + len(lines := await self._lines(number)) <= count:
            number, before = number + 1, before + len(lines)
        self._cursor = number, before
        return self.parsed(lines[count - before :])

    async def find(self, marker: bytes, is_it: Callable[[_Entry], bool], *, near: int) -> _Entry | None:
        """Parses only the lines that hold ``marker``, and begins at the page which has about the position ``near``."""
        for number in sorted(range(self.head.pages), key=lambda number: abs(number - near // _FULL)):
            lines = [line for line in await self._lines(number) if marker in line]
            if found := next(filter(is_it, self.parsed(lines)), None):
                return found
        return None

    async def append(self, entries: Sequence[_Entry], *, keep: bool) -> None:
        """If it fails, the log is as it was. Without ``keep``, it is no longer held in memory."""
        head = self.head
        if not entries:
            return
        is_open = 0 < head.last < _OPEN_BELOW
        number, lines = head.pages - is_open, await self._lines(head.pages - 1) if is_open else []
        for start in range(0, len(entries), _FULL):
            lines = [*(lines if start == 0 else ()), *map(self._dump, entries[start : start + _FULL])]
            await self._pages.write(self._key(number), lines, in_folder=head.in_folder)
            number += 1
        head.entries, head.pages, head.last = head.entries + len(entries), number, len(lines)
        if self._whole is not None and keep:
            self._whole += entries
        else:
            self._whole = None

    def is_lost(self) -> bool:
        return bool(self.head.pages) and not self.head.in_folder and self._pages.store.read(self._key(0)) is None

    def delete(self) -> None:
        """Pages in the stage folder go with that."""
        for number in range(0 if self.head.in_folder else self.head.pages):
            self._pages.store.delete(self._key(number))

    async def _lines(self, number: int) -> list[bytes]:
        lines = await self._pages.read(self._key(number), in_folder=self.head.in_folder)
        return lines[: self.head.last] if number == self.head.pages - 1 else lines

    def _key(self, number: int) -> str:
        return f"{self._name}-{self.head.id}-{number}"
