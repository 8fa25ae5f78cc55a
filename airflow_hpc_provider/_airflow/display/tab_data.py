"""A stage as the HPC tab reads it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_hpc_provider._airflow.display import allocations, summary
from airflow_hpc_provider._airflow.display.stage_view import StageView
from airflow_hpc_provider._airflow.display.wording import request_text
from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress
from airflow_hpc_provider._core.engine.views.stage_result import shown_slots
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import UPSTREAM_FAILED
from airflow_hpc_provider._core.model.slots import Slots, format_ranges
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider.models.results import JobStatus


def view_of(
    ledger: Ledger, progress: SlotProgress, board: StageView, status: dict[str, Any], place: dict[str, str | None]
) -> dict[str, Any]:
    """The board of a stage that is not listed has no jobs. The tab gets ``outcomes`` and ``sets`` instead."""
    is_listed = ledger.is_listed

    def ranges(slots: Slots) -> str:
        return format_ranges(slots) if is_listed else ""

    def each_as_ranges(groups: Mapping[Any, Slots]) -> dict[Any, str]:
        return {key: format_ranges(slots) for key, slots in groups.items() if is_listed}

    unsent = Slots.joined(submission.slots for submission in ledger.unconfirmed()) & ledger.slots
    return {
        "name": ledger.stage_name,
        "place": place,
        "status": status,
        "at": time.time(),
        "try": ledger.current.number,
        "opening": ledger.current.opening,
        "grows": ledger.gives_early,
        "max_concurrent": ledger.rules.max_concurrent,
        "max_slices": ledger.rules.max_slices if ledger.rules.continue_on else None,
        "allocations": allocations.rows(ledger),
        "outcomes": None if is_listed else {outcome: len(slots) for outcome, slots in progress.ended.items()},
        "sets": None if is_listed else _sets(progress),
        "due": ranges(progress.due | progress.waiting | unsent),
        "waiting": ranges(progress.waiting),
        "doomed": ranges(progress.ended.get(UPSTREAM_FAILED, Slots())),
        "continuing": ranges(progress.continuing),
        "settled": each_as_ranges(ledger.logs.verdicts),
        "after": each_as_ranges(ledger.after),
        "gathers": each_as_ranges({slot: quorums.parents_of(ledger, slot) for slot in ledger.quorums if is_listed}),
        "not_reused": each_as_ranges(ledger.not_reused),
        "board": board.dump(),
    }


def failures_of(ledger: Ledger, jobs: Mapping[int, FrozenJob], failures: Sequence[JobStatus]) -> list[dict[str, Any]]:
    """The first ones of a stage that is not listed, when it has ended."""
    slots = {jobs[slot].name: slot for slot in shown_slots(ledger) if slot in jobs}
    return [
        {"name": job.name, "slot": slots.get(str(job.name)), "reason": job.reason, "native_id": job.native_id} | details
        for job, details in zip(failures, summary.details_of(failures), strict=True)
    ]


def roster_of(jobs: Sequence[FrozenJob]) -> dict[str, Any]:
    requests: dict[str, int] = {}
    asks = [requests.setdefault(request_text(job.request), len(requests)) for job in jobs]
    outputs: dict[tuple[OutputSpec, ...], int] = {}
    writes = [outputs.setdefault(job.outputs, len(outputs)) for job in jobs]
    return {
        "names": [job.name for job in jobs],
        "slots": [job.slot for job in jobs],
        "requests": list(requests),
        "asks": asks,
        # Not where they are downloaded to, which may hold a secret.
        "outputs": [
            [each.model_dump(exclude={"download_to"}) | {"downloaded": bool(each.download_to)} for each in some]
            for some in outputs
        ],
        "writes": writes,
    }


def _sets(progress: SlotProgress) -> dict[str, str]:
    """By state or outcome, all that the tab knows of a large stage's jobs."""
    sets = {**progress.ended, "running": progress.running, "queued": progress.unfinished - progress.running}
    return {state: slots.as_roaring() for state, slots in sets.items() if slots}
