"""What the tab says of a packed stage's allocations."""

from typing import Any

from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.model.ledger import Ledger

_MOST = 200


def rows(ledger: Ledger) -> list[dict[str, Any]]:
    """The latest ones. ``full`` is the share of an allocation that its running jobs take up."""
    found = []
    for submission, own in ledger.allocations()[-_MOST:]:
        (slot,) = submission.slots
        running = [
            (len(held & sub.running), sub.queue.width) for sub, held in autoscale.held_by(ledger, own) if sub.queue
        ]
        found.append(
            {
                "id": submission.native_id,
                "state": submission.outcome_of(slot) or ("running" if submission.running else "queued"),
                "submitted_at": submission.submitted_at,
                "taken": sum(map(len, own.held.values())),
                "running": sum(count for count, _ in running),
                "full": round(min(sum(count / width for count, width in running), 1), 3),
            }
        )
    return found
