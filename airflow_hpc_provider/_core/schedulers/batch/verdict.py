"""Weighs the scheduler's word on a job against the job's own exit record."""

from collections.abc import Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.batch.dialect import Row
from airflow_hpc_provider._core.staging.records import Record

_NO_RECORD = "left no exit record; its node may have died, or the disk may be full"
_PRECEDENCE = ("running", "queued", "unknown")


def judge(row: Row | None, record: Record | None, logged: str | None) -> Observation:
    """The ending of a job that the queue does not show as live.

    ``row`` is from the queue or, failing that, from the history. ``logged`` is a reason that the scheduler
    wrote into the job's output.
    """
    if record and row and record.restarts < row.restarts:
        record = None
    said = row.observation if row else Observation("lost")
    if record:
        said = replace(said, started_at=record.started_at, ended_at=record.ended_at)

    if row and said.state == "unknown":
        return replace(said, state="lost", provisional=True)
    if row and said.state not in (COMPLETED, "exit_code", *LIVE_STATES):
        # A scheduler that kills for memory may call that a cancellation.
        return replace(said, state=logged if logged == "out_of_memory" else said.state)
    if said.state == "exit_code":
        if record and record.outcome == "timeout":
            return replace(said, state="timeout")
        if logged or record:
            return replace(said, state=logged or "exit_code")
        return replace(said, provisional=True, note=_NO_RECORD)

    # The history lags behind the queue, so one that still says "live" may yet report a failure.
    lagging = said.state in LIVE_STATES
    if logged and said.state != COMPLETED:
        return replace(said, state=logged, note=None)
    if record:
        return replace(said, state=record.outcome, provisional=lagging, note=None)
    return replace(said, state="lost", provisional=True, note=_NO_RECORD)


def as_one(rows: Sequence[Row]) -> Row:
    """A script's own array is live while any element is, and complete only when every element is."""
    if len(rows) == 1:
        return rows[0]

    def rank(row: Row) -> int:
        state = row.observation.state
        if state in _PRECEDENCE:
            return _PRECEDENCE.index(state)
        return len(_PRECEDENCE) + (state == COMPLETED)

    peaks = [row.peak_memory_bytes for row in rows if row.peak_memory_bytes]
    times = [row.cpu_seconds for row in rows if row.cpu_seconds]
    return replace(
        min(rows, key=rank),
        cores=sum(row.cores or 0 for row in rows),
        cpu_seconds=sum(times) or None,
        peak_memory_bytes=max(peaks, default=None),
    )
