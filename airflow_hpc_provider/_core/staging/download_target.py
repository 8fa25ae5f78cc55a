"""A ``download_to``: a folder on the worker, or in an object store."""

import asyncio
import contextlib
import errno
import filecmp
import itertools
import os
import posixpath
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from airflow_hpc_provider._core.staging.delivery import Changes, Key, Stamp
from airflow_hpc_provider._core.staging.destinations import LONGEST_NAME, RECORDS, shortened


class DownloadTarget:
    setting = "download_to"

    def __init__(self, folder: Any) -> None:
        self._folder, self._records = folder, folder / RECORDS
        self._drafts: list[Any] = []

    def locate(self, path: str) -> str:
        return str(self._folder / path)

    def new_draft(self) -> Any:
        self._drafts.append(self._records / f".{secrets.token_hex(6)}.part")
        return self._drafts[-1]

    @contextlib.contextmanager
    def writing(self, draft: Any, mode: int | None, mtime_ns: int | None) -> Iterator[IO[bytes]]:
        """It blocks."""
        self._records.mkdir(parents=True, exist_ok=True)
        if isinstance(draft, Path) and mode is not None:
            # A private file must be private while it is being written, too.
            draft.touch(mode | 0o600)
        with draft.open("wb") as file:
            yield file
        if isinstance(draft, Path) and mode is not None and mtime_ns is not None:
            _settle(draft, mode, mtime_ns)

    def discard(self, moved: Collection[Any] = ()) -> None:
        for draft in set(self._drafts).difference(moved):
            with contextlib.suppress(Exception):
                draft.unlink()

    async def read(self, anchors: Collection[str]) -> Mapping[Key, bytes]:
        return dict(await asyncio.to_thread(list, self._read(anchors)))

    async def write(self, records: Mapping[Key, bytes | None]) -> None:
        await asyncio.to_thread(self._write, records)

    async def stamps(self, paths: Collection[str]) -> Mapping[str, Stamp]:
        stamps = ((path, stamp) for path in paths if path != "." and (stamp := _stamp(self._folder / path)))
        return dict(await asyncio.to_thread(list, stamps))

    async def apply(self, changes: Sequence[Changes]) -> Sequence[str | None]:
        return await asyncio.to_thread(list, map(self._tried, changes))

    def _shelf(self, anchor: str) -> Any:
        return self._records if anchor == "." else self._records / anchor

    def _read(self, anchors: Collection[str]) -> Iterator[tuple[Key, bytes]]:
        if not isinstance(self._records, Path):
            self._records.fs.invalidate_cache()
        unread = ["."] if self._records.is_dir() else []
        while unread:
            for file in self._shelf(anchor := unread.pop()).iterdir():
                if (below := posixpath.normpath(f"{anchor}/{file.name}")) in anchors:
                    unread.append(below)
                elif file.name.startswith("by-") and file.name.endswith(".json"):
                    # The record's job may have just withdrawn it.
                    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                        yield (anchor, file.name), file.read_bytes()

    def _write(self, records: Mapping[Key, bytes | None]) -> None:
        for (anchor, name), text in records.items():
            if text is None:
                with contextlib.suppress(FileNotFoundError):
                    _remove(self._shelf(anchor) / name)
                continue
            self._shelf(anchor).mkdir(parents=True, exist_ok=True)
            (draft := self.new_draft()).write_bytes(text)
            _move(draft, self._shelf(anchor) / name)
            self._drafts.pop()

    def _tried(self, changes: Changes) -> str | None:
        try:
            self._apply(changes)
        except Exception as error:
            # Each object store has errors of its own.
            return str(error)
        return None

    def _apply(self, changes: Changes) -> None:
        for path in changes.removed:
            _remove(self._folder / path)
        for path in changes.emptied if isinstance(self._folder, Path) else ():
            with contextlib.suppress(OSError):
                (self._folder / path).rmdir()
        for path, draft in changes.drafts.items():
            self._make_folder((place := self._folder / path).parent)
            if path in changes.backed_up and place.exists():
                _back_up(place, unless_same_as=draft)
            _move(draft, place)
        for folder in changes.folders:
            self._make_folder(place := self._folder / folder.place.path)
            if isinstance(place, Path):
                _settle(place, folder.mode | 0o700, folder.mtime_ns)

    def _make_folder(self, folder: Any) -> None:
        if not folder.is_dir():
            for each in (folder, *folder.parents) if isinstance(folder, Path) else ():
                if each.is_file() and self._folder in each.parents:
                    _back_up(each)
            folder.mkdir(parents=True, exist_ok=True)


def _settle(path: Path, mode: int, mtime_ns: int) -> None:
    # A share of another system, or a folder of a colleague's, may allow neither.
    with contextlib.suppress(PermissionError):
        os.utime(path, ns=(mtime_ns, mtime_ns))
        path.chmod(mode)


def _stamp(place: Any) -> Stamp | None:
    try:
        status = place.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return int(status.st_size), status.st_mtime_ns if isinstance(place, Path) else None


def _back_up(place: Any, unless_same_as: Any = None) -> None:
    if isinstance(unless_same_as, Path) and filecmp.cmp(place, unless_same_as, shallow=False):
        return
    names = (place.with_name(f"{shortened(place.name, LONGEST_NAME - 10)}.~{n}~") for n in itertools.count(1))
    backup = next(name for name in names if not name.exists())
    if isinstance(place, Path):
        place.rename(backup)
    else:
        with place.open("rb") as source, backup.open("wb") as copy:
            shutil.copyfileobj(source, copy)


def _remove(place: Any) -> None:
    # A store's unlink, like its mv, would take a name with brackets for a glob.
    place.unlink() if isinstance(place, Path) else place.fs.rm_file(place.path)


def _move(source: Any, target: Any) -> None:
    if not isinstance(source, Path):
        # ObjectStoragePath.move passes an argument that not every store takes.
        source.fs.mv(source.path, target.path)
        return
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The job's folder is a link to another file system.
        Path(shutil.move(source, target.with_name(source.name))).replace(target)
