"""When a stage is next looked at. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.engine.decide.progress import cancelling
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Site

# A stage is looked at every tenth of its age, and its files are watched for hints in between while it is young.
_SLOWING = 10
FIRST_LOOK = 5
_YOUTH = 300
# Each look costs the triggerer CPU, so a crowd of young stages is looked at less often than one.
_LOOKS_A_SECOND = 80
# A fresh cancel does not wait for a site's longer floor: the worker that asks may have seconds to live.
URGENT_FLOOR = 2
_URGENT_FOR = 60


class Appointment(NamedTuple):
    due: float
    urgent: bool
    young_until: float


def appointment(
    ledger: Ledger, site: Site, now: float, by: float | None, failed_at: float | None, poll_seconds: float, crowd: int
) -> Appointment:
    """``failed_at`` is the time of the stage's last look if that failed, so that it is not repeated any sooner.

    ``crowd`` is the number of stages that share the polls.
    """
    cancelled_at = ledger.current.cancelled_at or 0
    # These times may be from another machine, whose clock is ahead.
    born = min(max(ledger.submissions[-1].submitted_at if ledger.submissions else 0, cancelled_at), now)
    if ledger.current.building:
        born = min(max(born, ledger.current.worked_at), now)
    looked_at = min(ledger.looked_at, now)
    stopping = bool(cancelling(ledger))
    if stopping and (looked_at <= cancelled_at or failed_at) and now < cancelled_at + _URGENT_FOR:
        return Appointment(looked_at + min(site.min_poll_interval, URGENT_FLOOR), True, 0)

    # A job that ends just as one poll begins is reported when the next has finished.
    longest = max(ledger.rules.poll_interval - 2 * poll_seconds, ledger.rules.poll_interval / 2)
    shortest = 0 if stopping else max(FIRST_LOOK, crowd / _LOOKS_A_SECOND)
    gap = min(max((now - born) / _SLOWING, shortest), longest)
    if any(submission.awaiting_evidence for submission in ledger.submissions):
        gap = min(gap, site.grace_period / _SLOWING)
    due = max(looked_at, born, failed_at or 0) + gap
    # The last look may have been another process's, which this one's watcher knows nothing of.
    return Appointment(max(min(due, by or due), looked_at + site.min_poll_interval), False, born + _YOUTH)


def next_poll(
    appointments: Sequence[Appointment], floor: float, polled_at: float, quiet_until: float, hinted_at: float
) -> float:
    """One poll serves all, at the earliest of their times or of a hint, as the floor and a backoff allow."""
    if urgent := [each.due for each in appointments if each.urgent]:
        return max(min(urgent), polled_at + min(floor, URGENT_FLOOR))
    return max(min(hinted_at, *(each.due for each in appointments)), polled_at + floor, quiet_until)
