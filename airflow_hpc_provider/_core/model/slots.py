"""Sets of job numbers, stored in a few bytes however many jobs they hold."""

import base64
import zlib
from collections.abc import Iterable
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

_PACKED = "z"
_READABLE = 100


def format_ranges(numbers: Iterable[int]) -> str:
    """Write ``{1, 2, 3, 7}`` as ``1-3,7``."""
    members = set(numbers)
    firsts = sorted(number for number in members if number - 1 not in members)
    lasts = sorted(number for number in members if number + 1 not in members)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def parse_ranges(text: str) -> list[int]:
    """Read ``1-3,7``, and steps as in ``0-8:2``."""
    numbers: list[int] = []
    for part in filter(None, text.split(",")):
        span, _, step = part.partition(":")
        first, _, last = span.partition("-")
        numbers.extend(range(int(first), int(last or first) + 1, int(step or 1)))
    return numbers


def _pack(slots: set[int]) -> str:
    ranges = format_ranges(slots)
    if len(ranges) <= _READABLE:
        return ranges
    first = min(slots)
    bits = bytearray((max(slots) - first) // 8 + 1)
    for slot in slots:
        bits[(slot - first) // 8] |= 1 << (slot - first) % 8
    return f"{_PACKED}{first}:{base64.b64encode(zlib.compress(bits)).decode()}"


def _unpack(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not value.startswith(_PACKED):
        return parse_ranges(value)
    first, _, packed = value.removeprefix(_PACKED).partition(":")
    bits = zlib.decompress(base64.b64decode(packed))
    return [int(first) + 8 * at + bit for at, byte in enumerate(bits) for bit in range(8) if byte >> bit & 1]


Slots = Annotated[set[int], BeforeValidator(_unpack), PlainSerializer(_pack, return_type=str)]
