"""Finds and digests a job's input files. Each is read once, however many jobs name it."""

import glob
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

from airflow_hpc_provider._core.model.globs import MAGIC
from airflow_hpc_provider._core.model.manifest import Bundle, InputFile, InputFolder, digest_of
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.staging.delivery import RECORDS
from airflow_hpc_provider._core.staging.storage import Storage, is_url
from airflow_hpc_provider.exceptions import InvalidStage

INDEX = b"HPC_JOB_INDEX"
_CHUNK = 1024**2
# Left out of a source_dir, together with whatever begins with a dot.
_NOT_SOURCE = frozenset({"__pycache__", "node_modules", "venv"})


def bundle_of(files: Iterable[InputFile], folders: Iterable[InputFolder] = (), mode: str | None = None) -> Bundle:
    ordered, held = tuple(sorted(files, key=lambda file: file.path)), tuple(sorted(folders, key=lambda each: each.path))
    traits = [(file.mode, file.mtime_ns) for file in ordered if file.source]
    variant = digest_of(traits, held)[:8] if traits or held else ""
    return Bundle(digest_of(*((file.path, file.digest) for file in ordered)), ordered, held, variant=variant, mode=mode)


def empty_folders(bundle: Bundle) -> list[str]:
    if not bundle.folders:
        return []
    filled = {each.path.rpartition("/")[0] for each in bundle.files} | {
        e.path.rpartition("/")[0] for e in bundle.folders
    }
    return [each.path for each in bundle.folders if each.path not in filled]


class Inputs:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._bundles: dict[InputSpec | str, Bundle] = {}
        self._facts: dict[str, tuple[InputFile, bool]] = {}
        #: The digests of the files and bundles that mention ``INDEX``.
        self.indexed: set[str] = set()

    def bundle(self, spec: InputSpec) -> Bundle:
        if spec not in self._bundles:
            self._bundles[spec] = self._bundle_of(list(self._members(spec)), spec.mode)
        return self._bundles[spec]

    def source_dir(self, location: str) -> Bundle:
        if location not in self._bundles:
            folder = self._storage.path(location)
            inside = _walk(folder, source=True) if folder.is_dir() else ()
            if not (files := [self._file(path, name) for path, name, is_folder in inside if not is_folder]):
                raise InvalidStage(f"source_dir {folder} is not a folder with files in it. Check the path.")
            self._bundles[location] = self._bundle_of(files)
        return self._bundles[location]

    def matches(self, location: str, what: str) -> tuple[list[Any], bool]:
        """What a path, URL or glob names, and whether it was a glob."""
        path = self._storage.path(location)
        if path.exists():
            return [path], False
        found: list[Any] = []
        if magic := MAGIC.search(location):
            if is_url(location):
                cut = location.rfind("/", 0, magic.start()) + 1
                found = list(self._storage.path(location[:cut]).glob(location[cut:]))
            else:
                base = self._storage.base
                names = glob.glob(os.path.expanduser(location), root_dir=base, recursive=True)  # noqa: PTH111, PTH207
                found = [base / name for name in names]
        if not found:
            start = "" if is_url(location) else f" A relative path starts from {self._storage.base}."
            raise InvalidStage(f"No file matches the {what} {location!r}.{start}")
        return sorted(found, key=str), True

    def _bundle_of(self, members: Sequence[InputFile | InputFolder], mode: str | None = None) -> Bundle:
        files = (each for each in members if isinstance(each, InputFile))
        bundle = bundle_of(files, (each for each in members if isinstance(each, InputFolder)), mode)
        if any(file.digest in self.indexed or INDEX in (file.content or b"") for file in bundle.files):
            self.indexed.add(bundle.digest)
        return bundle

    def _members(self, spec: InputSpec) -> Iterator[InputFile | InputFolder]:
        if spec.source is None:
            content = (spec.text or "").encode(errors="surrogateescape")
            yield InputFile(str(spec.path), digest_of(content), len(content), content=content)
            return
        found, globbed = self.matches(spec.source, "input")
        # What a glob finds keeps its path below the glob's last fixed folder.
        fixed = (
            spec.source[: spec.source.rfind("/", 0, magic.start()) + 1] if (magic := MAGIC.search(spec.source)) else ""
        )
        start = str(self._storage.path(fixed or ".")).rstrip("/") + "/"
        placed: dict[str, tuple[Any, bool]] = {}
        for match in found:
            if globbed:
                target = PurePosixPath(spec.path or ".", str(match).removeprefix(start))
            elif spec.path in (None, ".") and not (spec.path and match.is_dir()):
                target = PurePosixPath(match.resolve().name if match.name in ("", "..") else match.name)
            else:
                target = PurePosixPath(str(spec.path))
            if target.is_absolute() or ".." in target.parts:
                raise InvalidStage(f"The input {spec.source!r} would land outside the job's folder. Simplify the glob.")
            inside = [(match, ".", True), *_walk(match)] if match.is_dir() else [(match, ".", False)]
            placed.update((str(target / name), (path, is_folder)) for path, name, is_folder in inside)
        placed.pop(".", None)
        yield from (
            _folder(path, name) if is_folder else self._file(path, name) for name, (path, is_folder) in placed.items()
        )

    def _file(self, path: Any, name: str) -> InputFile:
        source = str(path)
        if source not in self._facts:
            try:
                self._facts[source] = _facts(path)
            except OSError as error:
                raise InvalidStage(f"The input {source} cannot be read: {error}. Check that it is a file.") from None
        file, indexed = self._facts[source]
        if indexed:
            self.indexed.add(file.digest)
        return replace(file, path=name)


