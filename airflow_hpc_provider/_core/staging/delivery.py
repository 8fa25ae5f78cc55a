"""Puts a job's outputs into a ``download_to``, and damages nothing that is there.

For each job's folder the target has records, one for each job that has delivered into it. A job writes its own, then
reads the others, and goes on only if none has its files. That needs no lock, which an object store could not give.
"""

import contextlib
import errno
import filecmp
import hashlib
import itertools
import os
import random
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, Field, ValidationError

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.manifest import digest_of
from airflow_hpc_provider.exceptions import HpcError

RECORDS = ".airflow-hpc"
# In bytes, on nearly every file system.
_LONGEST_NAME = 255
_TRIES = 8


class _Record(BaseModel):
    #: The DAG, task and job; for a hook, the stage's name and the job's.
    owner: list[str]
    run_id: str | None = None
    map_index: int | None = None
    #: The submission that made the files, and the size and time with which each arrived.
    token: str = ""
    files: dict[str, tuple[int, int | None]] = Field(default_factory=dict)
    folders: list[str] = Field(default_factory=list)
    #: Those that it is about to put in place.
    coming: list[str] = Field(default_factory=list)

    def is_same_job(self, other: "_Record") -> bool:
        return self.owner == other.owner and (self.run_id != other.run_id or self.map_index == other.map_index)

    @property
    def title(self) -> str:
        *where, job = self.owner
        index = f" (map index {self.map_index})" if (self.map_index or 0) >= 0 and self.map_index is not None else ""
        return f"job {job!r} of {'task' if len(where) > 1 else 'stage'} {'.'.join(where)!r}{index}"


@dataclass(slots=True)
class _Arrival:
    draft: Any
    overwrites: bool


class Taken(HpcError):
    """Another job has delivered that file."""


