"""Files on Airflow's side: local paths, and URLs that whoever uses the engine knows how to open."""

import asyncio
import contextlib
import hashlib
import io
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from airflow_hpc_provider._core.model.fingerprint import piece_name, piece_size, stamp_of
from airflow_hpc_provider._core.model.manifest import InputFile, digest_of
from airflow_hpc_provider._core.model.secrets import Vault
from airflow_hpc_provider._core.staging.relay import Relay, is_relayed
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

CHUNK = 1024**2

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


@dataclass(frozen=True)
class Storage:
    #: What relative paths start from.
    base: Path
    #: Gives an object with pathlib's methods.
    open_url: Callable[[str], Any]
    vault: Vault | None = None
    #: The identity of the stage in whose name files are delivered.
    sender: Mapping[str, Any] = field(default_factory=dict)
    #: For the files that are on a cluster.
    relay: Relay | None = None

    def path(self, location: str) -> Any:
        if not is_url(location):
            return self.base / Path(location).expanduser()
        try:
            path = self.open_url(location)
            _ = path.fs
        except Exception as error:
            raise InvalidStage(
                f"The object store of {location!r} cannot be opened: {error}. Install the Airflow provider for it, "
                "and name its connection as in s3://conn_id@bucket/key."
            ) from None
        return path

    def read(self, file: InputFile, offset: int = 0) -> Iterator[bytes]:
        """Exactly the bytes that the manifest counted, from ``offset`` on. It blocks."""
        if file.source is None:
            yield (file.content or b"")[offset:]
            return
        if self.relay and is_relayed(file.source):
            yield from self.relay.read(file, offset)
            return
        with _reading(file), self._open(file) as source:
            if offset:
                source.seek(offset)
            # The last chunk is held back, so that a file which has changed never arrives whole.
            chunk = source.read(min(file.size + 1, CHUNK))
            while (offset := offset + len(chunk)) <= file.size and (more := source.read(min(file.size + 1, CHUNK))):
                yield chunk
                chunk = more
            is_intact = offset == file.size and not self._has_changed(file, source)
        _require(is_intact, file)
        yield chunk

    def read_piece(self, file: InputFile, offset: int, name: str) -> bytes:
        size = piece_size(name)
        with _reading(file):
            if file.fingerprint:
                with self._open(file) as source:
                    data = os.pread(source.fileno(), size, offset)
                    is_intact = _has_its_stamp(file, source) or piece_name(data) == name
            else:
                path = self.path(str(file.source))
                data = path.fs.cat_file(path.path, start=offset, end=offset + size)
                is_intact = _is_same_object(file, path)
        _require(is_intact and len(data) == size, file)
        return data

    def _open(self, file: InputFile) -> IO[bytes]:
        source: IO[bytes] = io.FileIO(str(file.source)) if file.fingerprint else self.path(str(file.source)).open("rb")
        return source

    def _has_changed(self, file: InputFile, source: IO[bytes]) -> bool:
        """Since its digest was taken. A checkout renews the time of a file that has stayed the same."""
        if file.mtime_ns is None or _has_its_stamp(file, source):
            return False
        if is_url(str(file.source)):
            return not _is_same_object(file, self.path(str(file.source)))
        with io.FileIO(str(file.source)) as again:
            if file.fingerprint is None and os.fstat(again.fileno()).st_mtime_ns == file.mtime_ns:
                return False
            return digest_of(hashlib.file_digest(again, "sha256").digest(), file.executable) != file.digest


def time_of_object(status: Any) -> int | None:
    seconds = status.st_mtime.timestamp() if isinstance(status.st_mtime, datetime) else status.st_mtime
    return int((seconds or 0) * 10**9) or None


async def in_thread(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Reads ahead, and joins small chunks, since each turn of a thread costs as much as reading a small file."""

    def take() -> list[bytes]:
        taken: list[bytes] = []
        size = 0
        for chunk in chunks:
            if len(chunk) >= CHUNK:
                return [b"".join(taken), chunk] if size else [chunk]
            taken.append(chunk)
            if (size := size + len(chunk)) >= CHUNK:
                break
        return [b"".join(taken)] if size else []

    loop = asyncio.get_running_loop()
    ahead = loop.run_in_executor(None, take)
    try:
        while taken := await ahead:
            ahead = loop.run_in_executor(None, take)
            for chunk in taken:
                yield chunk
    finally:
        ahead.cancel()


def _has_its_stamp(file: InputFile, source: IO[bytes]) -> bool:
    return file.fingerprint is not None and file.fingerprint.stamp == stamp_of(os.fstat(source.fileno()))


def _is_same_object(file: InputFile, path: Any) -> bool:
    path.fs.invalidate_cache(path.path)
    status = path.stat()
    # A store's listing may have fractions of a second that its answer for one object lacks.
    return status.st_size == file.size and abs((time_of_object(status) or 0) - (file.mtime_ns or 0)) < 10**9


def _require(is_intact: bool, file: InputFile) -> None:
    if not is_intact:
        raise HpcError(f"The input {file.source} changed while it was being sent. Run the task again.")


@contextlib.contextmanager
def _reading(file: InputFile) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Each object store has errors of its own.
        raise HpcError(f"Could not read the input {file.source}: {error}") from error


#: For a preview, which downloads nothing.
NO_STORAGE = Storage(Path(), Path)
