"""Which jobs come after which, by slot."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from airflow_hpc_provider._core.model.slots import Slots


class Graph:
    def __init__(self, after: Mapping[int, Iterable[int]]) -> None:
        """``after`` is as the ledger stores it."""
        self.parents: dict[int, set[int]] = defaultdict(set)
        self.children: dict[int, set[int]] = defaultdict(set)
        for distance, children in after.items():
            for child in children:
                self.add(child - distance, child)

    def add(self, parent: int, child: int) -> None:
        self.parents[child].add(parent)
        self.children[parent].add(child)

    def descendants(self, slots: Iterable[int]) -> Slots:
        return _reached(self.children, slots)

    def ancestors(self, slots: Iterable[int]) -> Slots:
        return _reached(self.parents, slots)


def _reached(edges: Mapping[int, set[int]], start: Iterable[int]) -> Slots:
    reached: set[int] = set()
    edge = edges.keys() & start
    while edge:
        edge = set().union(*(edges.get(slot, ()) for slot in edge)) - reached
        reached |= edge
    return Slots(reached)
