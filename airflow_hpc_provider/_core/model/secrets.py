"""References to secrets, and the masking of their values."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol
from urllib.parse import quote

#: Stands for a secret that a template has put in, from nobody knows where.
UNTRACED = "untraced"
MOST_SECRETS = 100

_REFERENCE = re.compile(r"conn:([^\0]+?)\.(password|login|host|port|schema|extra(?:\.[^\0]+)?)|var:([^\0]+)")
_STARS = "***"
# Shorter pieces of a secret are not worth the plain text that would go with them.
_PIECE = 4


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


def key_of(text: str) -> str:
    """What the cluster knows a reference by."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


class Mask:
    """Hides values as they are, line by line, and as ``set -x`` and URLs spell them. ``then`` may hide more."""

    def __init__(self, values: Iterable[str] = (), then: Callable[[str], str] = str) -> None:
        whole = {value for value in values if value.strip()}
        whole |= {line.strip() for value in whole for line in value.splitlines() if len(line.strip()) > _PIECE}
        spelled = (each for v in whole for each in (v, v.replace("'", r"'\''"), _in_ascii(v), quote(v, safe="")))
        self._values, self._then = sorted(set(spelled), key=len, reverse=True), then

    def text(self, text: str) -> str | None:
        """None if it cannot be shown."""
        return self._then(_hidden(text, self._values))

    def data(self, data: bytes, encoding: str | None) -> bytes | None:
        spelled = (each.encode(code, "replace") for each in self._values for code in {"utf-8", encoding or "utf-8"})
        hidden = _hidden(data.decode("latin-1"), [each.decode("latin-1") for each in spelled]).encode("latin-1")
        return self._then(hidden.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class Blindfold(Mask):
    """For whoever knows that there are secrets, but not their values."""

    def text(self, text: str) -> None:
        return None

    def data(self, data: bytes, encoding: str | None) -> None:
        return None


class Vault(Protocol):
    """Where the values are. Both calls block."""

    def value(self, reference: str) -> str:
        """Raises ``InvalidStage`` if there is none."""

    def mask(self, references: Sequence[str]) -> Mask: ...


def _hidden(text: str, values: Sequence[str]) -> str:
    for value in values:
        text = text.replace(value, _STARS)
    # A tail, or one read of a log, may begin or end in the middle of a value.
    for value in values:
        sizes = range(min(len(value) - 1, len(text)), _PIECE - 1, -1)
        if value[-_PIECE:] in text[: len(value)] and (size := next((n for n in sizes if value.endswith(text[:n])), 0)):
            text = _STARS + text[size:]
        if value[:_PIECE] in text[-len(value) :] and (size := next((n for n in sizes if text.endswith(value[:n])), 0)):
            text = text[:-size] + _STARS
    return text


def _in_ascii(value: str) -> str:
    """As bash writes it between ``$'`` and ``'``."""
    named = {9: r"\t", 10: r"\n", 13: r"\r", 27: r"\E", 39: r"\'", 92: "\\\\"}
    return "".join(named.get(n) or (chr(n) if 32 <= n < 127 else f"\\{n:03o}") for n in value.encode(errors="replace"))
