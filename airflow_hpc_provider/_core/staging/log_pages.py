"""Pages of a job's log, and a search of it. Secrets are found first, so that neither shows a part of one."""

import bisect
import re
from dataclasses import dataclass
from typing import NamedTuple

from airflow_hpc_provider._core.model.secrets import STARS, Mask
from airflow_hpc_provider._core.staging.job_index import Log
from airflow_hpc_provider._core.staging.text import as_log
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import HpcError

#: Bytes: of a page, of what one search reads, and of a line on each side of a match.
PAGE, SEARCHED, _AROUND = 64 * 1024, 8 * 1024**2, 160
MOST_MATCHES, LONGEST_QUERY = 200, 200
# Room for a match that begins at the very end of what is searched, and for the rest of its line.
_BEYOND = 4 * LONGEST_QUERY + _AROUND


class Page(NamedTuple):
    text: str
    start: int
    end: int
    #: Of the whole log.
    size: int


class Matches(NamedTuple):
    #: The offset and text of each line, or of the part of a long one that matches.
    lines: list[tuple[int, str]]
    #: Where the search is to go on.
    end: int
    size: int


@dataclass(frozen=True)
class _Window:
    """A part of a log. All positions count from the log's start."""

    data: bytes
    offset: int
    size: int
    hidden: list[tuple[int, int]]
    encoding: str | None

    def part(self, start: int, end: int) -> bytes:
        return self.data[max(start - self.offset, 0) : max(end - self.offset, 0)]

    def text(self, start: int, end: int) -> str:
        pieces = []
        for first, last in self.hidden[bisect.bisect_right(self.hidden, start, key=lambda span: span[1]) :]:
            if first >= end:
                break
            pieces += [self.part(start, first), STARS.encode()]
            start = last
        return as_log(b"".join([*pieces, self.part(start, end)]), self.encoding)

    def blanked(self) -> bytes:
        data = bytearray(self.data)
        for first, last in self.hidden:
            data[first - self.offset : last - self.offset] = bytes(last - first)
        return bytes(data)

    def border(self, at: int, limit: int) -> int:
        """The start of a line between ``at`` and ``limit``, the nearest to ``at``; or else that of a character."""
        if at in (0, self.size):
            return at
        if limit > at and (found := self.part(at - 1, limit).find(b"\n")) >= 0:
            return at + found
        if limit < at and (found := self.part(limit, at).rfind(b"\n")) >= 0:
            return limit + found + 1
        return next((each for each in range(at, at - 4, -1) if not b"\x80" <= self.part(each, each + 1) < b"\xc0"), at)


class LogReader:
    def __init__(self, transport: Transport, log: Log, encoding: str | None, mask: Mask) -> None:
        self._transport, self._log, self._encoding, self._mask = transport, log, encoding, mask

    async def page_from(self, start: int) -> Page:
        window = await self._read(start, PAGE)
        start = min(start, window.size)
        end = window.border(min(start + PAGE, window.size), start + PAGE // 2)
        return Page(window.text(start, end), start, end, window.size)

    async def page_until(self, end: int | None) -> Page:
        """By default, the last."""
        window = await self._read(None if end is None else max(end - PAGE, 0), PAGE)
        end = window.size if end is None else min(end, window.size)
        start = window.border(max(end - PAGE, 0), end - PAGE // 2)
        return Page(window.text(start, end), start, end, window.size)

    async def search(self, query: str, start: int) -> Matches:
        """In either case of its letters. ``query`` has no NUL, which stands for the bytes of secrets."""
        window = await self._read(start, SEARCHED)
        data, pattern, end = window.blanked(), self._pattern(query), min(start + SEARCHED, window.size)
        lines: list[tuple[int, str]] = []
        while start < end and len(lines) < MOST_MATCHES:
            match = pattern.search(data, start - window.offset)
            if not match or match.start() + window.offset >= end:
                start = end
                break
            earliest, latest = max(match.start() - _AROUND, 0), min(match.end() + _AROUND, len(data))
            first = max(data.rfind(b"\n", earliest, match.start()) + 1, earliest) + window.offset
            start = match.end() + len(data[match.end() : latest].partition(b"\n")[0]) + window.offset
            lines.append((first, window.text(first, start)))
        return Matches(lines, min(start, window.size), window.size)

    def _pattern(self, query: str) -> re.Pattern[bytes]:
        def either_case(letter: str) -> bytes:
            forms = {letter} if letter.isascii() else {letter, letter.lower(), letter.upper()}
            spelled = (each.encode(self._encoding or "utf-8", "ignore") for each in forms)
            return b"(?:%s)" % (b"|".join(map(re.escape, filter(None, spelled))) or b"(?!)")

        return re.compile(b"".join(map(either_case, query)), re.IGNORECASE)

    async def _read(self, start: int | None, length: int) -> _Window:
        """With no ``start``, its end."""
        log, margin = self._log, self._mask.longest(self._encoding) + _BEYOND
        size = '$(stat -Lc %s -- "$file")' if log.size is None else log.size
        reply = await self._transport.run(
            f'file={quote(log.path)}; exec <"$file" || exit; size={size}\n'
            f"first=$(({f'size - {length}' if start is None else start} - {margin}))\n"
            "first=$((first < 0 ? 0 : first > size ? size : first))\n"
            f"count=$((size - first < {length + 2 * margin} ? size - first : {length + 2 * margin}))\n"
            f'echo "$size $first"; tail -c +$(({log.offset} + first + 1)) | head -c "$count"; exit 0'
        )
        if not (head := re.match(rb"(\d+) (\d+)\n", reply.out)):
            raise HpcError(f"{self._transport.where}:{log.path} cannot be read: {reply.complaint}.")
        data, offset = reply.out[head.end() :], int(head[2])
        hidden = [(first + offset, last + offset) for first, last in self._mask.spans(data, self._encoding)]
        return _Window(data, offset, int(head[1]), hidden, self._encoding)
