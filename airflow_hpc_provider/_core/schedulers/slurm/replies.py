"""Reads what squeue, sacct, sbatch and slurmstepd say."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.faults import QueueFull, UnreadableReply
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.slots import parse_ranges
from airflow_hpc_provider._core.model.units import parse_memory
from airflow_hpc_provider._core.schedulers.batch.dialect import ArrayTooLarge, Cap, OwnQueueFull, Row, Ticket
from airflow_hpc_provider._core.schedulers.slurm.options import seconds
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage, OutcomeUnknown

# The free text comes last, because it may hold the delimiter.
QUEUE_FIELDS = (
    "ArrayJobID HetJobID ArrayTaskID State exit_code RestartCnt StartTime EndTime Reason Command Name Comment"
)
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
_LOGGED = {
    "out_of_memory": re.compile(r"error: .*(?:xceeded (?:job |step )?memory limit|oom[-_]kill event)"),
    "timeout": re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ DUE TO TIME LIMIT"),
    "preempted": re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ DUE TO PREEMPTION"),
    "node_failure": re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ DUE TO NODE FAILURE"),
}
OUT_OF_REACH = re.compile(
    r"timed out|unable to contact|connect(?:ion)? (?:failure|refused|reset)|zero bytes were|communication|"
    r"transport endpoint|persist(?:ent)?[ _]conn|problem talking|standby mode|munge|protocol authentication|"
    r"unexpected message|dns srv",
    re.IGNORECASE,
)
_OTHER_LIMIT = r"\b(?:QOS|Assoc)(?:Max|Min|Grp)\w+"
# The first that fits.
_REFUSALS: dict[str, type[HpcError]] = {
    r"GrpSubmitJob|MaxSubmitJobsPerAccount|MaxJobCount|temporarily un(?:able|available)": QueueFull,
    rf"MaxSubmitJob|^(?!.*{_OTHER_LIMIT}).*job submit limit": OwnQueueFull,
    r"Invalid job array specification": ArrayTooLarge,
    rf"(?i){OUT_OF_REACH.pattern}|^$": OutcomeUnknown,
    r"": InvalidStage,
}
# What a refusal calls a cap, and where scontrol shows it.
_CAPS = {
    "AssocMaxSubmitJobLimit": ("account", "MaxSubmitJobs"),
    "AssocGrpSubmitJobsLimit": ("account", "GrpSubmitJobs"),
    "QOSMaxSubmitJobPerUserLimit": ("QOS", "MaxSubmitJobsPU"),
    "QOSGrpSubmitJobsLimit": ("QOS", "GrpSubmitJobs"),
    "MaxSubmitJobsPerAccount": ("QOS", "MaxSubmitJobsPA"),
}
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
    rows, revoked = [], []
    for line in lines:
        if match := _ROW.match(line):
            job, leader, tasks, state, status, signal, restarts, start, end, reason, label = match.groups()
            # Before 23.02 it is a wait status, and since then "code:signal".
            wait = int(status or 0) << 8 | int(signal[1:]) & 127 if signal else int(status or 0)
            row = Row(
                id=leader if leader.isdigit() and int(leader) else job,
                label=label,
                observation=_observation(state, reason, start, end),
                elements=_elements(tasks),
                code=128 + (wait & 127) if wait & 127 else wait >> 8,
                restarts=int(restarts),
            )
            if state != "REVOKED":
                rows.append(row)
            elif start != end or not end.isdigit():
                # A federation's home cluster keeps this copy. Its times become equal when the job has ended.
                revoked.append(replace(row, observation=_ON_A_SIBLING))
        elif re.search(r"hpc-[0-9a-f]{16}|/launch\.sh", line):
            raise UnreadableReply(f"squeue printed a row that cannot be read: {line[:300]!r}")
    shown = {row.id for row in rows} if revoked else ()
    return rows + [row for row in revoked if row.id not in shown]


def history_rows(reply: Reply, tickets: Sequence[Ticket]) -> list[Row] | None:
    lines = reply.text.splitlines()
    if reply.code and not OUT_OF_REACH.search(reply.err):
        return None
    if reply.code or not any(line.startswith("JobID|") for line in lines):
        raise (ClusterUnreachable if reply.code else UnreadableReply)(f"sacct failed: {reply.complaint}")
    # Before 21.08 sacct does not show what was submitted, so a script is known by its id and its own name.
    labels = {(ticket.id, ticket.submission.handle.get("name")): ticket.submission.label for ticket in tickets}
    rows: list[Row] = []
    for match in filter(None, map(_PAST.match, lines)):
        job, tasks, step, state, code, signal, start, end, cpu, memory, cores, name = match.groups()
        if not step and state != "REVOKED":
            whole, _, fraction = cpu.partition(".")
            rows.append(
                Row(
                    id=job,
                    label=labels.get((job, name), name),
                    observation=_observation(state, "", start, end),
                    elements=_elements(tasks or ""),
                    code=128 + int(signal) if int(signal) else int(code),
                    cores=int(cores) if cores.isdigit() else None,
                    cpu_seconds=(seconds(whole) or 0) + (float(f"0.{fraction}") if fraction.isdigit() else 0),
                )
            )
        elif rows and rows[-1].id == job:
            with contextlib.suppress(ValueError):
                peak = int(memory) if memory.isdigit() else parse_memory(memory)
                rows[-1] = replace(rows[-1], peak_memory_bytes=max(peak, rows[-1].peak_memory_bytes or 0) or None)
    return rows


def refusal(text: str) -> HpcError:
    said = " ".join(text.replace("sbatch: error: ", "").split())[-600:]
    return next(kind for pattern, kind in _REFUSALS.items() if re.search(pattern, said))(said)


def limits(text: str) -> Iterator[tuple[str, str, str]]:
    """From the user's name and ``scontrol show assoc_mgr``: the kind, name and text of each record that may apply."""
    user, _, text = text.partition("\n")
    records = re.split(r"^(?=ClusterName=|QOS=)", text, flags=re.MULTILINE)[1:]
    groups = {found[1]: record for record in records if (found := re.search(r" Account=(\S+) UserName= ", record))}
    for record in records:
        if qos := re.match(r"QOS=([^(\s]+)", record):
            yield "QOS", qos[1], record
        elif own := re.search(rf"Account=(\S+) UserName={re.escape(user)}\(", record):
            yield "account", (name := own[1]), record
            while name in groups:
                yield "account", name, (group := groups.pop(name))
                name = "".join(re.findall(r"ParentAccount=([^(\s]+)", group))


