"""Files on Airflow's side: local paths, and URLs that whoever uses the engine knows how to open."""

import asyncio
import hashlib
import io
import re
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from airflow_hpc_provider._core.model.manifest import InputFile, digest_of
from airflow_hpc_provider._core.model.secrets import Vault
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

    def open(self, file: InputFile) -> IO[bytes]:
        source: IO[bytes]
        source = io.BytesIO(file.content or b"") if file.source is None else self.path(file.source).open("rb")
        return source

    async def chunks(self, file: InputFile, offset: int = 0) -> AsyncIterator[bytes]:
        """Exactly the bytes that the manifest counted, from ``offset`` on."""
        if file.source is None:
            yield (file.content or b"")[offset:]
            return
        try:
            with await asyncio.to_thread(self.open, file) as source:
                if offset:
                    source.seek(offset)
                while chunk := await asyncio.to_thread(source.read, CHUNK):
                    offset += len(chunk)
                    if offset > file.size:
                        break
                    yield chunk
            changed = offset != file.size or await asyncio.to_thread(self._has_changed, file)
        except Exception as error:
            # Each object store has errors of its own.
            raise HpcError(f"Could not read the input {file.source}: {error}") from error
        if changed:
            raise HpcError(f"The input {file.source} changed while it was being sent. Run the task again.")

    def _has_changed(self, file: InputFile) -> bool:
        """Since its digest was taken. A checkout renews the time of a file that has stayed the same."""
        path = self.path(str(file.source))
        if not isinstance(path, Path) or file.mtime_ns in (None, path.stat().st_mtime_ns):
            return False
        with path.open("rb") as source:
            return digest_of(hashlib.file_digest(source, "sha256").digest(), file.executable) != file.digest


#: For a preview, which downloads nothing.
NO_STORAGE = Storage(Path(), Path)