class Delivery:
    """Of one job's files to one target. Nothing shows there before ``finish``. Its methods block."""

    def __init__(self, target: Any, sender: Mapping[str, Any], job: str, token: str, *, failed: bool) -> None:
        self._target, self._job = target, job
        self._aim(failed)
        where = [sender["dag_id"], sender["task_id"]] if "dag_id" in sender else [sender.get("stage_name", "")]
        self._own = _Record(
            owner=[*where, job], run_id=sender.get("run_id"), map_index=sender.get("map_index"), token=token
        )
        self._name = f"{digest_of(self._own.owner, self._own.run_id, self._own.map_index)}.json"
        self._arrivals: dict[str, _Arrival] = {}
        self._folders: dict[str, tuple[int, int]] = {}
        self._renewed: set[str] = set()

    def _aim(self, failed: bool) -> None:
        name = _shortened(_folder_name(self._job) + (".failed" if failed else ""))
        self._folder, self._records = self._target / name, self._target / RECORDS / name

    def place_of(self, path: str) -> Any:
        return self._folder / "/".join(map(_shortened, path.split("/")))

    def has_brought(self, sizes: Mapping[str, int]) -> bool:
        """Whether an earlier collection's files are still there. The first releases kept no records."""
        records = self._read()
        return all(_size(self.place_of(path)) == size for path, size in sizes.items()) and (
            not records
            or any(each.token == self._own.token and sizes.keys() <= each.files.keys() for each in records.values())
        )

    @contextlib.contextmanager
    def writing(self, path: str, mode: int | None, mtime_ns: int | None, *, overwrites: bool) -> Iterator[IO[bytes]]:
        self._records.mkdir(parents=True, exist_ok=True)
        draft = self._records / f".{secrets.token_hex(6)}.part"
        self._arrivals[path] = _Arrival(draft, overwrites)
        if isinstance(draft, Path) and mode is not None:
            # Nobody else may open it meanwhile, if that is how it was.
            draft.touch(mode | 0o600)
        with draft.open("wb") as file:
            yield file
        if isinstance(draft, Path) and mode is not None and mtime_ns is not None:
            _settle(draft, mode, mtime_ns)

    def add_folder(self, path: str, mode: int, mtime_ns: int) -> None:
        self._folders[path] = mode, mtime_ns

    def renew(self, output: str) -> None:
        """If that output is a folder, what the job has delivered into it before, and no longer has, is to go."""
        self._renewed.add(output)

    def finish(self, *, failed: bool) -> None:
        """A file that could not be read may have failed the job by now."""
        self._aim(failed)
        self._records.mkdir(parents=True, exist_ok=True)
        records = self._claim()
        own = {name: each for name, each in records.items() if self._own.is_same_job(each)}
        known = {path: stamp for each in own.values() for path, stamp in each.files.items()}
        theirs = {path for name, each in records.items() if name not in own for path in each.files}
        folders = {path for each in own.values() for path in each.folders} - self._folders.keys()
        for path in [path for path in known if path not in self._arrivals and self._is_renewed(path)]:
            if known.pop(path) == _stamp(place := self.place_of(path)):
                _remove(place)
        for path in sorted(filter(self._is_renewed, folders), reverse=True):
            folders.remove(path)
            if isinstance(place := self.place_of(path), Path):
                with contextlib.suppress(OSError):
                    place.rmdir()
        for path, arrival in self._arrivals.items():
            place = self.place_of(path)
            self._make_folder(place.parent)
            if (stamp := _stamp(place)) and stamp != known.get(path) and not (path in theirs and arrival.overwrites):
                _back_up(place, unless_same_as=arrival.draft)
            _move(arrival.draft, place)
            known[path] = _stamp(place) or (0, None)
        for path in sorted(self._folders, reverse=True):
            self._make_folder(place := self.place_of(path))
            if isinstance(place, Path):
                _settle(place, self._folders[path][0] | 0o700, self._folders[path][1])
        done = {"files": known, "folders": sorted(folders | self._folders.keys())}
        self._write(self._name, self._own.model_copy(update=done))
        for name, each in records.items():
            if name in own and name != self._name:
                self._records.joinpath(name).unlink(missing_ok=True)
            elif name not in own and not each.files.keys().isdisjoint(self._arrivals):
                left = {path: stamp for path, stamp in each.files.items() if path not in self._arrivals}
                self._write(name, each.model_copy(update={"files": left}))
        self._arrivals = {}

    def discard(self) -> None:
        for arrival in self._arrivals.values():
            with contextlib.suppress(Exception):
                arrival.draft.unlink()

    def _is_renewed(self, path: str) -> bool:
        return any(folder in self._renewed or folder in self._folders for folder in globs.above(path))

    def _claim(self) -> dict[str, _Record]:
        """The records, once no other job stands in the way. Two that come at the same moment both step back."""
        before = self._read().get(self._name)
        wanted = {path for path, arrival in self._arrivals.items() if not arrival.overwrites}
        for turn in itertools.count(1):
            self._write(self._name, (before or self._own).model_copy(update={"coming": list(self._arrivals)}))
            records = self._read()
            others = [each for each in records.values() if not self._own.is_same_job(each)]
            held = [(path, e) for e in others for path in wanted & e.files.keys() if _stamp(self.place_of(path))]
            coming = [(path, each) for each in others for path in wanted.intersection(each.coming)]
            if not held and not coming:
                return records
            if before:
                self._write(self._name, before.model_copy(update={"coming": []}))
            else:
                self._records.joinpath(self._name).unlink(missing_ok=True)
            if held or turn == _TRIES:
                break
            time.sleep(random.uniform(0, 0.02 * 2**turn))
        path, other = min(held or coming, key=lambda pair: pair[0])
        raise Taken(
            f"{self.place_of(path)} belongs to {other.title}. Give the jobs different names or another download_to; "
            'or, to replace that file, give the output "overwrite": True'
        )

    def _make_folder(self, folder: Any) -> None:
        if not folder.is_dir():
            for each in (folder, *folder.parents) if isinstance(folder, Path) else ():
                if each.is_file() and each.is_relative_to(self._folder):
                    _back_up(each)
            folder.mkdir(parents=True, exist_ok=True)

    def _read(self) -> dict[str, _Record]:
        records = {}
        if not isinstance(self._records, Path):
            self._records.fs.invalidate_cache()
        for file in self._records.iterdir() if self._records.is_dir() else ():
            # Its job has just stepped back; or it has been edited, and its files count as nobody's.
            with contextlib.suppress(FileNotFoundError, ValidationError):
                if file.name.endswith(".json"):
                    records[file.name] = _Record.model_validate_json(file.read_bytes())
        return records

    def _write(self, name: str, record: _Record) -> None:
        draft = self._records / f".{secrets.token_hex(6)}.part"
        draft.write_bytes(record.model_dump_json(exclude_defaults=True).encode())
        _move(draft, self._records / name)


def _settle(path: Path, mode: int, mtime_ns: int) -> None:
    # A share of another system, or a folder of a colleague's, may allow neither.
    with contextlib.suppress(PermissionError):
        os.utime(path, ns=(mtime_ns, mtime_ns))
        path.chmod(mode)


def _stamp(place: Any) -> tuple[int, int | None] | None:
    """Changes if somebody edits the file. None if there is none."""
    try:
        status = place.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return int(status.st_size), status.st_mtime_ns if isinstance(place, Path) else None


def _size(place: Any) -> int | None:
    return stamp[0] if (stamp := _stamp(place)) else None


def _back_up(place: Any, unless_same_as: Any = None) -> None:
    if isinstance(unless_same_as, Path) and filecmp.cmp(place, unless_same_as, shallow=False):
        return
    names = (place.with_name(f"{_shortened(place.name, _LONGEST_NAME - 10)}.~{n}~") for n in itertools.count(1))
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


def job_folder(name: str) -> str:
    """The name of the folder for a job's files, which cannot lead out of the one that it is in."""
    return _shortened(_folder_name(name))


def _folder_name(name: str) -> str:
    name = name.replace("%", "%25").replace("/", "%2F")
    return name.replace(".", "%2E") if name in (".", "..", RECORDS) else name


def _shortened(name: str, limit: int = _LONGEST_NAME) -> str:
    """A name that is too long for a file system keeps its beginning, and ends in a digest of the whole."""
    if len(data := name.encode()) <= limit:
        return name
    return f"{data[: limit - 17].decode(errors='ignore')}-{hashlib.sha256(data).hexdigest()[:16]}"
