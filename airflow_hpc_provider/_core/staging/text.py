"""Turns what jobs write into text."""

import math

import charset_normalizer

from airflow_hpc_provider._core.model.secrets import Mask

_NAME_THE_ENCODING = 'write it as UTF-8, or set encoding, such as "gbk" or "cp1252", on the connection or the output'
# UTF-16 and UTF-32 are taken only with their marks. No limit on, and no sample of, how plausible the text looks.
_UNNAMED = {"cp_isolation": ["utf_8", "utf_16", "utf_32"], "threshold": math.inf, "steps": 1, "chunk_size": 1}
_CONTINUATION = bytes(range(0x80, 0xC0))


class Unusable(ValueError):
    """The text completes a sentence that begins with the file's name."""


def as_text(data: bytes, encoding: str | None = None) -> str:
    try:
        if encoding:
            text = data.decode(encoding).removeprefix("\ufeff")
        elif reading := charset_normalizer.from_bytes(data, preemptive_behaviour=False, **_UNNAMED).best():  # type: ignore[arg-type]
            text = str(reading)
        else:
            raise Unusable(f"is not UTF-8; {_NAME_THE_ENCODING}")
    except UnicodeError as error:
        raise Unusable(f"is not in its encoding: {error}; name the right one") from None
    if "\0" in text:
        raise Unusable(f"holds binary data; {_NAME_THE_ENCODING}")
    return text.replace("\r\n", "\n")


def as_tail(data: bytes, limit: int, encoding: str | None, mask: Mask | None) -> str | None:
    """The end of a log, of which ``limit`` bytes were asked for. None if it cannot be shown."""
    shown = mask.data(data, encoding, cut=len(data) >= limit) if mask else data
    return None if shown is None else as_log(shown, encoding)


def as_log(data: bytes, encoding: str | None = None) -> str:
    """Never fails, and may begin in the middle of a character."""
    text = data.decode(encoding, "replace") if encoding else data.lstrip(_CONTINUATION).decode("utf-8-sig", "replace")
    return text.replace("\r\n", "\n").replace("\0", "\ufffd")
