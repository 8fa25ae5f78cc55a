"""Reads local input files for their digests, and remembers those, so that a later run reads only what has changed."""

import contextlib
import hashlib
import io
import os
import sqlite3
import stat
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from airflow_hpc_provider._core.model import fingerprint
from airflow_hpc_provider._core.model.fingerprint import Fingerprint, piece_name, stamp_of
from airflow_hpc_provider._core.transports.locks import private_folder
from airflow_hpc_provider.exceptions import HpcError

INDEX = b"HPC_JOB_INDEX"
_REMEMBERED_FOR = 30 * 24 * 3600
_TABLE = "CREATE TABLE IF NOT EXISTS files (stamp PRIMARY KEY, path, sha256, is_indexed, pieces, read_at) WITHOUT ROWID"
# Without its memory, every file is only read again.
_NO_MEMORY = (sqlite3.Error, OSError, HpcError)


class Fingerprints:
    """For one thread at a time. What it has read is remembered once it is closed."""

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        self._new: list[tuple[object, ...]] = []

    def of(self, path: str) -> tuple[os.stat_result, Fingerprint]:
        # Only opening a file makes an NFS client ask for its present times. Opening a pipe must not wait.
        with io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
            began, status = time.time_ns(), os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise OSError("it is not a regular file")
            stamp, is_large = stamp_of(status), status.st_size >= fingerprint.CACHED_FROM
            if is_large and (known := self._recall(stamp, path)):
                return status, known
            # A second write within the file system's tick leaves the times as they are.
            tick = 50_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
            stamp = stamp if began - status.st_ctime_ns > tick else ""
            if status.st_size < fingerprint.IN_PIECES:
                data = file.readall()
                found = Fingerprint(stamp, hashlib.sha256(data).digest(), INDEX in data)
            else:
                found = _in_pieces(file, stamp)
        if is_large and stamp:
            row = (stamp, os.fsencode(path), found.sha256, found.indexed, " ".join(found.pieces), began // 10**9)
            self._new.append(row)
        return status, found

    def close(self) -> None:
        database, rows, self._database, self._new = self._database, self._new, None, []
        if database:
            with contextlib.suppress(*_NO_MEMORY), contextlib.closing(database), database:
                if rows:
                    database.execute("DELETE FROM files WHERE read_at < ?", [time.time() - _REMEMBERED_FOR])
                    database.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)", rows)

    def _recall(self, stamp: str, path: str) -> Fingerprint | None:
        try:
            if self._database is None:
                self._database = sqlite3.connect(private_folder() / "fingerprints.db", check_same_thread=False)
                self._database.execute(_TABLE)
            query = "SELECT sha256, is_indexed, pieces FROM files WHERE stamp = ? AND path = ?"
            row = self._database.execute(query, [stamp, os.fsencode(path)]).fetchone()
        except _NO_MEMORY:
            return None
        return Fingerprint(stamp, row[0], bool(row[1]), tuple(row[2].split())) if row else None


def _in_pieces(file: io.FileIO, stamp: str) -> Fingerprint:
    whole, indexed, names, longest = hashlib.sha256(), False, [], fingerprint.IN_PIECES * 3 // 4
    window, offset = bytearray(longest + len(INDEX)), 0
    with ThreadPoolExecutor(1) as beside:
        while size := os.preadv(file.fileno(), [window], offset):
            piece = memoryview(window)[: _cut(window, min(size, longest))]
            naming = beside.submit(piece_name, piece)
            whole.update(piece)
            indexed = indexed or window.find(INDEX, 0, min(size, len(piece) + len(INDEX))) >= 0
            names.append(naming.result())
            offset += len(piece)
    return Fingerprint(stamp, whole.digest(), indexed, tuple(names))


def _cut(window: bytearray, size: int) -> int:
    """A place that the bytes before it choose, so that the pieces after an insertion stay the same."""
    at = fingerprint.IN_PIECES // 2
    for _ in range(2048):
        if not (at := window.find(b"\n", at, size) + 1):
            break
        if zlib.crc32(window[at - 64 : at]) % 256 == 0:
            return at
    return size
