"""Shows what packed jobs left as the files that they would have had without packing."""

import asyncio
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.packs import events
from airflow_hpc_provider._core.staging.pieces import Piece, read_pieces
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote

# A runner's number in the index, the peak memory, and the places.
_ENTRY = struct.Struct("10q")


class EndIndex:
    """Which runner has each ended attempt, and where in its files."""

    def __init__(self, transport: Transport, root: str) -> None:
        self.transport, self.root = transport, root
        self._runners: list[str] = []
        self._entries: dict[str, dict[int, bytes]] = defaultdict(dict)

    def get(self, attempt: Attempt) -> tuple[str, tuple[int, ...]] | None:
        if entry := self._entries[attempt.submission.token].get(attempt.job.slot):
            runner, *numbers = _ENTRY.unpack(entry)
            return self._runners[runner], tuple(numbers)
        return None

    async def load(self, attempts: Sequence[Attempt] | None = None) -> None:
        """For these attempts, or for all."""
        wanted = (f"end {each.submission.token} {each.job.slot} " for each in attempts or ())
        patterns = "".join(f"{each}\n" for each in wanted) or "end \n"
        rest = b""

        async def take(chunk: bytes) -> None:
            nonlocal rest
            lines, _, rest = (rest + chunk).rpartition(b"\n")
            await asyncio.to_thread(self._take, lines)

        await self.transport.run(
            f"cd {quote(self.root)} || exit; shopt -s nullglob; printf %s {quote(patterns)} |\n"
            f"LC_ALL=C grep -aHF -f - /dev/null {layout.run_dir('*')}/*.events",
            sink=take,
        )

    def _take(self, lines: bytes) -> None:
        for line in lines.split(b"\n"):
            name, _, event = line.partition(b".events:")
            if (runner := name.decode(errors="replace")) not in self._runners[-1:]:
                self._runners.append(runner)
            for each in events.endings(event):
                if all(abs(number) < 2**63 for number in (each.peak_memory_bytes, *each.places)):
                    entry = _ENTRY.pack(len(self._runners) - 1, each.peak_memory_bytes, *each.places)
                    self._entries[each.token][each.slot] = entry


class PackedFiles(RemoteFiles):
    def __init__(self, index: EndIndex, attempts: Sequence[Attempt]) -> None:
        """A completed one of ``attempts`` that the index lacks is looked for again at each read."""
        super().__init__(index.transport, index.root)
        self._index = index
        self._unknown = [each for each in attempts if each.submission.is_queue]
        self._pieces: dict[str, Piece] = {}
        self._peaks: dict[int, int] = {}
        self._look_up()

    def locate(self, path: str) -> str:
        piece = self._pieces.get(path)
        return f"{super().locate(piece.file)}#{piece.offset}" if piece else super().locate(path)

    async def read(self, reads: Iterable[Read], *, then: str = ":") -> dict[str, bytes]:
        if self._unknown:
            await self._index.load(self._unknown)
            self._look_up()
        pieces, others = {}, []
        for read in reads:
            # A lone job's record is asked for as its whole folder.
            path = f"{read.path}1" if read.path.endswith("/ends/") else read.path
            if piece := self._pieces.get(path):
                size = min(piece.size, read.limit)
                pieces[path] = Piece(piece.file, piece.offset + (piece.size - size if read.tail else 0), size)
            else:
                others.append(read)
        return await super().read(others, then=then) | await read_pieces(self._transport, self._root, pieces)

    def add_usage(self, files: Mapping[int, JobFiles]) -> None:
        for slot, peak in self._peaks.items():
            files[slot].peak_memory_bytes = peak or None

    def _look_up(self) -> None:
        unknown, self._unknown = self._unknown, []
        for each in unknown:
            if (found := self._index.get(each)) is None:
                self._unknown += [each] if each.outcome == COMPLETED else []
                continue
            slot, attempt = each.job.slot, each.submission.attempt
            runner, (self._peaks[slot], *places) = found
            paths = {
                layout.record(each.submission.token, each.element): "results",
                layout.objectives(slot, attempt, 0): "results",
                layout.log(slot, attempt, "stdout"): "log",
                layout.log(slot, attempt, "stderr"): "log",
            }
            for (path, kind), offset, size in zip(paths.items(), places[::2], places[1::2], strict=True):
                if offset >= 0 and size >= 0:
                    self._pieces[path] = Piece(f"{runner}.{kind}", offset, size)