def _facts(path: Any) -> tuple[InputFile, bool]:
    """A file that has no path yet, and whether it mentions ``INDEX``."""
    status = path.stat()
    if not isinstance(path, Path):
        # An object store knows when an object has changed, which spares downloading twice what is too big for code.
        indexed = status.st_size <= _CHUNK and INDEX in path.read_bytes()
        seconds = status.st_mtime.timestamp() if isinstance(status.st_mtime, datetime) else status.st_mtime
        digest, mtime_ns = digest_of(str(path), path.fs.ukey(path.path)), int((seconds or 0) * 10**9) or None
        return InputFile("", digest, int(status.st_size), False, str(path), mtime_ns=mtime_ns), indexed
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    executable = bool(status.st_mode & 0o100)
    content, indexed, edge = hashlib.sha256(), False, b""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            content.update(chunk)
            indexed, edge = indexed or INDEX in edge + chunk, chunk[-len(INDEX) :]
    # Airflow may read it as one of a group, but the job will be its owner.
    digest, mode = digest_of(content.digest(), executable), status.st_mode & 0o777 | 0o400
    return InputFile("", digest, status.st_size, executable, str(path), None, mode, status.st_mtime_ns), indexed


def _folder(path: Any, name: str) -> InputFolder:
    status = path.stat() if isinstance(path, Path) else None
    return InputFolder(name, status.st_mode & 0o777, status.st_mtime_ns) if status else InputFolder(name)


def _walk(folder: Any, *, source: bool = False, above: tuple[Path, ...] = ()) -> Iterator[tuple[Any, str, bool]]:
    """All in ``folder``, its relative path, and whether it is a folder. Links are followed, but not in circles."""
    if isinstance(folder, Path):
        above = (*above, folder.resolve())
    for child in folder.iterdir():
        if source and (child.name.startswith(".") or child.name in _NOT_SOURCE):
            continue
        if not child.is_dir():
            yield child, child.name, False
        elif child.name != RECORDS and not (isinstance(child, Path) and child.resolve() in above):
            yield child, child.name, True
            yield from (
                (path, f"{child.name}/{name}", kind) for path, name, kind in _walk(child, source=source, above=above)
            )
