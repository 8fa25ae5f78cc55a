"""Reads the end of a job's log. Bohrium gives numbered pages, and does not say how many there are."""

import contextlib
import json

from airflow_hpc_provider._core.model.observations import LogPiece
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.schedulers.bohrium.api import Api
from airflow_hpc_provider._core.staging.text import as_tail

#: Where Bohrium puts the output of a job's ``cmd``.
CONSOLE = "STDOUTERR"

_PAGE = 8192
# A service that gives the same page whatever its number must not be searched for ever.
_LONGEST_STRIDE = 2**17


async def read(api: Api, job_id: object, file: str, offset: int, limit: int) -> LogPiece | None:
    """The last ``limit`` bytes, at most, beyond ``offset``. A log that has not grown costs one request, or two."""
    pages = _Pages(api, job_id, file)
    start, skip = divmod(offset, _PAGE)
    last = await pages.last(start)
    data = b""
    for at in range(max(start, last - -(-limit // _PAGE)), last + 1):
        page = await pages.get(at)
        fresh = page[skip:] if at == start else page
        if pages.by_lines and at == start and skip:
            fresh = fresh.removeprefix(b"\n")
        # A list of lines does not show whether the last one has ended. Unless the page is full, say that it has.
        data += fresh + (b"\n" if pages.by_lines and fresh and len(page) < _PAGE else b"")
    return LogPiece(data[-limit:], last * _PAGE + min(len(page), _PAGE)) if data else None


async def tail(api: Api, job_id: object, file: str, limit: int, mask: Mask | None = None) -> str | None:
    piece = await read(api, job_id, file, 0, limit)
    return as_tail(piece.data, limit, None, mask) if piece else None


class _Pages:
    """Numbered from 0."""

    def __init__(self, api: Api, job_id: object, file: str) -> None:
        self._api, self._job_id, self._file = api, job_id, file
        self._read: dict[int, bytes] = {}
        self.by_lines = False

    async def get(self, at: int) -> bytes:
        if at not in self._read:
            self._read[at] = self._text(await self._api.log(self._job_id, self._file, at + 1, _PAGE))
        return self._read[at]

    async def last(self, known: int) -> int:
        """Page -1 may be the last page or the first, so the end is found by doubling, then halving."""
        if len(await self.get(known)) < _PAGE // 2:
            return known
        stride = 1
        while stride < _LONGEST_STRIDE and await self.get(known + stride):
            known, stride = known + stride, 2 * stride
        while stride := stride // 2:
            if await self.get(known + stride):
                known += stride
        return known

    def _text(self, log: object) -> bytes:
        """A page is plain text, or JSON text whose own ``log`` is text or a list of lines."""
        if isinstance(log, str) and log.startswith("{"):
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                log = json.loads(log)["log"]
        if isinstance(log, list):
            self.by_lines, log = True, "\n".join(map(str, log))
        return str(log or "").encode(errors="replace")
