"""Reads what Bohrium says of a job. Pure."""

import re
from dataclasses import replace

from pydantic import Field

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.references import Notes, SubmissionRef
from airflow_hpc_provider._core.schedulers.bohrium.api import JobId, Json, number
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.verdict import Evidence

FAILED, PENDING, RUNNING, FINISHED, STOPPED, UPLOADING = -1, 0, 1, 2, 5, 8
STOPPING = (4, 6, 7)

_LIVE = {
    PENDING: Observation("queued", note="pending"),
    RUNNING: Observation("running"),
    3: Observation("queued", note="being scheduled"),
    4: Observation("running", note="stopping"),
    6: Observation("running", note="being terminated"),
    7: Observation("running", note="being killed"),
    UPLOADING: Observation("running", note="uploading its results"),
    9: Observation("queued", note="waiting"),
}
_CAUSES = {
    "out_of_memory": r"out of memory|\boom|内存(不足|溢出)",
    "timeout": r"max\w* ?run\w* ?time|time limit|运行超时|最大运行时",
    "preempted": r"preempt|reclaim|\bspot\b|抢占|回收",
    "node_failure": r"(node|machine|instance) (fail|error|lost|down)|(节点|机器)(故障|异常)",
}
# In seconds: Bohrium's clock starts before the job's own.
_HEAD_START = 30
_EXIT_CODE = re.compile(r"exit\W{0,2}(?:code|status)\W{0,3}(\d{1,3})\b", re.IGNORECASE)


class JobNotes(Notes):
    #: The id from create, stored just before the add; and whether the add is known to have gone through.
    job: JobId | None = None
    added: bool = False
    bohr_job: JobId | None = None
    #: Its group's ids, of which Bohrium has two kinds.
    group: list[int] = Field(default_factory=list)
    minutes: int | None = None
    ignore_exit_code: bool = False
    #: For the job's message, where its own record does not tell the whole story.
    code: int | None = None
    #: Bohrium's errorInfo belongs in that message. It may quote a secret, so it is not stored, but asked for again.
    has_error_info: bool = False
    stopped_at: float = 0
    #: How often a terminate has been sent, whatever came of it.
    gentle_tries: int = 0


class GroupNotes(Notes):
    #: By project.
    groups: dict[str, int] | None = None


def status_of(row: Json) -> int | None:
    """The finer states may show only in ``webStatus``, and so may a stop."""
    status, fine = number(row.get("status")), number(row.get("webStatus"))
    return fine if fine in (UPLOADING, STOPPED) or (fine in STOPPING and status in _LIVE) else status


def while_live(row: Json) -> Observation | None:
    """None for a job that has ended."""
    status = status_of(row)
    if status in (FAILED, FINISHED, STOPPED):
        return None
    return _LIVE[status] if status in _LIVE else Observation("unknown", note=f"has the unknown status {status}")


def is_ours(row: Json, submission: SubmissionRef) -> bool:
    """By the token in its name or, should it have been renamed, by its group."""
    if not row.get("jobName") or submission.label in str(row["jobName"]):
        return True
    return number(row.get("jobGroupId")) in JobNotes.of(submission).group


def was_added(detail: Json) -> bool:
    """A job that was only created may show too: as pending, or as failed once it has been killed."""
    if any(detail.get(sign) for sign in ("cmd", "resultUrl", "spendTime", "errorInfo")):
        return True
    return status_of(detail) not in (PENDING, FAILED, STOPPED)


def exit_code(detail: Json) -> int | None:
    """Only one that is not 0: Bohrium also gives 0 for a job that it stopped."""
    named = _EXIT_CODE.search(str(detail.get("errorInfo")))
    return number(detail.get("exitCode")) or (int(named[1]) if named else None) or None


def _reached(limit: int, detail: Json, record: Record | None) -> bool:
    """``spendTime`` may still be short when a job is first seen to have ended, so its own clock counts too."""
    ran = record.ended_at - record.started_at if record else 0
    return (number(detail.get("spendTime")) or 0) >= limit or ran >= limit - min(_HEAD_START, limit / 10)


def evidence(detail: Json, record: Record | None, submission: SubmissionRef) -> Evidence:
    """For a job whose status is final."""
    status, said, notes = status_of(detail), str(detail.get("errorInfo") or ""), JobNotes.of(submission)
    cause = next((reason for reason, words in _CAUSES.items() if re.search(words, said, re.IGNORECASE)), None)
    cut_short = not record or record.terminated
    if notes.minutes and cut_short and _reached(60 * notes.minutes, detail, record):
        cause = cause or "timeout"
    if status == STOPPED or (cause and status != FINISHED):
        return Evidence(Observation(cause or "cancelled"), record)
    # The results may show a little after the status.
    late = not submission.cancelling
    if status == FINISHED and cause == "timeout" and cut_short:
        # Bohrium terminates a job at its maxRunTime.
        return Evidence(Observation("timeout", late and not record), record)
    if status == FINISHED or (record and record.code and notes.ignore_exit_code):
        # Bohrium calls a job that was terminated Finished.
        stopped = Observation(
            "cancelled", late, "ended before its command had finished, as when it is terminated on Bohrium"
        )
        record = replace(record, code=0) if record and notes.ignore_exit_code else record
        return Evidence(Observation(COMPLETED), record, unrecorded=stopped)
    if record:
        failed = Observation("lost", note="exited with code 0, yet Bohrium reports that it failed")
        return Evidence(failed, record, explained_by=("exit_code", "timeout", "cancelled"))
    if exit_code(detail):
        return Evidence(failed := Observation("exit_code", late), unrecorded=failed)
    return Evidence(Observation("lost", late, "failed on Bohrium with no results, as when it is killed there"))
