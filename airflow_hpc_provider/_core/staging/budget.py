"""How much of a stage may reach XCom."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from airflow_hpc_provider._core.model.observations import Attempt

MIB = 1024**2
OBJECTIVES_EACH, OBJECTIVES_IN_ALL = MIB, 32 * MIB
INLINE_EACH, INLINE_IN_ALL = MIB // 4, 16 * MIB
TAIL_EACH, TAILS_IN_ALL = 8192, MIB
#: Of files that have a format, and are read only to see that they keep to it. YAML is slow, and counts for more.
CHECKED_EACH, CHECKED_IN_ALL, YAML_WEIGHT = 16 * MIB, 256 * MIB, 16
_SHORTEST_TAIL = 256
BEYOND_THE_STAGE = "is given by its location, since the stage's objectives are too large for XCom in all"

_Item = TypeVar("_Item")


class TooLarge(Exception):
    """A value is beyond its limit, though its file may not be."""


class Allowance(Generic[_Item]):
    """As ``fitting``, for items whose sizes become known one by one."""

    def __init__(self, each: int, in_all: int) -> None:
        self.each, self._room = each, in_all
        self._largest_first: list[tuple[int, int, _Item]] = []
        self._order = itertools.count(0, -1)

    def admit(self, item: _Item, size: int) -> _Item | None:
        """Returns the item that gives way, if one must. That may be this one."""
        heapq.heappush(self._largest_first, (-size, next(self._order), item))
        self._room -= size
        if self._room >= 0:
            return None
        freed, _, largest = heapq.heappop(self._largest_first)
        self._room -= freed
        return largest


def tail_limits(attempts: Sequence[Attempt]) -> dict[int, int]:
    """Bytes of each stream, by slot. Failures choose first, and a job that gets none is left out."""
    return shared_tails(
        [each.job.slot for each in attempts if each.outcome is None or each.has_failed],
        [each.job.slot for each in attempts if each.outcome and not each.has_failed],
    )


def shared_tails(failed: Sequence[int], others: Sequence[int]) -> dict[int, int]:
    limits: dict[int, int] = {}
    for group, share in ((failed, 0.75 if others else 1), (others, 1)):
        room = int((TAILS_IN_ALL // 2 - sum(limits.values())) * share)
        limit = max(min(TAIL_EACH, room // max(len(group), 1)), _SHORTEST_TAIL)
        limits.update(dict.fromkeys(group[: room // limit], limit))
    return limits


def fitting(sizes: Iterable[tuple[_Item, int]], each: int, in_all: int) -> set[_Item]:
    """The items that fit. The largest are dropped first, so that one job cannot crowd out the others."""
    chosen = set()
    for item, size in sorted(sizes, key=lambda pair: pair[1]):
        in_all -= size
        if size > each or in_all < 0:
            break
        chosen.add(item)
    return chosen
