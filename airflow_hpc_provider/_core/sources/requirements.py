"""Reads pip's requirements, so that mistakes show on the worker and the spelling of a file changes no digest."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from airflow_hpc_provider._core.model.environments import masked
from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.model.units import MIB, show_size
from airflow_hpc_provider._core.sources.inputs import Inputs
from airflow_hpc_provider._core.staging.storage import Storage, is_url
from airflow_hpc_provider._core.staging.text import Unusable, as_text
from airflow_hpc_provider.exceptions import InvalidStage

_LARGEST_FILE, _MOST_FILES = 4 * MIB, 50
_LISTS = (".txt", ".in", ".lock", ".pip")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_WITH_A_VALUE = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host", "--only-binary", "--no-binary")
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")
_OPTION = re.compile(r"(--[\w-]*|-\w)[ =]?(.*?)(?: (--\w.*))?")
_HASH = re.compile(r" --hash[ =](\w+:\w+)")


def read_text(storage: Storage, location: str, what: str) -> str:
    path = storage.path(location)
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise Unusable(f"is larger than {show_size(_LARGEST_FILE)}")
        # Some of Windows' tools end a file with Ctrl-Z.
        return as_text(data).rstrip("\x1a")
    except Unusable as error:
        raise InvalidStage(f"the {what} {path} {str(error).partition(';')[0]}. Save it as text, in UTF-8.") from None
    except OSError as error:
        start = "" if is_url(location) else f" A relative path starts from {storage.base}."
        raise InvalidStage(f"the {what} {masked(location)!r} cannot be read: {error.strerror}.{start}") from None


class Requirements:
    """Gathers lines, with those of the files that they name."""

    def __init__(self, storage: Storage, inputs: Inputs) -> None:
        self._storage, self._inputs = storage, inputs
        self._read: set[tuple[str, bool]] = set()
        self._options: list[str] = []
        self._wanted: set[str] = set()
        self._constraints: set[str] = set()
        self.files: dict[str, InputFile] = {}
        self.names: list[str] = []

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in (*self._options, *sorted(self._wanted))) if self._wanted else ""

    @property
    def constraints(self) -> str:
        return "".join(f"{line}\n" for line in sorted(self._constraints))

    def add_items(self, items: Iterable[str]) -> None:
        """Of a job's ``requirements``."""
        for item in items:
            if self._names_a_file(item):
                self._add_file(item, constrains=False)
            else:
                self.add_text(item, "requirements", "")

    def add_text(self, text: str, where: str, folder: str, *, constrains: bool = False) -> None:
        """Its paths start from ``folder``."""
        for number, line in _lines(text):
            try:
                if line.startswith("-"):
                    self._add_option(line, folder, constrains)
                else:
                    (self._constraints if constrains else self._wanted).add(self._normal(line, folder, constrains))
            except ValueError as error:
                place = f"line {number} of {where}" if "\n" in text.strip() else where
                raise InvalidStage(f"{masked(line)[:200]!r} in {place} {error}.") from None

    def _names_a_file(self, item: str) -> bool:
        if item.startswith("-") or re.search(r"[\n#<>=;]| @|@ ", item) or item.endswith(_ARCHIVES):
            return False
        return item.lower().endswith(_LISTS) or (
            "/" in item and "://" not in item and self._storage.path(item).is_file()
        )

    def _add_file(self, location: str, *, constrains: bool) -> None:
        if (key := (location, constrains)) not in self._read:
            self._read.add(key)
            if len(self._read) > _MOST_FILES:
                raise InvalidStage(f"its requirements take in over {_MOST_FILES} files. Merge them.")
            text = read_text(self._storage, location, "requirements file")
            self.add_text(text, masked(location), posixpath.dirname(location), constrains=constrains)

    def _add_option(self, line: str, folder: str, constrains: bool) -> None:
        found = _OPTION.fullmatch(line)
        name, value, more = found.groups() if found else (line, "", None)
        name, value = _SHORT.get(name, name), value.strip("\"'")
        if name in ("--requirement", "--constraint") and value:
            self._add_file(_within(folder, value), constrains=constrains or name == "--constraint")
        elif name == "--editable":
            self._wanted.add(self._normal(value, folder, constrains))
        elif name == "--find-links" and not (is_url(value) or value.startswith(("/", "$"))):
            raise ValueError("is a relative path. Give a URL or a folder on the cluster, or list the wheels themselves")
        elif (name in _WITH_A_VALUE and value) or (name in _FLAGS and not value):
            if (option := f"{name} {value}".strip()) not in self._options:
                self._options.append(option)
        else:
            raise ValueError(f"cannot be used. The options are: {', '.join([*_SHORT, *_WITH_A_VALUE, *_FLAGS])}")
        if more:
            self._add_option(more, folder, constrains)

    def _normal(self, line: str, folder: str, constrains: bool) -> str:
        hashes = "".join(f" --hash={each}" for each in sorted(_HASH.findall(line)))
        line = _HASH.sub("", line)
        if re.match(r"(https?|git|hg|svn|bzr)(\+\w+)?://", line):
            return line + hashes
        if re.match(r"[.~/]|file:|[\w.-]+[/\\]", line) or ("://" not in line and line.endswith(_ARCHIVES)):
            return self._sent(line, folder) + hashes
        try:
            requirement = Requirement(line)
        except InvalidRequirement as error:
            reason = masked(str(error).partition("\n")[0])
            raise ValueError(f'is not a requirement ({reason}). Write one a line, as in "pandas==2.2.3"') from None
        if requirement.url and requirement.url.startswith("file:"):
            return self._sent(requirement.url, folder) + hashes
        requirement.name = canonicalize_name(requirement.name)
        self.names += [] if constrains else [requirement.name]
        return f"{requirement}{hashes}"

    def _sent(self, location: str, folder: str) -> str:
        """A path is the worker's, so that a package which is rebuilt under its old name is seen to have changed."""
        location = _within(folder, re.sub("^file:(//)?", "", location))
        if not location.endswith(_ARCHIVES):
            raise ValueError(
                "is not a wheel or a source archive. Name the package and its version, build a wheel of it, or send "
                "its code with source_dir"
            )
        path: Any = self._storage.path(location)
        if not path.is_file():
            raise ValueError(f"is not there: a path in requirements names a file on the worker, here {path}")
        (file,) = self._inputs.bundle(InputSpec(source=location)).files
        self.files[file.path] = file
        return f"./files/{file.path}"


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """As pip joins them, without comments, and each with its number."""
    held, first = "", 0
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line, first = re.sub(r"(^|\s)#.*", "", line).strip(), first or number
        held += f" {line.removesuffix(chr(92))}"
        if not line.endswith("\\"):
            if words := held.split():
                yield first, " ".join(words)
            held, first = "", 0


def _within(folder: str, location: str) -> str:
    if is_url(location) or location.startswith("~"):
        return location
    joined = posixpath.join(folder, location.replace("\\", "/"))
    return joined if is_url(joined) else posixpath.normpath(joined)
