"""The one place that weighs a scheduler's word on a job against the job's own exit record."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED, RECALLED
from airflow_hpc_provider._core.staging.records import Record

_NO_RECORD = "left no exit record; its node may have died, or the disk may be full"
_DIED_OF_WARNING = "ran out of time: it does not handle USR1, so the warning (policy.warn_before) ended it"
# A scheduler's clock for a job starts before the login shell, and the wrapper's after it.
_LOGIN_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Evidence:
    """All that is known of a job that the scheduler no longer shows as live."""

    #: None if the scheduler has forgotten the job. ``exit_code`` stands for any failure with no reason given.
    said: Observation | None
    record: Record | None = None
    #: How often the scheduler has started it again. An earlier run's record says nothing.
    restarts: int = 0
    #: A reason that the scheduler wrote into the job's output.
    logged: str | None = None
    #: The outcomes of a record that explain the scheduler's failure better than it does itself.
    explained_by: Collection[str] = ()
    #: The ending where a record is needed and there is none, if the service's habits tell more than ``lost``.
    unrecorded: Observation | None = None
    #: Its limit in seconds, where the scheduler does not say that a job has reached it.
    walltime: int | None = None


def verdict(evidence: Evidence) -> Observation:
    ending, limit = _weighed(evidence), evidence.walltime
    ran = ending.ended_at - ending.started_at if ending.started_at and ending.ended_at else 0
    if limit and ending.state in ("exit_code", "cancelled") and ran >= max(limit - _LOGIN_SECONDS, limit / 2):
        return replace(ending, state="timeout")
    return ending


def _weighed(evidence: Evidence) -> Observation:
    said, record, logged = evidence.said or Observation("lost"), evidence.record, evidence.logged
    if record and record.restarts < evidence.restarts:
        record = None
    if record:
        said = replace(
            said,
            started_at=record.started_at,
            ended_at=record.ended_at,
            code=record.code,
            nodes=said.nodes or record.nodes,
        )
        if record.early:
            return Observation(RECALLED)
    if said.state == "unknown":
        return replace(said, state="lost", provisional=True)

    failed = evidence.said is not None and said.state != COMPLETED and not said.is_live
    vague = not failed or said.state == "exit_code"
    if vague and record and record.died_of_warning:
        return replace(said, state="timeout", provisional=said.is_live, note=_DIED_OF_WARNING)
    if (
        failed
        and record
        and (
            record.outcome in evidence.explained_by
            or (vague and (record.timed_out or record.stalled or record.changed_input))
        )
    ):
        return replace(said, state=record.outcome, provisional=False, note=None)
    # A scheduler that kills for memory may call that a cancellation.
    if logged and said.state != COMPLETED and (vague or logged == "out_of_memory"):
        return replace(said, state=logged, note=None)
    if record and not failed:
        # A history lags behind the queue, so one that still says "live" may yet report a failure.
        return replace(said, state=record.outcome, provisional=said.is_live, note=None)
    if record or not vague:
        return said
    ending = evidence.unrecorded or Observation(said.state if failed else "lost", True, _NO_RECORD)
    return replace(ending, started_at=said.started_at, ended_at=said.ended_at, nodes=said.nodes)
