"""When an input is so large that jobs get a link to it, and not a copy each."""

from typing import NamedTuple

from airflow_hpc_provider._core.model.units import MIB

#: Bytes of one copy, and of the copies for all the jobs that take it. Both must be passed.
LINK_FROM, COPIES_UP_TO = 16 * MIB, 1024 * MIB
#: Likewise for the files in a folder.
FILES_FROM, MANY_FILES = 1000, 100_000
NEVER = 2**62


class Limits(NamedTuple):
    """From so many bytes or files on, a file or folder is linked."""

    size: int
    files: int


def limits(mode: str | None, takers: int) -> Limits:
    if mode:
        return Limits(0, 0) if mode == "link" else Limits(NEVER, NEVER)
    return Limits(
        max(LINK_FROM, COPIES_UP_TO // takers + 1), max(min(FILES_FROM, MANY_FILES), MANY_FILES // takers + 1)
    )