def caps(text: str, refusal: str) -> list[Cap]:
    kind, key = next((place for word, place in _CAPS.items() if word in refusal), (None, None))
    return [
        Cap(f"{key} of {kind} {name}", int(limit), int(used))
        for each, name, record in limits(text)
        if each == kind
        for limit, used in re.findall(rf"\b{key}=(\d+)\((\d+)\)", record)
    ]


def reason_in_log(text: str) -> str | None:
    return next((reason for reason, pattern in _LOGGED.items() if pattern.search(text)), None)


def _elements(text: str) -> list[int] | None:
    ranges = text.partition("%")[0]
    if not ranges[:1].isdigit():
        return None
    if not re.fullmatch(r"\d+(?:[,:-]\d+)*", ranges):
        raise UnreadableReply(f"Slurm cut a list of array elements short: {text[:100]!r}")
    return parse_ranges(ranges)


def _observation(word: str, reason: str, start: str, end: str) -> Observation:
    state = _STATES.get(word, "unknown")
    note = None
    if state == "unknown":
        note = f"is in the state {word}, which this provider does not know"
    elif state == "queued" and reason:
        plain = next((text for code, text in _WAITS.items() if reason.startswith(code)), None)
        note = reason if plain is None else plain if reason == "None" else f"{plain} ({reason})"
    ended = end.isdigit() and state not in ("queued", "running")
    return Observation(state, False, note, float(start) if start.isdigit() else None, float(end) if ended else None)
