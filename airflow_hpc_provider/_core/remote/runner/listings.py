"""Lists the outputs of a job that had its folder to itself, as ``outputs.sh`` does, but with no process.

Patterns on which Python and bash could differ are left to that script, except in jobs that an earlier release defined.
"""

import contextlib
import glob
import os
import stat
from typing import Iterable, Iterator, Tuple

MOST_LISTED = 4 * 1024**2 + 1


def of(folder: str, outputs: Iterable[Tuple[str, bool]]) -> Tuple[bytes, str]:
    """The rows for an exit record, and the outcome."""
    listing, outcome = bytearray(), "completed"
    for number, (pattern, required) in enumerate(outputs):
        literal = os.path.join(folder, pattern)
        paths = (
            [literal] if os.path.exists(literal) else glob.iglob(glob.escape(folder) + "/" + pattern, recursive=True)
        )
        for path, status in (found for match in paths for found in _below(match)):
            kind = "d" if stat.S_ISDIR(status.st_mode) else "f"
            facts = "%s %d %o %d.%09d" % (
                kind,
                status.st_size,
                status.st_mode & 0o777,
                *divmod(status.st_mtime_ns, 10**9),
            )
            listing += os.fsencode("%d\0%s\0%s\0" % (number, facts, path[len(folder) + 1 :]))
            required = required and kind == "d"
            if len(listing) > MOST_LISTED:
                return bytes(listing), outcome
        outcome = "missing_output" if required else outcome
    return bytes(listing), outcome


def files_in(listing: bytes) -> Iterator[str]:
    fields = iter(os.fsdecode(listing).split("\0"))
    return (path for _, facts, path in zip(fields, fields, fields) if facts.startswith("f "))  # noqa: B905


def _below(path: str, above: Tuple[Tuple[int, int], ...] = ()) -> Iterator[Tuple[str, os.stat_result]]:
    """Links are followed, but not in circles."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if os.path.basename(path).startswith(".airflow-hpc-"):
            return
        if stat.S_ISREG(status.st_mode):
            yield path, status
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in above:
            yield path, status
            for name in os.listdir(path):
                yield from _below(os.path.join(path, name), (*above, (status.st_dev, status.st_ino)))
