"""What can be told of paths and globs without looking at any file."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = re.compile(r"[*?\[]")
_PARTS = re.compile(r"(?<![^/])\*\*/|(?<![^/])\*\*$|\*+|\?|\[[!^]?(?:\[:\w+:\]|[^]/])+\]|.", re.DOTALL)
_PLAIN_CLASS = re.compile(r"\[[!^]?[0-9A-Za-z_.-]+\]")


class Glob(NamedTuple):
    #: For the paths that it matches, and all below them. Python and awk both read it.
    regex: str
    #: Its text before the first wildcard, and after the last.
    prefix: str
    suffix: str

    def covers(self, path: str) -> bool:
        return bool(re.match(self.regex, path))

    def meets(self, other: "Glob") -> bool:
        """Whether an obvious path matches both."""
        witness = f"{max(self.prefix, other.prefix, key=len)}x{max(self.suffix, other.suffix, key=len)}"
        return self.covers(witness) and other.covers(witness)


@functools.lru_cache(1024)
def glob_of(pattern: str) -> Glob | None:
    """None for a plain path."""
    if not MAGIC.search(pattern):
        return None
    parts = _PARTS.findall(pattern)
    wild = [at for at, part in enumerate(parts) if len(part) > 1 or part in "*?"]
    if not wild:
        return None
    return Glob(f"^{''.join(map(_regex, parts))}(/.*)?$", "".join(parts[: wild[0]]), "".join(parts[wild[-1] + 1 :]))


def _regex(part: str) -> str:
    if part in ("**/", "**"):
        return "(.*/)?" if part == "**/" else ".*"
    if part.startswith("*"):
        return "[^/]*"
    if _PLAIN_CLASS.fullmatch(part):
        return part.replace("[!", "[^")
    if len(part) > 1 or part in "?[]\\^":
        return "[^/]"
    return f"[{part}]" if part in ".+(){}|$" else part


def above(path: str) -> Iterator[str]:
    """The folders that hold a relative path, from the nearest to ``.``."""
    while path != ".":
        path = path.rpartition("/")[0] or "."
        yield path


def covers(pattern: str, path: str) -> bool:
    """Whether a path or glob names ``path``, or a folder that holds it."""
    return (
        pattern in (path, ".")
        or path.startswith(f"{pattern}/")
        or bool((glob := glob_of(pattern)) and glob.covers(path))
    )


def overlap(one: str, other: str) -> bool:
    """Whether two paths or globs obviously have a file in common."""
    first, second = glob_of(one), glob_of(other)
    return covers(one, other) or covers(other, one) or bool(first and second and first.meets(second))
