"""Reads and edits the directives of a script, for any scheduler, by a table of its syntax."""

import itertools
import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_hpc_provider.exceptions import InvalidStage

# One word of a directive: quotes and backslashes work as in a shell. Else a comment, or a quote that is never closed.
_WORD = re.compile(r"""(?P<word>(?:[^\s"'#\\]|\\.|"(?:[^"\\]|\\.)*"|'[^']*'|(?<=\S)#)+)|#.*|(?P<open>["'])""", re.ASCII)
# What web pages and word processors put for a space or a hyphen. The surrogate is a no-break space in Windows-1252.
_ODD_SPACE = re.compile(r"[^\S\x00-\x7f]|[\u200b-\u200f\u2060\ufeff]|(?<![^\x00-\x7f])\udca0")
_ODD_DASH = re.compile(r"(?<![^\s-])[\u2010-\u2015\u2212]")
_QUOTED_OR_COMMENT = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|(?<=[^#\s])\s+#.*""")


class Directive(NamedTuple):
    #: The option's usual name. Empty for words that follow no option.
    key: str
    value: str
    line: int
    start: int
    end: int


@dataclass(frozen=True)
class Syntax:
    """A header holds its script's bytes as Latin-1, which a manifest can store whatever their encoding."""

    #: For messages: ``Slurm's --``.
    lead: str
    #: Begins a line of options.
    prefix: str
    #: A word that names an option, with the name in group 1 and a value that is joined to it in group 2.
    option: str
    #: Other lines that the scheduler reads.
    others: tuple[str, ...] = ()
    #: Directives count also after the first command.
    anywhere: bool = False
    #: Other names for options. Any beginning of a name will do too if the scheduler ``abbreviates``.
    aliases: Mapping[str, str] = field(default_factory=dict)
    abbreviates: bool = False
    #: The ways of asking for each resource, ours first.
    same: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Options that no job may have, and those that only a script may have, each with the remedy.
    unwatchable: Mapping[str, str] = field(default_factory=dict)
    ours: Mapping[str, str] = field(default_factory=dict)

    def header(self, script: bytes) -> tuple[str, ...]:
        found = []
        for number, line in enumerate(script.decode("latin-1").split("\n"), 1):
            if not line.isascii():
                self._refuse_lookalikes(as_text(line), number)
            if re.match(self.prefix, line) or line.startswith(self.others):
                found.append(line)
            elif line.strip() and not line.lstrip().startswith("#") and not self.anywhere:
                break
        return tuple(found)

    def _refuse_lookalikes(self, line: str, number: int) -> None:
        """A scheduler would refuse the line in obscure words, or skip it, or take two options for one."""
        meant = _ODD_DASH.sub("-", _ODD_SPACE.sub(" ", line)).lstrip()
        prefix = re.match(self.prefix, meant)
        if not prefix or not meant[prefix.end() :].lstrip().startswith("-"):
            return
        bare = _QUOTED_OR_COMMENT.sub("''", line)
        if odd := _ODD_SPACE.search(bare) or _ODD_DASH.search(bare):
            name = unicodedata.name(odd[0], "no-break space").lower()
            raise InvalidStage(
                f"Line {number} of the script, {line[:200]!r}, has a character that only looks like a space or a "
                f"hyphen ({name}), as text that is pasted from a page often does. Type the line again."
            )

    def read(self, header: Iterable[str]) -> list[Directive]:
        found: list[Directive] = []
        for at, line in enumerate(header):
            prefix = re.match(self.prefix, line)
            for match in _WORD.finditer(line, prefix.end()) if prefix else ():
                if match["open"]:
                    raise InvalidStage(f"The directive {line!r} cannot be read. Mend its quotes.")
                if not (word := match["word"]):
                    break
                if option := re.fullmatch(self.option, word):
                    found.append(Directive(self.name(option[1]), _unquoted(option[2]), at, *match.span()))
                elif found and (last := found[-1]).line == at:
                    found[-1] = last._replace(value=f"{last.value} {_unquoted(word)}".lstrip(), end=match.end())
                else:
                    found.append(Directive("", _unquoted(word), at, *match.span()))
        return found

    def name(self, spelling: str) -> str:
        key = spelling.removeprefix("--").replace("_", "-")
        known = {*self.aliases.values(), *self.unwatchable, *self.ours, *itertools.chain(*self.same.values())}
        fitting = [name for name in known if name.startswith(key)] if self.abbreviates and len(key) > 1 else []
        return self.aliases.get(key) or (fitting[0] if len(fitting) == 1 else key)

    def refuse(self, keys: Iterable[str], *, in_script: bool) -> None:
        for key in keys:
            if key in self.unwatchable:
                raise InvalidStage(f"{self.lead}{key} cannot be used: {self.unwatchable[key]}. Remove it.")
            if key in self.ours and not in_script:
                raise InvalidStage(f"resources.options cannot set {self.lead}{key}: {self.ours[key]}.")


def without(header: Sequence[str], directives: Sequence[Directive]) -> tuple[str, ...]:
    lines = list(header)
    for each in reversed(directives):
        lines[each.line] = lines[each.line][: each.start] + lines[each.line][each.end :]
    return tuple(lines)


def as_text(line: str) -> str:
    return line.encode("latin-1").decode(errors="surrogateescape")


def _unquoted(word: str) -> str:
    return "".join(shlex.split(as_text(word)))
