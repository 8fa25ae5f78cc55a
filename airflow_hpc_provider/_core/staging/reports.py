"""Reads the lines of JSON that jobs append to ``$HPC_REPORTS``."""

import contextlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.staging import budget, formats
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.text import Unusable
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join, quote

#: Bytes of one line, of the end of one job's file, and of all that is read at once.
LINE, EACH, IN_ALL = 4096, 64 * 1024, 32 * budget.MIB


class Reports:
    def __init__(self, transport: Transport, encoding: str | None) -> None:
        self._transport, self._encoding = transport, encoding

    async def read(self, stage: StageRef, paths: Mapping[int, str], mask: Mask | None) -> dict[int, list[Any]]:
        """By the same keys, for those that have any."""
        files, limit = (
            RemoteFiles(self._transport, root_of(stage)),
            max(min(EACH, IN_ALL // max(len(paths), 1)), 2 * LINE),
        )
        found = await files.read(Read(path, limit, tail=True) for path in paths.values())
        return {
            key: reports
            for key, path in paths.items()
            if (data := found.get(path))
            and (reports := _parsed(data, files.locate(path), self._encoding, mask, cut=len(data) >= limit))
        }

    async def mark(self, stage: StageRef, paths: Iterable[str]) -> int:
        """Of these files' sizes; 0 if there are none."""
        listing = f"printf '%s\\0' {join(sorted(paths))} | xargs -0 stat -c '%n %s' 2>/dev/null"
        return zlib.crc32((await self._transport.run(f"cd {quote(root_of(stage))} && {listing}")).out)


def _parsed(data: bytes, location: str, encoding: str | None, mask: Mask | None, *, cut: bool) -> list[Any]:
    """Without a line that is unfinished, too long or not JSON. One that holds a secret is given by location."""
    *lines, last = data.split(b"\n")
    reports = []
    for line in [*lines[cut:], *[last] * last.endswith(b"}")]:
        with contextlib.suppress(Unusable, budget.TooLarge):
            try:
                reports += [formats.parse(line, "json", LINE, encoding, mask).value] if len(line) <= LINE else []
            except formats.Withheld:
                reports.append({"location": location, "size": len(line)})
    return reports
