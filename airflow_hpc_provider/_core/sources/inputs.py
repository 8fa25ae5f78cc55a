"""Finds and digests a job's input files. Each is read once, however many jobs name it."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from airflow_hpc_provider._core.model.exclusion import Exclusion
from airflow_hpc_provider._core.model.globs import MAGIC
from airflow_hpc_provider._core.model.manifest import Bundle, InputFile, InputFolder, digest_of
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.sources.fingerprints import INDEX, Fingerprints
from airflow_hpc_provider._core.staging.destinations import RECORDS
from airflow_hpc_provider._core.staging.storage import Storage, is_url, time_of_object
from airflow_hpc_provider.exceptions import InvalidStage

_LARGEST_CODE = 1024**2
_NOT_SOURCE = Exclusion([".*", "__pycache__", "node_modules", "venv"])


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
        self._storage, self._base = storage, str(storage.base)
        self._bundles: dict[InputSpec | str, Bundle] = {}
        self._files: dict[str, InputFile] = {}
        self._fingerprints = Fingerprints()
        self._stores: set[int] = set()
        #: The digests of the files and bundles that mention ``INDEX``.
        self.indexed: set[str] = set()

    def remember(self) -> None:
        """Spare later runs the reading of the files that have been read so far."""
        self._fingerprints.close()

    def bundle(self, spec: InputSpec) -> Bundle:
        if spec not in self._bundles:
            self._bundles[spec] = self._bundle_of(list(self._members(spec)), spec.mode)
        return self._bundles[spec]

    def source_dir(self, location: str) -> Bundle:
        if location not in self._bundles:
            folder = self._storage.path(location)
            inside = _walk(_plain(folder), _NOT_SOURCE) if folder.is_dir() else ()
            if not (files := [self._file(path, name) for path, name, is_folder in inside if not is_folder]):
                raise InvalidStage(f"source_dir {folder} is not a folder with files in it. Check the path.")
            self._bundles[location] = self._bundle_of(files)
        return self._bundles[location]

    def matches(self, location: str, what: str) -> tuple[list[Any], bool]:
        """What a path, URL or glob names, and whether it was a glob."""
        path = self._storage.path(location)
        if is_url(location) and id(path.fs) not in self._stores:
            # A store remembers its listings for as long as the process lives, and an old one would name old content.
            self._stores.add(id(path.fs))
            path.fs.invalidate_cache()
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
        # A stage may have one for each job, for which pathlib would take longer than all the rest.
        if _is_plain_file(source := os.path.join(self._base, spec.source)):  # noqa: PTH118
            yield self._file(source, source.rpartition("/")[2] if spec.path in (None, ".") else str(spec.path))
            return
        exclusion, found, globbed = Exclusion(spec.exclude), *self.matches(spec.source, "input")
        start = ""
        if globbed and (magic := MAGIC.search(spec.source)):
            # What a glob finds keeps its path below the glob's last fixed folder.
            fixed = spec.source[: spec.source.rfind("/", 0, magic.start()) + 1]
            start = str(self._storage.path(fixed or ".")).rstrip("/") + "/"
        placed: dict[str, tuple[Any, bool]] = {}
        for match in found:
            is_folder, below = match.is_dir(), f"{match}/".removeprefix(start)[:-1] if globbed else ""
            if globbed:
                if below and exclusion.covers(below, is_folder=is_folder):
                    continue
                target = str(PurePosixPath(spec.path or ".", below))
            elif spec.path in (None, ".") and not (spec.path and is_folder):
                target = match.resolve().name if match.name in ("", "..") else match.name
            else:
                target = str(spec.path)
            if target.startswith("/") or ".." in target.split("/"):
                raise InvalidStage(f"The input {spec.source!r} would land outside the job's folder. Simplify the glob.")
            placed[target] = _plain(match), is_folder
            for path, name, kind in _walk(_plain(match), exclusion, below and f"{below}/") if is_folder else ():
                placed[name if target in ("", ".") else f"{target}/{name}"] = path, kind
        if not placed:
            raise InvalidStage(f"exclude leaves nothing of the input {spec.source!r}. Check its globs.")
        for name, (path, is_folder) in placed.items():
            if name not in ("", "."):
                yield _folder(path, name) if is_folder else self._file(path, name)

    def _file(self, path: Any, name: str) -> InputFile:
        source = str(path)
        if source not in self._files:
            try:
                file, indexed = self._local(source, name) if isinstance(path, str) else _object(path, name)
            except OSError as error:
                raise InvalidStage(f"The input {source} cannot be read: {error}. Check that it is a file.") from None
            self._files[source] = file
            if indexed:
                self.indexed.add(file.digest)
        file = self._files[source]
        return file if file.path == name else replace(file, path=name)

    def _local(self, path: str, name: str) -> tuple[InputFile, bool]:
        """The file, and whether it mentions ``INDEX``."""
        status, found = self._fingerprints.of(path)
        # Airflow may read it as one of a group, but the job will be its owner.
        executable, mode = bool(status.st_mode & 0o100), status.st_mode & 0o777 | 0o400
        digest = digest_of(found.sha256, executable)
        file = InputFile(name, digest, status.st_size, executable, path, None, mode, status.st_mtime_ns, found)
        return file, found.indexed


def _object(path: Any, name: str) -> tuple[InputFile, bool]:
    """An object store knows when an object has changed, which spares downloading twice what is too big for code."""
    status = path.stat()
    indexed = status.st_size <= _LARGEST_CODE and INDEX in path.read_bytes()
    digest = digest_of(str(path), path.fs.ukey(path.path))
    return InputFile(name, digest, int(status.st_size), False, str(path), mtime_ns=time_of_object(status)), indexed


def _is_plain_file(path: str) -> bool:
    return "~" not in path and os.path.normpath(path) == path and os.path.isfile(path)  # noqa: PTH113


def _plain(path: Any) -> Any:
    """A local path as text, with which a walk takes a third of the time."""
    return str(path) if isinstance(path, Path) else path


def _folder(path: Any, name: str) -> InputFolder:
    status = Path(path).stat() if isinstance(path, str) else None
    return InputFolder(name, status.st_mode & 0o777, status.st_mtime_ns) if status else InputFolder(name)


def _walk(
    folder: Any, exclusion: Exclusion, below: str = "", above: tuple[str, ...] = ()
) -> Iterator[tuple[Any, str, bool]]:
    """All in ``folder``, its relative path, and whether it is a folder. Links are followed, but not in circles.

    ``exclusion`` knows the folder as ``below``.
    """
    if is_local := isinstance(folder, str):
        above = (*above, os.path.realpath(folder))
    for child in list(os.scandir(folder)) if is_local else folder.iterdir():
        path, name, is_folder = child.path if is_local else child, child.name, child.is_dir()
        if exclusion and exclusion.names(below + name, is_folder=is_folder):
            continue
        if not is_folder:
            yield path, name, False
        elif name != RECORDS and not (is_local and os.path.realpath(path) in above):
            yield path, name, True
            inside = _walk(path, exclusion, f"{below}{name}/", above)
            yield from ((each, f"{name}/{inner}", kind) for each, inner, kind in inside)
