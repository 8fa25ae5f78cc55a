"""Writes any text as one word of bash."""

import re
from collections.abc import Iterable

_PLAIN = re.compile(r"[A-Za-z0-9_@%+=:,./-]+")


def quote(text: str | bytes) -> str:
    """Quote in ASCII and on one line, so that neither a locale nor a line-based tool can change it."""
    if isinstance(text, str):
        if _PLAIN.fullmatch(text):
            return text
        text = text.encode(errors="surrogateescape")
    # A bytes literal uses only escapes that $'...' shares. The double quote makes repr choose single ones.
    return "$'" + repr(b'"' + text)[3:]


def quote_path(path: str) -> str:
    """Quote a path, leaving a leading ``~`` for the cluster to expand."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"' + quote(path[1:])
    return quote(path)


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))
