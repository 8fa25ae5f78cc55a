"""An input's ``exclude``, whose globs are read as in a .gitignore file."""

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase


class Exclusion:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._rules = [(_parts(pattern), pattern.endswith("/")) for pattern in patterns]

    def __bool__(self) -> bool:
        return bool(self._rules)

    def names(self, path: str, *, is_folder: bool) -> bool:
        """For a relative path whose folders are not left out."""
        names = path.split("/")
        return any(_matches(parts, names) for parts, of_folders in self._rules if is_folder or not of_folders)

    def covers(self, path: str, *, is_folder: bool) -> bool:
        """Whether it is left out, or a folder that holds it."""
        above = (path[:at] for at, character in enumerate(path) if character == "/")
        return bool(self) and (
            self.names(path, is_folder=is_folder) or any(self.names(each, is_folder=True) for each in above)
        )


def _parts(pattern: str) -> tuple[str, ...]:
    parts = tuple(part for part in pattern.split("/") if part not in ("", "."))
    return parts if "/" in pattern.rstrip("/") else ("**", *parts)


def _matches(parts: Sequence[str], names: Sequence[str]) -> bool:
    @functools.cache
    def rest(part: int, name: int) -> bool:
        if part == len(parts) or name == len(names):
            return part == len(parts) and name == len(names)
        if parts[part] == "**":
            return rest(part + 1, name) or rest(part, name + 1) or part + 1 == len(parts)
        return _fits(names[name], parts[part]) and rest(part + 1, name + 1)

    return (parts[-1] == "**" or _fits(names[-1], parts[-1])) and rest(0, 0)


def _fits(name: str, part: str) -> bool:
    return name == part or fnmatchcase(name, part)
