"""Finds and digests a job's input files. Each is read once, however many jobs name it."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from airflow_hpc_provider._core.model.manifest import Bundle, InputFile
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.staging.storage import Storage, is_url
from airflow_hpc_provider.exceptions import InvalidStage

INDEX = b"HPC_JOB_INDEX"
_CHUNK = 1024**2
_MAGIC = re.compile(r"[*?\[]")
# Left out of a source_dir, together with whatever begins with a dot.
_NOT_SOURCE = frozenset({"__pycache__", "node_modules", "venv"})


def digest_of(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def bundle_of(files: Iterable[InputFile]) -> Bundle:
    ordered = tuple(sorted(files, key=lambda file: file.path))
    return Bundle(digest_of(*((file.path, file.digest) for file in ordered)), ordered)


class Inputs:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._bundles: dict[InputSpec | str, Bundle] = {}
        self._facts: dict[str, tuple[str, int, bool, bool]] = {}
        #: The digests of the files and bundles that mention ``INDEX``.
        self.indexed: set[str] = set()

    def bundle(self, spec: InputSpec) -> Bundle:
        if spec not in self._bundles:
            self._bundles[spec] = self._bundle_of(self._files(spec))
        return self._bundles[spec]

    def source_dir(self, location: str) -> Bundle:
        if location not in self._bundles:
            folder = self._storage.path(location)
            files = [self._file(path, name) for path, name in _walk(folder, source=True)] if folder.is_dir() else []
            if not files:
                raise InvalidStage(f"source_dir {folder} is not a folder with files in it. Check the path.")
            self._bundles[location] = self._bundle_of(files)
        return self._bundles[location]

    def matches(self, location: str, what: str) -> tuple[list[Any], bool]:
        """What a path, URL or glob names, and whether it was a glob."""
        path = self._storage.path(location)
        if path.exists():
            return [path], False
        found: list[Any] = []
        if magic := _MAGIC.search(location):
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

    def _bundle_of(self, files: Iterable[InputFile]) -> Bundle:
        bundle = bundle_of(files)
        if any(file.digest in self.indexed or INDEX in (file.content or b"") for file in bundle.files):
            self.indexed.add(bundle.digest)
        return bundle

    def _files(self, spec: InputSpec) -> Iterator[InputFile]:
        if spec.source is None:
            content = (spec.text or "").encode(errors="surrogateescape")
            yield InputFile(str(spec.path), digest_of(content), len(content), content=content)
            return
        found, globbed = self.matches(spec.source, "input")
        # What a glob finds keeps its path below the glob's last fixed folder.
        fixed = (
            spec.source[: spec.source.rfind("/", 0, magic.start()) + 1] if (magic := _MAGIC.search(spec.source)) else ""
        )
        start = str(self._storage.path(fixed or ".")).rstrip("/") + "/"
        placed: dict[str, Any] = {}
        for match in found:
            if globbed:
                target = PurePosixPath(spec.path or ".", str(match).removeprefix(start))
            elif spec.path in (None, ".") and not (spec.path and match.is_dir()):
                target = PurePosixPath(match.resolve().name if match.name in ("", "..") else match.name)
            else:
                target = PurePosixPath(str(spec.path))
            if target.is_absolute() or ".." in target.parts:
                raise InvalidStage(f"The input {spec.source!r} would land outside the job's folder. Simplify the glob.")
            inside = _walk(match) if match.is_dir() else [(match, ".")]
            placed.update((str(target / name), path) for path, name in inside)
        yield from (self._file(path, name) for name, path in placed.items())

    def _file(self, path: Any, name: str) -> InputFile:
        source = str(path)
        if source not in self._facts:
            try:
                self._facts[source] = _facts(path)
            except OSError as error:
                raise InvalidStage(f"The input {source} cannot be read: {error}. Check that it is a file.") from None
        digest, size, executable, indexed = self._facts[source]
        if indexed:
            self.indexed.add(digest)
        return InputFile(name, digest, size, executable, source)


def _facts(path: Any) -> tuple[str, int, bool, bool]:
    """A file's digest and size, whether it is executable, and whether it mentions ``INDEX``."""
    status = path.stat()
    if not isinstance(path, Path):
        # An object store knows when an object has changed, which spares downloading twice what is too big for code.
        indexed = status.st_size <= _CHUNK and INDEX in path.read_bytes()
        return digest_of(str(path), path.fs.ukey(path.path)), int(status.st_size), False, indexed
    if not path.is_file():
        raise OSError("it is not a regular file")
    executable = bool(status.st_mode & 0o100)
    content, indexed, edge = hashlib.sha256(), False, b""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            content.update(chunk)
            indexed, edge = indexed or INDEX in edge + chunk, chunk[-len(INDEX) :]
    return digest_of(content.digest(), executable), status.st_size, executable, indexed


def _walk(folder: Any, *, source: bool = False, above: tuple[Path, ...] = ()) -> Iterator[tuple[Any, str]]:
    """Each file below ``folder`` and its relative path. Links are followed, but not in circles."""
    if isinstance(folder, Path):
        if folder.resolve() in above:
            return
        above = (*above, folder.resolve())
    for child in folder.iterdir():
        if source and (child.name.startswith(".") or child.name in _NOT_SOURCE):
            continue
        if child.is_dir():
            yield from ((path, f"{child.name}/{name}") for path, name in _walk(child, source=source, above=above))
        else:
            yield child, child.name
