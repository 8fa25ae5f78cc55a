"""Jobs that gather from parents of which some may fail. Pure.

Such a job is kept back until all those parents have their results, so only final verdicts decide anything here.
"""

from typing import NamedTuple

from airflow_hpc_provider._core.model.graph import Graph
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots


class Gatherers(NamedTuple):
    """Of those that have no result yet."""

    #: A parent has no result yet.
    held: Slots
    #: Too few parents have completed.
    starved: Slots
    #: For all that are not held, the parents that did not complete.
    left_out: dict[int, Slots]


def gatherers(ledger: Ledger) -> Gatherers:
    found = Gatherers(Slots(), Slots(), {})
    if not ledger.quorums:
        return found
    unsettled, completed = ledger.slots - ledger.settled, _completed(ledger)
    for slot in unsettled & ledger.quorums:
        if _waits_for(ledger, slot, unsettled):
            found.held.add(slot)
            continue
        found.left_out[slot] = left_out(ledger, slot)
        if any(len(parents & completed) < needed for parents, needed in ledger.quorums[slot]):
            found.starved.add(slot)
    return found


def left_out(ledger: Ledger, slot: int) -> Slots:
    return parents_of(ledger, slot) - _completed(ledger)


def parents_of(ledger: Ledger, slot: int) -> Slots:
    return Slots.joined(parents for parents, _ in ledger.quorums.get(slot, ()))


def wait_only_for_reading(ledger: Ledger, unfinished: Slots) -> bool:
    """Some job's parents have all ended, and it is held only because their results have not been read."""
    return not all(_waits_for(ledger, slot, unfinished) for slot in gatherers(ledger).held & unfinished)


def with_gaps(ledger: Ledger) -> Slots:
    """The jobs that ran without some parent, and all that follow them: they must run again if that parent completes."""
    latest = {slot: gap for submission in ledger.submissions for slot, gap in submission.left_out.items()}
    # A job with a result may have no submission: it was reused, or a growing stage has forgotten that.
    latest |= {slot: left_out(ledger, slot) for slot in (ledger.logs.reused | ledger.settled) & ledger.quorums}
    gaps = Slots(slot for slot, gap in latest.items() if gap)
    return gaps | whole_graph(ledger).descendants(gaps) if gaps else gaps


def whole_graph(ledger: Ledger) -> Graph:
    """Also with the parents that may fail."""
    if not ledger.quorums:
        return ledger.graph
    graph = Graph(ledger.after)
    for slot in ledger.quorums:
        for parent in parents_of(ledger, slot):
            graph.add(parent, slot)
    return graph


def _waits_for(ledger: Ledger, slot: int, others: Slots) -> bool:
    """A parent can be given up while a job before it still runs, perhaps in the same folder."""
    if not others.isdisjoint(parents_of(ledger, slot)):
        return True
    return not others.isdisjoint(ledger.graph.ancestors(left_out(ledger, slot)))


def _completed(ledger: Ledger) -> Slots:
    return ledger.logs.verdicts.get(COMPLETED, Slots())
