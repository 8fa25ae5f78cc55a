"""The little that the HPC page knows of a stage. Its size does not grow with the stage's. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, Field

from airflow_hpc_provider._airflow.display.stage_view import StageView
from airflow_hpc_provider._core.engine.decide import bad_nodes
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import status_of
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider.models.results import JobStatus

_MOST_WAITS, _MOST_NODES, _LONGEST = 3, 50, 200


class Brief(BaseModel):
    name: str
    connection: str
    place: str | None = None
    at: float
    #: When the cluster had last answered. A look that finds nothing new is not written down.
    seen_at: float = 0
    outage_since: float | None = None
    counts: dict[str, int] = Field(default_factory=dict)
    #: How many jobs wait for each of the commonest causes.
    waits: list[tuple[str, int]] = Field(default_factory=list)
    #: How many jobs have had an attempt fail, for each reason and on each of the worst nodes.
    reasons: dict[str, int] = Field(default_factory=dict)
    nodes: dict[str, int] = Field(default_factory=dict)


def of(
    ledger: Ledger, progress: SlotProgress, board: StageView, view: Mapping[str, Any], results: Iterable[JobStatus] = ()
) -> Brief:
    """``results`` are those of a stage that has ended."""
    accepted = (each.submitted_at for each in ledger.submissions if each.native_id)
    return Brief(
        name=ledger.stage_name,
        connection=ledger.conn_id or ledger.scheduler,
        place=view["place"].get("title"),
        at=view["at"],
        seen_at=max([ledger.looked_at, *accepted]),
        outage_since=board.outage_since or ledger.current.stalled_since,
        counts=view["status"]["counts"],
        waits=[(why[:_LONGEST], count) for why, count in _waits(ledger, progress, board).most_common(_MOST_WAITS)],
        reasons=_by_reason(ledger, progress),
        nodes={node[:_LONGEST]: count for node, count in _by_node(ledger, board, results).most_common(_MOST_NODES)},
    )


def allocation_note(ledger: Ledger, observations: Mapping[int, Observation]) -> str | None:
    """What the scheduler says of a queued allocation."""
    seen = (observations.get(min(each.slots)) for each, _ in ledger.allocations() if each.is_live)
    return next((each.note for each in seen if each and each.state == "queued" and each.note), None)


def _waits(ledger: Ledger, progress: SlotProgress, board: StageView) -> Counter[str]:
    queued = progress.live - progress.running
    packed = queued & Slots.joined(each.live for each in ledger.submissions if each.queue)
    # A packed job is queued at once, and its runner waits for its parents.
    behind = packed & ledger.graph.descendants(progress.unfinished) if packed and ledger.after else Slots()
    queued, packed = queued - behind, packed - behind
    waits = Counter({"waiting for an earlier job": len(progress.waiting) + len(behind)})
    waits[_why_not_submitted(ledger, progress)] += len(progress.due)
    if any(each.running for each, _ in ledger.allocations()):
        waits["waiting for room in an allocation"] += len(packed)
    else:
        waits[": ".join(filter(None, ["waiting for an allocation", board.allocation_note]))] += len(packed)
    noted: Counter[str] = Counter()
    for each in ledger.watched():
        if not each.queue and (row := board.rows.get(each.token)):
            noted.update(row.why_queued())
    waits["in the scheduler's queue"] += len(queued) - len(packed) - noted.total()
    return +waits + noted


def _why_not_submitted(ledger: Ledger, progress: SlotProgress) -> str:
    current, most = ledger.current, ledger.rules.max_concurrent
    causes = {
        "waiting for an environment to be built": current.building,
        "held back by the site's cap on submitted jobs": current.submit_limit is not None,
        "held back by policy.max_core_hours": current.hours_awaited,
        "held back by policy.max_concurrent": most and len(progress.live) >= most,
    }
    return next((why for why, holds in causes.items() if holds), "not submitted yet")


def _by_reason(ledger: Ledger, progress: SlotProgress) -> dict[str, int]:
    """The end of a slice is no failure. A stage that grows forgets its submissions, but not its verdicts."""
    failed: dict[str, Slots] = defaultdict(Slots)
    for each in (each for each in ledger.submissions if not each.is_for_the_stage):
        for outcome in filter(_is_failure, each.ended):
            failed[outcome] |= each.ended[outcome] - each.ended_by(ledger.rules.continue_on)
    for outcome in filter(_is_failure, progress.ended):
        failed[outcome] |= progress.ended[outcome]
    return {outcome: len(slots) for outcome, slots in failed.items() if slots}


def _by_node(ledger: Ledger, board: StageView, results: Iterable[JobStatus]) -> Counter[str]:
    """The ledger has the nodes that a scheduler names. Of a packed job it has only the first."""
    told: dict[str, set[str | None]] = defaultdict(set)
    attempts = [(each["name"], each) for each in board.results.values()]
    for job in (job for job in results if job.stage_id == ledger.stage_id and (job.reason or job.history)):
        last = job.model_dump(include={"status", "reason", "return_code", "nodes"})
        attempts += [(job.name, each) for each in (*job.history, last)]
    blameless = bad_nodes.blameless(ledger)
    for name, each in attempts:
        if each["status"] == "failed" and each["reason"] not in blameless and each["return_code"] not in blameless:
            for node in each.get("nodes") or ():
                told[node].add(name)
    noted = Counter({node: len(slots) for node, slots in bad_nodes.failures(ledger).items()})
    return noted | Counter({node: len(names) for node, names in told.items()})


def _is_failure(outcome: str) -> bool:
    return status_of(outcome) == "failed"
