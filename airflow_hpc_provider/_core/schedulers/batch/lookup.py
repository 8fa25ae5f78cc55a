"""Finds anybody's jobs on a command-line scheduler: one query of the queue, and one of the history for the rest."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode
from airflow_hpc_provider._core.schedulers.batch.terms import Row
from airflow_hpc_provider._core.schedulers.lookup import Lookup

_Parts = dict[int | None, list[Observation]]


class BatchLookup(Lookup):
    def __init__(self, node: LoginNode) -> None:
        self._node, self._dialect = node, node.dialect
        self.examples = f"4242, or {self._dialect.element_id.format(id=4242, element=7)} for one job of an array"

    def takes(self, native_id: str) -> bool:
        return self._dialect.split_id(native_id) is not None

    async def look(self, native_ids: Sequence[str]) -> dict[str, list[Observation]]:
        wanted = {text: split for text in native_ids if (split := self._dialect.split_id(text))}
        queued = await self._ask({job for job, _ in wanted.values()}, past=False)
        # An array's failed elements may have left the queue before its last one ends.
        quiet = {job for job, element in wanted.values() if not any(e.is_live for e in _parts(queued[job], element))}
        past = await self._ask(quiet, past=True)
        return {text: _parts(past[job] | queued[job], element) for text, (job, element) in wanted.items()}

    async def _ask(self, jobs: Collection[str], *, past: bool) -> defaultdict[str, _Parts]:
        return _by_job(await self._node.by_id(sorted(jobs), past=past) if jobs else [])


def _parts(known: _Parts, element: int | None) -> list[Observation]:
    if element is None:
        return [seen for each in known.values() for seen in each]
    # Some schedulers show an array's waiting elements as one row, with no numbers.
    return known.get(element) or [seen for seen in known.get(None, ()) if seen.state == "queued"]


def _by_job(rows: Sequence[Row]) -> defaultdict[str, _Parts]:
    """A later row for an element replaces an earlier one. The parts of a heterogeneous job all count."""
    found: defaultdict[str, _Parts] = defaultdict(dict)
    for row in rows:
        seen = row.observation if row.observation.is_live else replace(row.observation, code=row.code)
        if not row.elements:
            found[row.id].setdefault(None, []).append(seen)
        else:
            found[row.id] |= {element: [seen] for element in row.elements}
    return found
