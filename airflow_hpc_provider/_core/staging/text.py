"""Turns what jobs write into text."""

import math
import re
from typing import NamedTuple

import charset_normalizer

NAME_THE_ENCODING = 'write it as UTF-8, or set encoding, such as "gbk", on the connection or the output'

_WESTERN = "cp1252"
# The first that decodes is taken: no limit on, and no sample of, how plausible the text looks.
_UNNAMED = {"cp_isolation": ["utf_8", "utf_16", "utf_32", _WESTERN], "threshold": math.inf, "steps": 1, "chunk_size": 1}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_CONTINUATION = bytes(range(0x80, 0xC0))


class Unusable(ValueError):
    """The text completes a sentence that begins with the file's name."""


class Decoded(NamedTuple):
    text: str
    #: It was taken for Windows-1252, which nearly any bytes can pass for.
    assumed: bool


def as_text(data: bytes, encoding: str | None = None) -> Decoded:
    if encoding:
        try:
            text, assumed = data.decode(encoding).removeprefix("\ufeff"), False
        except UnicodeError as error:
            raise Unusable(f"is not in its encoding: {error}; name the right one") from None
    else:
        readings = charset_normalizer.from_bytes(data, preemptive_behaviour=False, **_UNNAMED)  # type: ignore[arg-type]
        if not readings:
            raise Unusable(f"is not text in a known encoding; {NAME_THE_ENCODING}")
        reading = min(readings, key=lambda each: each.encoding == _WESTERN)
        text, assumed = str(reading), reading.encoding == _WESTERN
    if "\0" in text or (assumed and _CONTROL.search(text)):
        raise Unusable(f"holds binary data; {NAME_THE_ENCODING}")
    return Decoded(text.replace("\r\n", "\n"), assumed)


def as_log(data: bytes, encoding: str | None = None) -> str:
    """Never fails, and may begin in the middle of a character."""
    text = data.decode(encoding, "replace") if encoding else data.lstrip(_CONTINUATION).decode("utf-8-sig", "replace")
    return text.replace("\r\n", "\n").replace("\0", "\ufffd")
