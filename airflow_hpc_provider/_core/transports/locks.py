"""Locks that all of this user's processes on this machine share. A process that dies lets go of its own."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import stat
from collections.abc import AsyncIterator
from pathlib import Path

import filelock

from airflow_hpc_provider.exceptions import HpcError


def private_folder() -> Path:
    # Not TMPDIR, which can differ between workers, and can be too long for the path of a socket.
    folder = Path(f"/tmp/airflow-hpc-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise HpcError(f"{folder} must be a folder that only this user can open. Remove it, and it is made anew.")
    return folder


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=12).hexdigest()


def write_whole(path: Path, text: str) -> None:
    draft = path.with_suffix(f".{secrets.token_hex(4)}")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(path)


@contextlib.asynccontextmanager
async def one_of(count: int, stem: Path) -> AsyncIterator[None]:
    """Wait until fewer than ``count`` holders have the lock called ``stem``, and hold it too."""
    while True:
        for number in range(count):
            try:
                held = filelock.FileLock(f"{stem}.{number}", mode=0o600).acquire(blocking=False)
            except filelock.Timeout:
                continue
            with held:
                yield
            return
        await asyncio.sleep(0.05)
