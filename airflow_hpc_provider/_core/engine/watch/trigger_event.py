"""The event in which a trigger hands a stage back to a worker: what it saw, and why it stopped."""

from typing import Any

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.engine.decide.progress import accept
from airflow_hpc_provider._core.model.faults import StageGone, UnknownFormat, require_format
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.older_ledgers import renamed
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.packing import PUBLISHED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Standing, Submission
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

FORMAT = 2
#: Wakes a worker, and tells it nothing.
NOTHING = {"version": FORMAT, "stage_id": "", "looked_at": 0}

_FOUND_BY_READING = ("bad_output", "missing_output", "lost")

_ERRORS: dict[str, type[HpcError]] = {
    "unreachable": ClusterUnreachable,
    "gone": StageGone,
    "format": UnknownFormat,
}


class _Event(BaseModel):
    stage_id: str
    looked_at: float
    submissions: dict[str, Standing] = Field(default_factory=dict)
    withdrawn: Slots = Field(default_factory=Slots)
    cancelled_at: float | None = None
    throttle_refusal: str | None = None
    empty_allocations: int = 0
    gave_up: tuple[str, str] | None = None
    over_budget: Slots = Field(default_factory=Slots)
    passed_on: dict[str, int] = Field(default_factory=dict)
    has_reports: bool = False
    error: tuple[str, str] | None = None


def event_of(ledger: Ledger, tokens: set[str], error: HpcError | None) -> dict[str, Any]:
    """``tokens`` are those of the submissions that were live when the trigger began."""
    kind = next((name for name, each in _ERRORS.items() if isinstance(error, each)), "other")
    # A runner may have taken jobs from a queue that was not known to be there.
    tokens = tokens.union(*(own.held for sub, own in ledger.allocations() if sub.token in tokens))
    event = _Event(
        stage_id=ledger.stage_id,
        looked_at=ledger.looked_at,
        submissions={
            sub.token: Standing(**{field: getattr(sub, field) for field in Standing.model_fields})
            for sub in ledger.submissions
            if sub.token in tokens or sub.ended_by(_FOUND_BY_READING)
        },
        withdrawn=ledger.current.withdrawn,
        cancelled_at=ledger.current.cancelled_at,
        throttle_refusal=ledger.throttle_refusal,
        empty_allocations=ledger.current.empty_allocations,
        gave_up=ledger.current.gave_up,
        over_budget=ledger.current.over_budget,
        passed_on=ledger.current.passed_on,
        has_reports=ledger.search.has_reports,
        error=None if error is None else (kind, str(error)),
    )
    return {"version": FORMAT, **event.model_dump(mode="json", exclude_defaults=True)}


def take_event(ledger: Ledger, payload: dict[str, Any]) -> None:
    """Write an event into the ledger, then raise the error that it carries."""
    require_format("The trigger's event", payload.get("version"), FORMAT)
    event = _Event.model_validate(payload if payload["version"] == FORMAT else renamed(payload))
    if event.stage_id != ledger.stage_id:
        return
    for submission in ledger.submissions:
        if (progress := event.submissions.get(submission.token)) and submission.is_live:
            if progress.allocation and submission.allocation:
                # Only a worker sets it, and an event of the first format lacks it.
                progress.allocation.lanes = submission.allocation.lanes
            for field, value in progress:
                setattr(submission, field, value)
            if submission.queue:
                accept(submission, PUBLISHED)
        elif progress:
            _take_faults(submission, progress)
    ledger.looked_at = max(ledger.looked_at, event.looked_at)
    ledger.current.withdrawn |= event.withdrawn
    ledger.current.cancelled_at = event.cancelled_at or ledger.current.cancelled_at
    ledger.throttle_refusal = event.throttle_refusal or ledger.throttle_refusal
    ledger.current.empty_allocations, ledger.current.gave_up = (
        event.empty_allocations,
        event.gave_up or ledger.current.gave_up,
    )
    ledger.current.closed |= event.gave_up is not None or not event.over_budget <= ledger.current.over_budget
    ledger.current.over_budget |= event.over_budget
    ledger.current.passed_on |= event.passed_on
    ledger.search.has_reports |= event.has_reports
    if event.error:
        raise _ERRORS.get(event.error[0], HpcError)(event.error[1])


def _take_faults(submission: Submission, progress: Standing) -> None:
    """It had ended before the trigger began, which has since read its jobs' files."""
    seen = submission.model_copy(update=dict(progress))
    for outcome in _FOUND_BY_READING:
        for slot in seen.ended_by([outcome]) & submission.ended_by([COMPLETED]):
            submission.end({slot}, outcome, seen.note_on(slot, outcome))
