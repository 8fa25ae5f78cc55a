"""Reads what bjobs and bhist say."""

import json
import re
from collections.abc import Mapping

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.observations import Observation, unknown_state
from airflow_hpc_provider._core.schedulers.batch.terms import Row
from airflow_hpc_provider._core.schedulers.lsf import family
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable

FIELDS = "jobid jobindex stat exit_code exit_reason pend_reason nalloc_slot cpu_used max_mem command"
#: A line of ours, between what bjobs and bhist print.
PAST = "HPC-BHIST"
#: LSF's names for why it ended a job, and the words that go with them.
REASONS = {
    "TERM_MEMLIMIT|TERM_SWAP|LSF (?:memory|swap) usage limit": "out_of_memory",
    "TERM_RUNLIMIT|TERM_CPULIMIT|TERM_DEADLINE|LSF (?:run time|CPU usage) limit": "timeout",
    "TERM_PREEMPT|TERM_LOAD|TERM_WINDOW|TERM_RC_RECLAIM|killed after preemption": "preempted",
    "TERM_ZOMBIE|while LSF is not available": "node_failure",
    "TERM_(?:FORCE_)?(?:OWNER|ADMIN)|TERM_BUCKET_KILL|TERM_ORPHAN_SYSTEM|job killed by (?:owner|root)": "cancelled",
}

_STATES = family.states("LSF") | dict.fromkeys(["WAIT", "PROV", "FWD_PEND"], Observation("queued"))
_START = re.compile(r'\{\s*"COMMAND"\s*:\s*"bjobs"')
_NONE = re.compile(r"^No (?:unfinished )?job found|^Job <[\d\[\]]+> is not found", re.MULTILINE)
_RECORD = re.compile(r"Job <(\d+)(?:\[(\d+)\])?>,.*?Command <([^\n]*)", re.DOTALL)
_EVENTS = re.compile(r": (?:\[\d+\] )?(Done successfully|Exited|Starting|Pending|Submitted from)")


def queue_rows(reply: Reply) -> list[Row]:
    """Warnings such as ``Cannot connect to LSF. Please wait ...`` may come before a good reply."""
    nothing = _NONE.search(f"{reply.text}\n{reply.err}")
    start = _START.search(reply.text)
    if not start and nothing:
        return []
    if reply.code and not (start and (nothing or "is not found" in reply.text)):
        raise ClusterUnreachable(f"bjobs failed: {reply.complaint}")
    try:
        listing, _ = json.JSONDecoder(strict=False).raw_decode(reply.text, start.start() if start else 0)
        records = listing.get("RECORDS", [])
        if len(records) != listing["JOBS"] or any(
            "is not found" not in job.get("ERROR", "is not found") for job in records
        ):
            raise ValueError("some jobs are missing")
        return [_row(job) for job in records if "ERROR" not in job]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        # The listing holds the commands of the user's other jobs, which do not belong in a log.
        said = repr(error) if start else reply.complaint
        raise UnreadableReply(f"bjobs printed no whole JSON listing: {said}") from None


def history_rows(reply: Reply) -> list[Row]:
    """What bjobs still knows, and then what bhist has of the rest. What cannot be read of that is passed over."""
    recent, _, past = reply.text.partition(f"\n{PAST}\n")
    rows = queue_rows(Reply(reply.code, recent.encode(), reply.err))
    for record in family.records(past):
        job, events = _RECORD.search(record), _EVENTS.findall(record)
        if job and events and events[-1] in ("Done successfully", "Exited"):
            fields = {
                "STAT": "EXIT" if events[-1] == "Exited" else "DONE",
                "EXIT_CODE": _last(r"Exited with exit code (\d+)", record),
                "EXIT_REASON": _last(r"Completed <\w+>; (.*)", record),
                "CPU_USED": _last(r"CPU time used is ([\d.]+)", record),
                "MAX_MEM": _last(r"MAX MEM: ([\d.]+ \w+)", record),
            }
            rows.append(_row({"JOBID": job[1], "JOBINDEX": job[2] or "0", "COMMAND": job[3], **fields}))
    return rows


def _row(job: Mapping[str, str]) -> Row:
    seen = _STATES.get(job["STAT"]) or unknown_state(job["STAT"])
    if job["STAT"] in ("DONE", "EXIT") and (why := job.get("EXIT_REASON", "")):
        # A job that is stopped at a limit may still exit with 0.
        if reason := next((reason for words, reason in REASONS.items() if re.search(words, why)), None):
            seen = Observation(reason)
        elif job["STAT"] == "EXIT":
            seen = Observation("exit_code", note=f"was ended by LSF ({why})")
    elif job["STAT"] == "PEND" and (why := " ".join(job.get("PEND_REASON", "").split()).rstrip(";")):
        seen = Observation("queued", note=why)
    index, code, slots = (
        int(_last(r"^\d+$", job.get(key, "")) or 0) for key in ("JOBINDEX", "EXIT_CODE", "NALLOC_SLOT")
    )
    # "1.5 second(s)", or with LSB_HMS_TIME_FORMAT "00:00:01".
    clock = _last(r"^\d+(?::\d+)*(?:\.\d+)?", job.get("CPU_USED", ""))
    memory = re.match(r"(\d+(?:\.\d+)?) ?([KMGT])", job.get("MAX_MEM", ""))
    return Row(
        job["JOBID"],
        job["COMMAND"],
        seen,
        [index] if index else None,
        code=code or None,
        cpu_seconds=sum(float(field) * 60**at for at, field in enumerate(clock.split(":")[::-1])) if clock else None,
        peak_memory_bytes=int(float(memory[1]) * 1024 ** " KMGT".index(memory[2])) if memory else None,
        cores=slots or None,
    )


def _last(pattern: str, text: str) -> str:
    return "".join(re.findall(pattern, text)[-1:])
