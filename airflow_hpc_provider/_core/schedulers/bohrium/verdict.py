"""Reads what Bohrium says of a job, and weighs it against the job's own exit record. Pure."""

import re
from dataclasses import replace

from airflow_hpc_provider._core.model.ledger import Submission
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.schedulers.bohrium.api import Json, number
from airflow_hpc_provider._core.staging.records import Record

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
_EXIT_CODE = re.compile(r"exit\W{0,2}(?:code|status)\W{0,3}(\d{1,3})\b", re.IGNORECASE)


def status_of(row: Json) -> int | None:
    """The finer states may show only in ``webStatus``. It never makes a job final."""
    status, fine = number(row.get("status")), number(row.get("webStatus"))
    return fine if fine == UPLOADING or (fine in STOPPING and status in _LIVE) else status


def while_live(row: Json) -> Observation | None:
    """None for a job that has ended."""
    status = status_of(row)
    if status in (FAILED, FINISHED, STOPPED):
        return None
    return _LIVE[status] if status in _LIVE else Observation("unknown", note=f"has the unknown status {status}")


def is_ours(row: Json, submission: Submission) -> bool:
    """By the token in its name or, should it have been renamed, by its group."""
    if not row.get("jobName") or submission.label in str(row["jobName"]):
        return True
    return number(row.get("jobGroupId")) in submission.handle.get("group", ())


def was_added(detail: Json) -> bool:
    """A job that was only created may show too: as pending, or as failed once it has been killed."""
    if any(detail.get(sign) for sign in ("cmd", "resultUrl", "spendTime", "errorInfo")):
        return True
    return status_of(detail) not in (PENDING, FAILED, STOPPED)


def exit_code(detail: Json) -> int | None:
    """Only one that is not 0: Bohrium also gives 0 for a job that it stopped."""
    named = _EXIT_CODE.search(str(detail.get("errorInfo")))
    return number(detail.get("exitCode")) or (int(named[1]) if named else None) or None


def judge(detail: Json, record: Record | None, submission: Submission) -> Observation:
    """The ending of a job whose status is final."""
    status, said = status_of(detail), str(detail.get("errorInfo") or "")
    cause = next((reason for reason, words in _CAUSES.items() if re.search(words, said, re.IGNORECASE)), None)
    limit = submission.handle.get("minutes")
    if limit and (number(detail.get("spendTime")) or 0) >= 60 * limit and (record is None or record.terminated):
        cause = cause or "timeout"
    seen = Observation("cancelled")
    if record:
        seen = replace(seen, started_at=record.started_at, ended_at=record.ended_at)

    if cause and status != FINISHED:
        return replace(seen, state=cause)
    if status == STOPPED:
        return seen
    if record is None:
        # The results may show a little after the status.
        seen = replace(seen, provisional=not submission.cancelling)
        if status == FINISHED:
            # Bohrium calls a job that was terminated Finished.
            return replace(seen, note="ended before its command had finished, as when it is terminated on Bohrium")
        if exit_code(detail):
            return replace(seen, state="exit_code")
        return replace(seen, state="lost", note="failed on Bohrium with no results, as when it is killed there")
    if status == FAILED and not (record.code or record.terminated or record.timed_out):
        return replace(seen, state="lost", note="exited with code 0, yet Bohrium reports that it failed")
    if submission.handle.get("ignore_exit_code"):
        record = replace(record, code=0)
    return replace(seen, state=record.outcome)
