"""References to secrets, and the masking of their values."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol
from urllib.parse import quote

#: Stands for a secret that a template has put in, from nobody knows where.
UNTRACED = "untraced"
MOST_SECRETS = 100

_REFERENCE = re.compile(r"conn:([^\0]+?)\.(password|login|host|port|schema|extra(?:\.[^\0]+)?)|var:([^\0]+)")
STARS = "***"
# Shorter pieces of a secret are not worth the plain text that would go with them.
_PIECE = 4
_ADDRESS = ("login", "host", "port", "schema")


def reference(text: str) -> str:
    # The text may be the secret itself, so the message leaves it out.
    if len(text) > 500 or not _REFERENCE.fullmatch(text):
        raise ValueError('must say where the secret is: "conn:ID.password", "conn:ID.extra.KEY" or "var:NAME"')
    return text


def parts_of(text: str) -> tuple[str | None, str]:
    """A connection's id and its field; or None and a variable's name."""
    match = _REFERENCE.fullmatch(text)
    assert match
    return match[1], match[2] or match[3]


def is_address(text: str) -> bool:
    """It says where, or as whom, to log in. Results name such things all the time."""
    return bool((match := _REFERENCE.fullmatch(text)) and match[2] in _ADDRESS)


def key_of(text: str) -> str:
    """What the cluster knows a reference by."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


class Mask:
    """Knows secrets as they are, line by line, and as ``set -x``, URLs, JSON and Python spell them.

    ``addresses`` are hidden in logs like the rest, but a value may hold them. ``then`` may hide more.
    """

    def __init__(
        self, values: Iterable[str] = (), then: Callable[[str], str] = str, addresses: Iterable[str] = ()
    ) -> None:
        self._secrets, self._then = _spellings(values), then
        self._all = self._secrets | _spellings(addresses)

    def is_in(self, text: str) -> bool:
        return any(each in text and re.search(_standing_alone(each), text) for each in self._secrets)

    def text(self, text: str) -> str | None:
        """None if it cannot be shown."""
        return self._then(_hidden(text, self._all, _PIECE))

    def data(self, data: bytes, encoding: str | None, *, cut: bool = False) -> bytes | None:
        """If its beginning has been ``cut`` off, even one byte there may be the end of a secret."""
        hidden = _hidden(data.decode("latin-1"), self._as_bytes(encoding), 1 if cut else _PIECE).encode("latin-1")
        return self._then(hidden.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def undecided(self, data: bytes, encoding: str | None) -> int:
        """Where the end of a growing log begins that may turn out to be a secret."""
        text, values = data.decode("latin-1"), self._as_bytes(encoding)
        start = len(text) - max((_overlap(text, value, 1) for value in values), default=0)
        for first, end in sorted(_places(text, values), reverse=True):
            if first < start < end:
                start = first
        return start

    def spans(self, data: bytes, encoding: str | None) -> list[tuple[int, int]]:
        """The start and end of each stretch that is to be hidden, in order."""
        return _spans(data.decode("latin-1"), self._as_bytes(encoding), _PIECE)

    def longest(self, encoding: str | None) -> int:
        """In bytes. Whoever shows a part of a file must look so far beyond both of its ends."""
        return max(map(len, self._as_bytes(encoding)), default=0)

    def _as_bytes(self, encoding: str | None) -> set[str]:
        codes = {"utf-8", encoding or "utf-8"}
        return {each.encode(code, "replace").decode("latin-1") for each in self._all for code in codes}


class Blindfold(Mask):
    """For whoever knows that there are secrets, but not their values."""

    def is_in(self, text: str) -> bool:
        return True

    def text(self, text: str) -> None:
        return None

    def data(self, data: bytes, encoding: str | None, *, cut: bool = False) -> None:
        return None


class Vault(Protocol):
    """Where the values are. Both calls block."""

    def value(self, reference: str) -> str:
        """Raises ``InvalidStage`` if there is none."""

    def mask(self, references: Sequence[str]) -> Mask: ...


def _spellings(values: Iterable[str]) -> set[str]:
    whole = {value for value in values if value.strip()}
    whole |= {line.strip() for value in whole for line in value.splitlines() if len(line.strip()) > _PIECE}
    return {
        each
        for value in whole
        for each in (
            value,
            value.replace("'", r"'\''"),
            _in_ascii(value),
            quote(value, safe="", errors="replace"),
            json.dumps(value)[1:-1],
            json.dumps(value, ensure_ascii=False)[1:-1],
            repr(value)[1:-1],
        )
    }


def _standing_alone(secret: str) -> str:
    """A pattern. Digits are in other numbers by chance, and a few letters in other words."""
    if secret.isdigit():
        return rf"(?<!\d)(?<!\d\.){secret}(?!\.?\d)"
    return re.escape(secret) if len(secret) > _PIECE else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"


def _hidden(text: str, values: Iterable[str], shortest_start: int) -> str:
    pieces, shown_from = [], 0
    for start, end in _spans(text, values, shortest_start):
        pieces += [text[shown_from:start], STARS]
        shown_from = end
    return "".join(pieces) + text[shown_from:]


def _spans(text: str, values: Iterable[str], shortest_start: int) -> list[tuple[int, int]]:
    places = list(_places(text, values))
    # A tail, or one read of a log, may begin or end in the middle of a value.
    for value in values:
        places += [(0, _overlap(value, text, shortest_start)), (len(text) - _overlap(text, value, _PIECE), len(text))]
    spans: list[tuple[int, int]] = []
    for start, end in sorted(each for each in places if each[0] < each[1]):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], end)
        else:
            spans.append((start, end))
    return spans


def _places(text: str, values: Iterable[str]) -> Iterator[tuple[int, int]]:
    for value in values:
        at = text.find(value)
        while at >= 0:
            yield at, at + len(value)
            at = text.find(value, at + len(value))


def _overlap(first: str, second: str, shortest: int) -> int:
    """The length of the longest end of ``first`` with which ``second`` begins, or 0."""
    end = first[-len(second) :] if len(second) >= shortest else ""
    at = end.find(second[:shortest])
    while at >= 0 and not second.startswith(end[at:]):
        at = end.find(second[:shortest], at + 1)
    return len(end) - at if at >= 0 else 0


def _in_ascii(value: str) -> str:
    """As bash writes it between ``$'`` and ``'``."""
    named = {9: r"\t", 10: r"\n", 13: r"\r", 27: r"\E", 39: r"\'", 92: "\\\\"}
    return "".join(named.get(n) or (chr(n) if 32 <= n < 127 else f"\\{n:03o}") for n in value.encode(errors="replace"))
