"""What has been learned from reading a local file, and how to tell that it still holds."""

import hashlib
import os
from typing import NamedTuple

from airflow_hpc_provider._core.model.units import MIB

#: From this size on, a file is sent and cached in pieces.
IN_PIECES = 4 * MIB
#: An input that is smaller is sent again, which costs no round trip, and read again, which is as quick as a look-up.
CACHED_FROM = 16 * 1024


class Fingerprint(NamedTuple):
    #: Empty if the file was so fresh that another write might not have changed it.
    stamp: str
    sha256: bytes
    #: It mentions ``HPC_JOB_INDEX``.
    indexed: bool
    #: The names of its pieces, if it is that large.
    pieces: tuple[str, ...] = ()


def stamp_of(status: os.stat_result) -> str:
    """No program can write to a file and keep its ctime."""
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def piece_name(data: bytes | memoryview) -> str:
    return f"{len(data)}-{hashlib.sha256(data).hexdigest()[:32]}"


def piece_size(name: str) -> int:
    return int(name.partition("-")[0])
