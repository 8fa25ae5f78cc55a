"""Keeps a stage within ``max_core_hours``. Pure."""

import math
from collections.abc import Sequence

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import RECALLED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Price, Submission


def price_of(ledger: Ledger, request: Request | None) -> Price | None:
    """None without a budget."""
    if request is None or ledger.rules.max_core_hours is None:
        return None
    return Price(cores=request.cores, walltime=request.walltime or 0)


def charge(submission: Submission, slot: int, seen: Observation) -> None:
    """Before the job's end is written down. One that may have run for an unknown time costs its whole walltime."""
    if submission.price is None:
        return
    has_run = slot in submission.running or (submission.allocation and submission.allocation.read)
    if seen.started_at and seen.ended_at:
        submission.seconds += max(seen.ended_at - seen.started_at, 0)
    elif has_run or seen.state not in ("cancelled", RECALLED):
        submission.seconds += submission.price.walltime


def spent_by(submission: Submission) -> float:
    """Its live jobs count at their walltime."""
    price = submission.price
    return price.cores * submission.seconds / 3600 + price.hours * len(submission.live) if price else 0


def room(ledger: Ledger) -> float:
    """The core hours that are left."""
    if ledger.rules.max_core_hours is None:
        return math.inf
    return ledger.rules.max_core_hours - ledger.forgotten_core_hours - sum(map(spent_by, ledger.submissions))


def how_many(hours: float, price: Price | None, wanted: int) -> int:
    return min(max(math.floor(round(hours / price.hours, 9)), 0), wanted) if price and price.hours else wanted


def within(ledger: Ledger, planned: Sequence[Submission]) -> tuple[list[Submission], Slots]:
    """Cuts submissions down to what fits. Also gives the jobs that would not fit even alone."""
    left = whole = room(ledger)
    fitting, too_dear = [], Slots()
    for submission in planned:
        if not how_many(whole, submission.price, 1):
            too_dear |= submission.slots
        elif count := how_many(left, submission.price, len(submission.slots)):
            submission.slots = submission.slots.first(count)
            submission.left_out = {slot: gap for slot, gap in submission.left_out.items() if slot in submission.slots}
            left -= spent_by(submission)
            fitting.append(submission)
    return fitting, too_dear
