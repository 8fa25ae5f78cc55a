"""Reads slurmrestd's lists of jobs, in any version, as the rows that squeue and sacct would give."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.schedulers.batch.terms import Row, Ticket
from airflow_hpc_provider._core.schedulers.slurm import replies

_Job = Mapping[str, Any]

_KEPT = (
    *("job_id", "array_job_id", "array_task_id", "array_task_string", "het_job_id", "job_state", "exit_code"),
    *("restart_cnt", "start_time", "end_time", "state_reason", "command", "name", "comment", "user_name", "nodes"),
)
# Newer versions give a job's flags beside its state. squeue shows the first of these in its place.
_FLAGS = (
    *("COMPLETING", "STAGE_OUT", "CONFIGURING", "RESIZING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD"),
    *("SPECIAL_EXIT", "STOPPED", "REVOKED", "RESV_DEL_HOLD", "SIGNALING"),
)


def trim(item: dict[str, Any]) -> dict[str, Any]:
    return {key: item[key] for key in _KEPT if key in item} if "job_state" in item else item


def own(jobs: Sequence[_Job], user: str, tickets: Sequence[Ticket]) -> list[_Job]:
    """Those of ``tickets`` also by their ids, since slurmrestd may know their owner by another name, or by none."""
    ids = {ticket.id for ticket in tickets}
    sought = [ticket.submission.token for ticket in tickets if not ticket.submission.native_id]
    with _reading():
        return [
            job
            for job in jobs
            if job["user_name"] == user or _id(job) in ids or any(token in _label(job) for token in sought)
        ]


def queue_rows(jobs: Sequence[_Job], tickets: Sequence[Ticket], cancelled: Mapping[str, Set[int]]) -> list[Row]:
    """``cancelled`` has, by token, the elements that Slurm has agreed to cancel."""
    rows, cut = [], []
    with _reading():
        for job in jobs:
            state, tasks = _state(job["job_state"]), job["array_task_string"] or _text(job["array_task_id"])
            start, end = (str(number(job[key]) or "") for key in ("start_time", "end_time"))
            row = Row(
                id=_id(job),
                label=_label(job),
                observation=replies.observation(state, job["state_reason"], start, end, job.get("nodes") or ""),
                elements=replies.elements(tasks.rpartition(",")[0] if "..." in tasks else tasks),
                code=_code(job["exit_code"]),
                restarts=number(job["restart_cnt"]) or 0,
                lacks_nodes=replies.lacks_nodes(state, job["state_reason"]),
            )
            rows.append((row, state == "REVOKED", bool(end) and start == end))
            if "..." in tasks:
                cut.append(row)
    found = replies.without_copies(rows)
    return found + list(_unlisted(cut, found, tickets, cancelled))


def history_rows(jobs: Sequence[_Job], tickets: Sequence[Ticket]) -> list[Row]:
    labels, rows = replies.labels_by_name(tickets), []
    with _reading():
        for job in jobs:
            if (state := _state(job["state"]["current"])) == "REVOKED":
                continue
            array, steps, name = job["array"], job.get("steps") or (), job["name"] or ""
            own_id = str(number(job["het"]["job_id"]) or number(array["job_id"]) or job["job_id"])
            start, end = (str(number(job["time"][key]) or "") for key in ("start", "end"))
            used = [step["time"]["total"] for step in steps]
            rows.append(
                Row(
                    id=own_id,
                    label=labels.get((own_id, name), name),
                    observation=replies.observation(state, "", start, end),
                    elements=_mask(array["task"]) if array["task"] else replies.elements(_text(array["task_id"])),
                    # 22.05 gives 0 for every job.
                    code=_code(job["exit_code"]) if "signal" in job["exit_code"] else None,
                    cores=_count(job["tres"]["allocated"], "cpu") or None,
                    cpu_seconds=sum(each["seconds"] + each["microseconds"] / 1e6 for each in used),
                    peak_memory_bytes=max((_count(e["tres"]["requested"]["max"], "mem") for e in steps), default=0)
                    or None,
                )
            )
    return rows


def number(value: Any) -> int | None:
    """Newer versions wrap a number that may be unset."""
    if isinstance(value, dict):
        value = value["number"] if value["set"] else None
    return None if value is None else int(value)


def _unlisted(
    cut: Sequence[Row], rows: Sequence[Row], tickets: Sequence[Ticket], cancelled: Mapping[str, Set[int]]
) -> Iterator[Row]:
    """slurmrestd cuts a list of waiting elements at 64 characters. Any of the later ones may be waiting too."""
    arrays = {each.id: each.submission for each in tickets if each.is_array}
    shown: dict[str, set[int]] = defaultdict(set)
    for row in rows if cut else ():
        shown[row.id].update(row.elements or ())
    for row in cut:
        if submission := arrays.get(row.id):
            later = set(range(max(row.elements or [0]) + 1, len(submission.slots) + 1))
            yield replace(row, elements=sorted(later - shown[row.id] - set(cancelled.get(submission.token, ()))))
        else:
            yield replace(row, elements=None)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise UnreadableReply(f"slurmrestd listed a job that cannot be read: {error!r}") from None


def _id(job: _Job) -> str:
    return str(number(job["het_job_id"]) or number(job["array_job_id"]) or job["job_id"])


def _label(job: _Job) -> str:
    return "|".join(job[key] or "" for key in ("command", "name", "comment"))


def _text(value: Any) -> str:
    return "" if (found := number(value)) is None else str(found)


def _state(value: Any) -> str:
    words: list[str] = [value] if isinstance(value, str) else value
    return next((flag for flag in _FLAGS if flag in words), words[0])


def _code(value: Any) -> int:
    if not isinstance(value, dict):
        return replies.exit_code(int(value))
    signal = number(value["signal"].get("id", value["signal"].get("signal_id")))
    return 128 + signal if signal else number(value["return_code"]) or 0


def _mask(text: str) -> list[int] | None:
    """Accounting keeps the elements that never started as one bit each."""
    if not text.startswith("0x"):
        return replies.elements(text)
    return [at for at, bit in enumerate(reversed(f"{int(text, 16):b}")) if bit == "1"]


def _count(resources: Sequence[_Job], kind: str) -> int:
    return next((int(each["count"] or 0) for each in resources if each["type"] == kind), 0)
