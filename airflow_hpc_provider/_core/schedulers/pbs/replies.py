"""Reads ``qstat -f``. Its tables cut ids short, and its JSON can be malformed or leave jobs out."""

import contextlib
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.observations import Observation, unknown_state
from airflow_hpc_provider._core.schedulers.batch.terms import Row
from airflow_hpc_provider._core.schedulers.pbs.options import seconds, size
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: Holds a job's label. Variables are all that a running subjob keeps of its submission, and qalter leaves them be.
LABEL = "AIRFLOW_HPC_JOB"
_WANTED = "job_state|substate|comment|[Ee]xit_status|(s|obit|start_|comp_|estimated.start_)time|resources_used.[a-z]+"
#: Joins wrapped lines and keeps what is read here. The other variables may be secrets, and stay on the login node.
FILTER = rf"""awk 'function put() {{
    if (line ~ /^    Variable_List = /) {{
        if (match(line, /[ ,]{LABEL}=hpc-[0-9a-f]+/)) print "    label = " substr(line, RSTART + 1, RLENGTH - 1)
    }} else if (line !~ /^[ \t]/ ? line != "" && (!jobs || line ~ /^Job Id: /) : line ~ wanted) print line
    if (line ~ /^Job Id: /) jobs = 1
}}
/^\t/ {{ line = line substr($0, 2); next }} {{ put(); line = $0 }} END {{ put() }}' \
wanted='^    ({_WANTED}) = '"""
#: What qstat exits with if it does not know one of the jobs, or knows it only with -x. The rest of its reply holds.
GONE = (153, 35)

_ID = re.compile(r"(\d+)(\[(\d*)\])?(?:\.\S+)?\s*")
_LIVE = {
    **dict.fromkeys("QT", ("queued", None)),
    "H": ("queued", "held"),
    "W": ("queued", "waiting for its start time or its files"),
    **dict.fromkeys("REB", ("running", None)),
    **dict.fromkeys("SU", ("running", "suspended")),
    "M": ("unknown", "was moved to another PBS server"),
}
_PBS_EXITS = {
    **dict.fromkeys([-26, -27], "out_of_memory"),
    **dict.fromkeys([-28, -29], "timeout"),
    **dict.fromkeys([-1, -2, -3, -4, -14, -20, -30], "node_failure"),
}
_TORQUE_EXITS = {
    -10: "out_of_memory",
    **dict.fromkeys([-11, -12], "timeout"),
    **dict.fromkeys([-1, -2, -3, -4, -13], "node_failure"),
    271: "cancelled",
}
# A subjob of which PBS has no record any more is shown with its array's attributes, but for this comment.
_SUBJOBS = {"Subjob finished": "completed", "Subjob failed": "exit_code", "Subjob terminated": "cancelled"}
_TERMINATED = "91"


def rows(reply: Reply, arrays: Collection[str], *, torque: bool) -> list[Row]:
    """``arrays`` are the labels of our own arrays, which go by their bare number. Any other is ``7[]``."""
    before, *records = re.split(r"^Job Id: ", reply.text, flags=re.MULTILINE)
    gone = reply.code in GONE and re.search("Unknown Job Id|Job has finished", reply.err)
    if reply.code and not gone:
        raise ClusterUnreachable(f"qstat failed: {reply.complaint}")
    # An empty queue prints nothing. A banner may stand in its place only if the server has been seen to answer.
    if not records and before.strip() and not gone and not re.search(r"^Server: ", before, re.MULTILINE):
        raise UnreadableReply(f"qstat printed no jobs, but: {before.strip()[-200:]!r}")
    found = []
    for record in records:
        head, _, body = record.partition("\n")
        job = dict(re.findall(r"^    (\S+) = (.*)", body, re.MULTILINE)[::-1])
        if not (named := _ID.fullmatch(head)) or "job_state" not in job:
            raise UnreadableReply(f"qstat printed a job that cannot be read: {record[:200]!r}")
        if named[2] != "[]":
            label = job.get("label", "").partition("=")[2]
            own = "[]" if named[2] and label not in arrays else ""
            found.append(_row(named[1] + own, label, [int(named[3])] if named[2] else None, job, torque))
    return found


def _row(number: str, label: str, elements: list[int] | None, job: Mapping[str, str], torque: bool) -> Row:
    letter, comment = job["job_state"].strip(), job.get("comment", "").strip()
    if letter in _LIVE:
        state, note = _LIVE[letter]
        if state != "queued":
            return Row(number, label, Observation(state, note=note), elements)
        # A waiting subjob shows its array's comment, which may be about the others.
        why = "" if comment.startswith(("Job Array Began", "Job run at")) else comment.removeprefix("Not Running: ")
        note = ": ".join(filter(None, [note, why])) or None
        waiting = Observation(state, note=note, started_at=_moment(job.get("estimated.start_time")))
        return Row(number, label, waiting, elements)
    if letter not in ("F", "X", "C"):
        return Row(number, label, unknown_state(letter), elements)
    if comment in _SUBJOBS:
        return Row(number, label, Observation(_SUBJOBS[comment]), elements)
    status = job.get("Exit_status", job.get("exit_status", ""))
    code = int(status) if re.fullmatch(r"-?\d+", status) else None
    state = (_TORQUE_EXITS if torque else _PBS_EXITS).get(code or 0, "exit_code" if code else "completed")
    if state in ("exit_code", "completed") and (code is None or (job.get("substate") == _TERMINATED and not torque)):
        state = "cancelled"
    # The scheduler itself deletes a job only to preempt it.
    if state in ("exit_code", "cancelled") and "terminated by Scheduler@" in comment:
        state = "preempted"
    note = f"was ended by PBS with the status {code}" if code and code < 0 and state == "exit_code" else None
    started, ended = job.get("stime", job.get("start_time")), job.get("obittime", job.get("comp_time"))
    cores = job.get("resources_used.ncpus", "")
    return Row(
        number,
        label,
        Observation(state, note=note, started_at=_moment(started), ended_at=_moment(ended)),
        elements,
        # PBS adds 256 to a signal's number, where a shell adds 128.
        code=None if code is None or code < 0 else code - 128 * (code > 256),
        cpu_seconds=seconds(job.get("resources_used.cput")),
        peak_memory_bytes=size(job.get("resources_used.mem")) or None,
        cores=int(cores) if cores.isdecimal() else None,
    )


def _moment(text: str | None) -> float | None:
    """qstat is run in UTC."""
    with contextlib.suppress(ValueError):
        return datetime.strptime((text or "").strip(), "%a %b %d %H:%M:%S %Y").replace(tzinfo=UTC).timestamp()
    return None
