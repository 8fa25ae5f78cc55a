"""Files on Airflow's side: local paths, and URLs that whoever uses the engine knows how to open."""

import asyncio
import contextlib
import io
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from airflow_hpc_provider._core.model.manifest import InputFile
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
        except Exception as error:
            # Each object store has errors of its own.
            raise HpcError(f"Could not read the input {file.source}: {error}") from error
        if offset != file.size:
            raise HpcError(f"The input {file.source} changed while it was being sent. Run the task again.")

    @contextlib.contextmanager
    def writing(self, target: Any) -> Iterator[IO[bytes]]:
        """Write to ``target``, from ``path``, which appears only once it is whole."""
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{secrets.token_hex(6)}.part")
        try:
            with draft.open("wb") as file:
                yield file
            if isinstance(draft, Path):
                draft.replace(target)
            else:
                # ObjectStoragePath.move passes an argument that not every store takes.
                draft.fs.mv(draft.path, target.path)
        except BaseException:
            with contextlib.suppress(Exception):
                draft.unlink()
            raise


#: For a preview, which downloads nothing.
NO_STORAGE = Storage(Path(), Path)
