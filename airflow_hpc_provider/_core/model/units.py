"""Amounts of memory and time, as people spell them."""

import math
import re
from datetime import timedelta

MIB = 1024**2

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_MEMORY = re.compile(rf"{_NUMBER}\s*([kmgt])(?:i?b|i)?")
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?, ))?(\d+):([0-5]?\d):([0-5]?\d)")
_TERM = re.compile(rf"{_NUMBER}\s*([a-z]+)[\s,]*")
_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


def parse_memory(value: object) -> int:
    """Return bytes. Every unit is binary, as schedulers read them: ``1GB`` is 1024 MB."""
    match = _MEMORY.fullmatch(str(value).strip().lower())
    if not match:
        raise ValueError(
            f"{value!r} is not an amount with a unit, and what a bare number means depends on the site. "
            'Write it like "16GB" or "500MB"'
        )
    size: int = math.ceil(float(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1))
    if size == 0:
        raise ValueError("must be more than zero; leave it unset for the site's default")
    return size


def parse_duration(value: object) -> int:
    """Return whole seconds, rounded up."""
    text = str(value).strip().lower()
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif clock := _CLOCK.fullmatch(text):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    elif text and not _TERM.sub("", text) and all(unit in _SECONDS for _, unit in _TERM.findall(text)):
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _TERM.findall(text))
    else:
        raise ValueError(
            f"{value!r} is ambiguous or not a duration: schedulers disagree on bare numbers and on two "
            'fields such as "10:30". Write it like "90m", "1h30m", "10:30:00" or "2-00:00:00"'
        )
    if seconds <= 0:
        raise ValueError("must be more than zero; leave it unset for the site's default")
    return math.ceil(seconds)


def mebibytes(size: int) -> int:
    return math.ceil(size / MIB)


def minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)


def show_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TB"
