"""Sends a revision's inputs, but for the pieces that the cluster has. ``remote/cache.sh`` is its other half."""

import asyncio
import posixpath
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.model.units import MIB
from airflow_hpc_provider._core.staging import layout, tar_format
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider._core.staging.input_pieces import Piece, pieces_of, times_of
from airflow_hpc_provider._core.staging.storage import Storage, in_thread
from airflow_hpc_provider._core.staging.upload import archive, compressed, require_written, resuming, send_large
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import HpcError

# Beyond this, compressing takes longer than most links need to send it.
_COMPRESSED_UP_TO = 256 * MIB
_SAMPLE = 64 * 1024


def functions(days: float) -> str:
    """Shell text that defines those of ``cache.sh``."""
    return f"hpc_minutes={round(days * 24 * 60) or int(days > 0)}\n{remote_file('cache.sh').decode()}"


class Upload:
    """Sorts a revision's entries by the way that they go. That takes time for each, and reads no file."""

    def __init__(self, revision: str, entries: Iterable[Entry], days: float) -> None:
        self._here, self._days = layout.revision_dir(revision), days
        self._folder = layout.pieces_dir(revision)
        #: What goes in the revision's own archive.
        self.inline: list[Entry] = []
        #: What jobs read in pieces, by its name; what they need whole; and what has no pieces.
        self._in_pieces: dict[str, list[Piece]] = {}
        self._joined: dict[str, list[Piece]] = {}
        self._alone: dict[str, Entry] = {}
        for entry in entries:
            self._sort(entry)
        self._wanted = _by_name(self._in_pieces.values())
        if self._wanted:
            self.inline.append(Entry(f"{self._folder}/wanted", _lines(self._wanted)))

    @property
    def is_in_steps(self) -> bool:
        """There is more to it than ``inline``."""
        return bool(self._wanted or self._alone)

    @property
    def first_look(self) -> str:
        """Shell text for the stage folder, after ``functions``. ``finish`` takes what it prints."""
        gather = f"hpc_busy hpc_gather {layout.BLOBS} {self._folder}/wanted; " if self._wanted else ""
        return f"{gather}! hpc_find_cache || hpc_busy hpc_tidy"

    async def finish(self, transport: Transport, root: str, storage: Storage, seen: str) -> None:
        sender = _Sender(transport, root, storage, self._days)
        held = await sender.send(layout.BLOBS, f"{self._folder}/wanted", self._wanted, _held(seen))
        if times := list(self._times(held)):
            await sender.run("tar -xzmo -f -", times)
        if self._joined:
            await self._join(sender)
        for entry in self._alone.values():
            assert isinstance(entry.content, InputFile)
            await send_large(transport, root, entry, entry.content, storage)

    def _sort(self, entry: Entry) -> None:
        pieces, name = pieces_of(entry), posixpath.basename(entry.path)
        if pieces and not entry.is_needed_whole:
            self._in_pieces[name] = pieces
            if pieces[0].name != name:
                self.inline.append(Entry(f"{self._folder}/{name}", _lines(each.name for each in pieces)))
        elif pieces and self._days:
            self._joined[entry.path] = pieces
            self._alone[entry.path] = entry
        elif entry.path.startswith(self._here):
            self.inline.append(entry)
        else:
            self._alone[entry.path] = entry

    def _times(self, held: Mapping[str, str]) -> Iterator[Entry]:
        for name, pieces in self._in_pieces.items():
            if others := [each for each in pieces if each.times != held[each.name]]:
                yield Entry(f"{self._folder}/{name}.times", times_of(others))

    async def _join(self, sender: "_Sender") -> None:
        """Where there is no room for a file beside its pieces, it is left to be sent alone."""
        spare, wanted = f"{self._folder}/spare", f"{self._folder}/to-join"
        lacking = (await sender.run(f"hpc_lacking {join(self._joined)}")).split("\n")
        joined = {path: self._joined[path] for path in lacking if path}
        pieces = _by_name(joined.values())
        lists = [Entry(f"{spare}/{at}", _lines(e.name for e in some)) for at, some in enumerate(joined.values())]
        try:
            if joined:
                first = f"tar -xzmo -f - && hpc_busy hpc_gather {spare} {wanted}"
                seen = await sender.run(first, [*lists, Entry(wanted, _lines(pieces))])
                await sender.send(spare, wanted, pieces, _held(seen))
                await sender.run(f"hpc_busy hpc_join {spare} {join(joined)}")
        except _NotWritten:
            await sender.run(f"rm -rf {spare}; hpc_busy hpc_make_room; :")
        else:
            self._alone = {path: entry for path, entry in self._alone.items() if path not in self._joined}


class _NotWritten(HpcError):
    pass


class _Sender:
    def __init__(self, transport: Transport, root: str, storage: Storage, days: float) -> None:
        self._transport, self._root, self._storage = transport, root, storage
        self._head = f"{functions(days)}\ncd {quote(root)} || exit\nhpc_work_dir=${{PWD%/*}}\n"

    async def run(self, script: str, entries: Sequence[Entry] = ()) -> str:
        async for attempt in resuming():
            with attempt:
                data = archive(entries, self._storage) if entries else None
                reply = await self._transport.run(self._head + script, data)
        require_written(reply, f"{self._transport.where}:{self._root}", _NotWritten)
        return reply.text

    async def send(self, folder: str, wanted: str, pieces: Mapping[str, Piece], held: dict[str, str]) -> dict[str, str]:
        """Until ``folder`` has all that the file ``wanted`` names. Returns what ``hpc_gather`` then says."""
        gather, is_known, failures = f"hpc_busy hpc_gather {folder} {wanted}", True, 0
        while pieces.keys() - held.keys():
            async for attempt in resuming(lambda: len(held)):  # noqa: B023 - the latest value is the one wanted
                with attempt:
                    held, is_known = held if is_known else _held(await self.run(gather)), False
                    missing = [piece for name, piece in pieces.items() if name not in held]
                    squeeze = await asyncio.to_thread(self._is_compressible, missing)
                    stream = self._stream(missing)
                    reply = await self._transport.run(
                        f"{self._head}hpc_receive {folder} {'-z' * squeeze} || hpc_busy hpc_make_room; {gather}",
                        in_thread(compressed(stream) if squeeze else stream),
                    )
            held, is_known = _held(reply.text), True
            if pieces.keys() - held.keys() and (failures := failures + 1) > 1:
                require_written(reply, f"{self._transport.where}:{self._root}", _NotWritten, failed=True)
        return held

    def _stream(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            # Read first, since a file that has changed must not arrive under the name of what it was.
            data = piece.read(self._storage)
            yield from (tar_format.header(piece.name, len(data), 0o400), data, tar_format.padding(len(data)))
        yield tar_format.END

    def _is_compressible(self, pieces: Sequence[Piece]) -> bool:
        if not pieces or sum(each.size for each in pieces) > _COMPRESSED_UP_TO:
            return False
        sample = pieces[len(pieces) // 2].read(self._storage)[-_SAMPLE:]
        return len(zlib.compress(sample, 1)) < len(sample) / 2


def _by_name(lists: Iterable[Iterable[Piece]]) -> dict[str, Piece]:
    return {piece.name: piece for pieces in lists for piece in pieces}


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def _held(said: str) -> dict[str, str]:
    """For each piece, the digest of its members' times if it has any."""
    return dict(line.partition(" ")[::2] for line in said.split("\n") if line)
