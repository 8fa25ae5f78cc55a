"""How much of a stage may reach XCom."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from airflow_hpc_provider._core.model.observations import Attempt

MIB = 1024**2
OBJECTIVES_EACH, OBJECTIVES_IN_ALL = MIB, 32 * MIB
INLINE_EACH, INLINE_IN_ALL = MIB // 4, 16 * MIB
TAIL_EACH, TAILS_IN_ALL = 8192, MIB
_SHORTEST_TAIL = 256

_Item = TypeVar("_Item")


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
