"""Sets of job numbers. A million of them take microseconds to compare, and a few bytes to store."""

import base64
import zlib
from collections.abc import Iterable, Iterator, MutableSet
from typing import Any, Self

from pydantic_core import CoreSchema, core_schema
from pyroaring import BitMap

_BITS, _ROARING = "z", "r"
_READABLE = 100
# Only packed stages have more, and no release that lacks _ROARING can read those.
_MOST_AS_BITS = 50_000


class Slots(MutableSet[int]):
    """A set that is always in order. The other operand may be any iterable."""

    __slots__ = ("_map",)

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self._map: BitMap = numbers._map.copy() if type(numbers) is Slots else BitMap(numbers)

    @classmethod
    def joined(cls, sets: Iterable[Iterable[int]]) -> "Slots":
        return _wrapped(BitMap().union(*map(_bitmap, sets)))

    @classmethod
    def of_ranges(cls, text: str) -> "Slots":
        """Read ``1-3,7``."""
        found = BitMap()
        for part in filter(None, text.split(",")):
            first, _, last = part.partition("-")
            found.add_range(int(first), int(last or first) + 1)
        return _wrapped(found)

    def first(self, count: int) -> "Slots":
        return _wrapped(self._map[:count] if count > 0 and self._map else BitMap())

    def rank(self, slot: int) -> int:
        """A member's position, from 1."""
        return self._map.rank(slot)

    def as_roaring(self) -> str:
        """In Roaring's portable format, as Base64."""
        return base64.b64encode(BitMap(self._map, optimize=True).serialize()).decode()

    def add(self, value: int) -> None:
        self._map.add(value)

    def discard(self, value: int) -> None:
        self._map.discard(value)

    def update(self, *others: Iterable[int]) -> None:
        self._map.update(*map(_bitmap, others))

    def isdisjoint(self, other: Iterable[int]) -> bool:
        return not self._map.intersect(_bitmap(other))

    def __contains__(self, slot: Any) -> bool:
        return slot in self._map

    def __iter__(self) -> Iterator[int]:
        # Of a copy: the library's own iterator must not outlast a change.
        return iter(self._map.to_array())

    def __len__(self) -> int:
        return len(self._map)

    def __or__(self, other: Iterable[Any]) -> "Slots":
        return _wrapped(self._map | _bitmap(other))

    def __and__(self, other: Iterable[Any]) -> "Slots":
        return _wrapped(self._map & _bitmap(other))

    def __sub__(self, other: Iterable[Any]) -> "Slots":
        return _wrapped(self._map - _bitmap(other))

    def __rsub__(self, other: Iterable[int]) -> "Slots":
        return _wrapped(_bitmap(other) - self._map)

    __ror__, __rand__ = __or__, __and__

    def __ior__(self, other: Iterable[Any]) -> Self:
        self._map |= _bitmap(other)
        return self

    def __isub__(self, other: Iterable[Any]) -> Self:
        self._map = self._map - _bitmap(other)
        return self

    def __le__(self, other: Iterable[int]) -> bool:
        return self._map <= _bitmap(other)

    def __ge__(self, other: Iterable[int]) -> bool:
        return self._map >= _bitmap(other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slots | set | frozenset) and self._map == _bitmap(other)

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (self._map.copy(),)

    def __repr__(self) -> str:
        return f"Slots({format_ranges(self)})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        stored = core_schema.plain_serializer_function_ser_schema(_pack, return_schema=core_schema.str_schema())
        return core_schema.no_info_plain_validator_function(_unpack, serialization=stored)


class Tally:
    """How often each slot has been added."""

    def __init__(self) -> None:
        self._levels: list[Slots] = []

    def add(self, slots: Slots) -> None:
        for level in self._levels:
            if not slots:
                return
            known = slots & level
            level |= slots
            slots = known
        if slots:
            self._levels.append(Slots(slots))

    def above(self, count: int) -> Slots:
        return self._levels[count] if count < len(self._levels) else Slots()


def _bitmap(numbers: Iterable[int]) -> BitMap:
    return numbers._map if type(numbers) is Slots else BitMap(numbers)


def _wrapped(bitmap: BitMap) -> Slots:
    slots = Slots.__new__(Slots)
    slots._map = bitmap
    return slots


def format_ranges(numbers: Iterable[int]) -> str:
    """Write ``{1, 2, 3, 7}`` as ``1-3,7``."""
    members = _bitmap(numbers)
    ends = zip(members - members.shift(1), members - members.shift(-1), strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ends)


def parse_ranges(text: str) -> list[int]:
    """Read ``1-3,7``, and steps as in ``0-8:2``."""
    numbers: list[int] = []
    for part in filter(None, text.split(",")):
        span, _, step = part.partition(":")
        first, _, last = span.partition("-")
        numbers.extend(range(int(first), int(last or first) + 1, int(step or 1)))
    return numbers


def _pack(slots: Iterable[int]) -> str:
    members = _bitmap(slots)
    if len(members) == 1:
        return str(members.min())
    if len(members - members.shift(1)) <= _READABLE and len(ranges := format_ranges(slots)) <= _READABLE:
        return ranges
    first, last = members.min(), members.max()
    if last - first > 20 * _MOST_AS_BITS or len(members) > _MOST_AS_BITS:
        return _ROARING + base64.b64encode(zlib.compress(BitMap(members, optimize=True).serialize(), 1)).decode()
    bits = bytearray((last - first) // 8 + 1)
    for slot in members:
        bits[(slot - first) // 8] |= 1 << (slot - first) % 8
    return f"{_BITS}{first}:{base64.b64encode(zlib.compress(bits)).decode()}"


def _unpack(value: Any) -> Slots:
    try:
        if not isinstance(value, str):
            return Slots(value)
        if value.startswith(_ROARING):
            return _wrapped(BitMap.deserialize(zlib.decompress(base64.b64decode(value[1:]))))
        if not value.startswith(_BITS):
            return Slots.of_ranges(value)
        first, _, packed = value[1:].partition(":")
        bits = zlib.decompress(base64.b64decode(packed))
        return Slots(int(first) + 8 * at + bit for at, byte in enumerate(bits) for bit in range(8) if byte >> bit & 1)
    except (TypeError, OverflowError, zlib.error) as error:
        raise ValueError(f"is not a set of job numbers: {error}") from None
