"""Reads the lines of JSON that jobs append to ``$HPC_REPORTS``."""

import contextlib
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.staging import budget, formats
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.text import Unusable

#: Bytes of one line, of the end of one job's file, and of all that is read at once.
LINE, EACH, IN_ALL = 4096, 64 * 1024, 32 * budget.MIB


async def read(
    files: RemoteFiles, paths: Mapping[int, str], encoding: str | None, mask: Mask | None
) -> dict[int, list[Any]]:
    """By the same keys, for those that have any."""
    limit = max(min(EACH, IN_ALL // max(len(paths), 1)), 2 * LINE)
    found = await files.read(Read(path, limit, tail=True) for path in paths.values())
    return {
        key: reports
        for key, path in paths.items()
        if (data := found.get(path))
        and (reports := parsed(data, files.locate(path), encoding, mask, cut=len(data) >= limit))
    }


def parsed(data: bytes, location: str, encoding: str | None, mask: Mask | None, *, cut: bool) -> list[Any]:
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
