"""Reads what squeue and sacct say."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model import hosts
from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.observations import Observation, unknown_state
from airflow_hpc_provider._core.model.slots import parse_ranges
from airflow_hpc_provider._core.model.units import parse_memory
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Row, Ticket
from airflow_hpc_provider._core.schedulers.slurm.options import seconds
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import ClusterUnreachable

# The free text stands together, because it may hold the delimiter.
_FIELDS = (
    "ArrayJobID HetJobID ArrayTaskID State exit_code RestartCnt StartTime EndTime Reason Command Name Comment NodeList"
)
_LACKS_NODES = ("ReqNodeNotAvail", "Nodes required", "BadConstraints", "PartitionConfig", "PartitionNodeLimit")
QUEUE_OPTIONS = "--me --all --states=all --Format=" + quote(",".join(f"{name}:|" for name in _FIELDS.split()))
HISTORY_FIELDS = "JobID,State,ExitCode,Start,End,TotalCPU,MaxRSS,AllocCPUS,JobName"

_STATES = {
    **dict.fromkeys(["PENDING", "CONFIGURING", "POWER_UP_NODE", "EXPEDITING", "RESV_DEL_HOLD"], "queued"),
    **dict.fromkeys(["REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "SPECIAL_EXIT"], "queued"),
    **dict.fromkeys(["RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT", "UPDATE_DB"], "running"),
    **dict.fromkeys(["SUSPENDED", "STOPPED"], "running"),
    **dict.fromkeys(["NODE_FAIL", "BOOT_FAIL", "LAUNCH_FAILED", "RECONFIG_FAIL"], "node_failure"),
    **dict.fromkeys(["TIMEOUT", "DEADLINE"], "timeout"),
    "CANCELLED": "cancelled",
    "COMPLETED": "completed",
    "FAILED": "exit_code",
    "OUT_OF_MEMORY": "out_of_memory",
    "PREEMPTED": "preempted",
}
# By the start of Slurm's word for it.
_WAITS = {
    "None": "waiting for the scheduler's next pass",
    "Priority": "jobs of higher priority are ahead",
    "Resources": "waiting for nodes to come free",
    "JobArrayTaskLimit": "at the limit on concurrent jobs",
    "JobHeldUser": "held",
    "JobHeldAdmin": "held by an administrator",
    "BeginTime": "its start time has not come",
    "DependencyNever": "it depends on a job that has failed",
    "Dependency": "waiting for a job that it depends on",
    "PartitionDown": "the partition is down",
    "PartitionInactive": "the partition is inactive",
    "PartitionTimeLimit": "it asks for more time than the partition allows",
    "Partition": "it asks for more than the partition allows",
    "ReqNodeNotAvail": "the nodes it needs are down or reserved",
    "Nodes required": "the nodes it needs are down or reserved",
    "Reservation": "waiting for its reservation",
    "Licenses": "waiting for a licence",
    "QOS": "a limit of its QOS has been reached",
    "Assoc": "a limit of its account has been reached",
    "Max": "a limit of its account has been reached",
}
OUT_OF_REACH = re.compile(
    r"timed out|unable to contact|connect(?:ion)? (?:failure|refused|reset)|zero bytes were|communication|"
    r"transport endpoint|persist(?:ent)?[ _]conn|problem talking|standby mode|munge|protocol authentication|"
    r"unexpected message|dns srv",
    re.IGNORECASE,
)
_ON_A_SIBLING = Observation("running", note="is on another cluster of the federation, which does not answer")
_ROW = re.compile(r"(\d+)\|([^|]*)\|([^|]*)\|([A-Z_]+)\|(\d*)(:\d+)?\|(\d+)\|([^|]*)\|([^|]*)\|([^|]*)\|(.*)")
_PAST = re.compile(
    r"(\d+)(?:\+\d+)?(?:_\[?([\d,:-]+)(?:%\d+)?\]?)?(\.[^|]+)?\|([A-Z_]+)[^|]*\|(\d+):(\d+)"
    + r"\|([^|]*)" * 5
    + r"\|(.*)"
)


def queue_rows(reply: Reply) -> list[Row]:
    lines = reply.text.splitlines()
    if reply.code and not re.search(r"(?:unrecognized|invalid) option", reply.err):
        raise ClusterUnreachable(f"squeue failed: {reply.complaint}")
    # Without the header, garbage would look like an empty queue.
    if not any(line.startswith("ARRAY_JOB_ID|") for line in lines) or "Invalid job format" in reply.err:
        raise UnreadableReply(f"squeue printed no table that can be read: {reply.complaint!r}")
    rows = []
    for line in lines:
        if match := _ROW.match(line):
            job, leader, tasks, state, status, signal, restarts, start, end, reason, label = match.groups()
            # Before 23.02 it is a wait status, and since then "code:signal".
            wait = int(status or 0) << 8 | int(signal[1:]) & 127 if signal else int(status or 0)
            row = Row(
                id=leader if leader.isdecimal() and int(leader) else job,
                label=label,
                observation=observation(state, reason, start, end, label.removesuffix("|").rpartition("|")[2]),
                lacks_nodes=lacks_nodes(state, reason),
                elements=elements(tasks),
                code=exit_code(wait),
                restarts=int(restarts),
            )
            rows.append((row, state == "REVOKED", start == end and end.isdecimal()))
        elif re.search(r"hpc-[0-9a-f]{16}|/launch\.sh", line):
            raise UnreadableReply(f"squeue printed a row that cannot be read: {line[:300]!r}")
    return without_copies(rows)


def without_copies(rows: Sequence[tuple[Row, bool, bool]]) -> list[Row]:
    """Each row comes with whether it is revoked, and whether its start is its end.

    A federation's home cluster keeps a revoked copy of a job. Its times become equal when the job has ended.
    """
    real = [row for row, revoked, _ in rows if not revoked]
    copies = [replace(row, observation=_ON_A_SIBLING) for row, revoked, ended in rows if revoked and not ended]
    shown = {row.id for row in real} if copies else ()
    return real + [row for row in copies if row.id not in shown]


def lacks_nodes(state: str, reason: str) -> bool:
    return state == "PENDING" and reason.startswith(_LACKS_NODES)


def exit_code(wait_status: int) -> int:
    return 128 + (wait_status & 127) if wait_status & 127 else wait_status >> 8


def labels_by_name(tickets: Sequence[Ticket]) -> dict[tuple[str, str | None], str]:
    """Where the history does not show what was submitted, as before 21.08, a script is known by its id and name."""
    return {(ticket.id, BatchNotes.of(ticket.submission).name): ticket.submission.label for ticket in tickets}


def history_rows(reply: Reply, tickets: Sequence[Ticket]) -> list[Row] | None:
    lines = reply.text.splitlines()
    if reply.code and not OUT_OF_REACH.search(reply.err):
        return None
    if reply.code or not any(line.startswith("JobID|") for line in lines):
        raise (ClusterUnreachable if reply.code else UnreadableReply)(f"sacct failed: {reply.complaint}")
    labels = labels_by_name(tickets)
    rows: list[Row] = []
    for match in filter(None, map(_PAST.match, lines)):
        job, tasks, step, state, code, signal, start, end, cpu, memory, cores, name = match.groups()
        if not step and state != "REVOKED":
            whole, _, fraction = cpu.partition(".")
            rows.append(
                Row(
                    id=job,
                    label=labels.get((job, name), name),
                    observation=observation(state, "", start, end),
                    elements=elements(tasks or ""),
                    code=128 + int(signal) if int(signal) else int(code),
                    cores=int(cores) if cores.isdecimal() else None,
                    cpu_seconds=(seconds(whole) or 0) + (float(f"0.{fraction}") if fraction.isdecimal() else 0),
                )
            )
        elif rows and rows[-1].id == job:
            with contextlib.suppress(ValueError):
                peak = int(memory) if memory.isdecimal() else parse_memory(memory)
                rows[-1] = replace(rows[-1], peak_memory_bytes=max(peak, rows[-1].peak_memory_bytes or 0) or None)
    return rows


def elements(text: str) -> list[int] | None:
    ranges = text.partition("%")[0]
    if not ranges[:1].isdecimal():
        return None
    if not re.fullmatch(r"\d+(?:[,:-]\d+)*", ranges):
        raise UnreadableReply(f"Slurm cut a list of array elements short: {text[:100]!r}")
    return parse_ranges(ranges)


def observation(word: str, reason: str, start: str, end: str, nodes: str = "") -> Observation:
    state, note = _STATES.get(word), None
    if state is None:
        return unknown_state(word)
    if state == "queued" and reason:
        plain = next((text for code, text in _WAITS.items() if reason.startswith(code)), None)
        note = reason if plain is None else plain if reason == "None" else f"{plain} ({reason})"
    if state == "cancelled" and reason == "DependencyNeverSatisfied":
        return Observation(state, note="was removed, as a job that it waits for has failed", unmet=True)
    ended = end.isdecimal() and state not in ("queued", "running")
    return Observation(
        state,
        False,
        note,
        float(start) if start.isdecimal() else None,
        float(end) if ended else None,
        nodes=nodes if hosts.expanded(nodes) else None,
    )
