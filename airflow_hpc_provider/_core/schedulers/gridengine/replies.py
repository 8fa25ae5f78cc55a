"""Reads what qstat and qacct print."""

import html
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from xml.etree import ElementTree

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.observations import Observation, unknown_state
from airflow_hpc_provider._core.model.slots import parse_ranges
from airflow_hpc_provider._core.schedulers.batch.terms import Row
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: Comes between the listing and the details of some of its jobs.
DETAILS = "airflow-hpc: details follow"
#: Those of their tags that we read.
TAGS = "JB_job_number|JB_script_file|QIM_message|ULNG_value|ULNG|MES_message"
OUT_OF_REACH = re.compile(r"(?i)commlib|unable to (?:send|contact)|failed receiving gdi|timeout|timed out")

# By regular expression over the letters of a state. The first that fits decides.
_STATES = {
    "[a-zA-Z]*d[a-zA-Z]*": ("running", "is being deleted"),
    "h?R?[ST]+[rt]?": ("running", "is suspended, to make way for other work"),
    "h?R?s[ST]*[rt]?": ("running", "has been suspended"),
    "h?R?[NPS]*[NP][NPS]*r?": ("running", "has been preempted, and waits to go on"),
    "h?R?[rt]": ("running", None),
    "hR?qw?": ("queued", "it is held, or waits for other jobs"),
    "Rqw?": ("queued", "it lost its place on a host, and will start again"),
    "qw?|w": ("queued", None),
}
# Values of qacct's "failed": for a run after which the job stayed in the queue, and for trouble with its host.
_NOT_THE_END = {*range(1, 12), *range(23, 37), 38}
_HOST_FAILED = range(18, 23)
_NEAR_THE_LIMIT = 0.95


@dataclass
class _Details:
    script: str = ""
    errors: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


def queue_rows(reply: Reply) -> list[Row]:
    if reply.code:
        raise ClusterUnreachable(f"qstat failed: {reply.complaint}")
    listing, asked, more = reply.text.partition(DETAILS)
    whole = re.search(r"(?s)<job_info\b.*</job_info>", listing)
    try:
        # Univa's attributes use a namespace, which some releases do not declare.
        root = ElementTree.fromstring(re.sub(r"^<job_info[^>]*>", "<job_info>", whole[0]) if whole else "")
        if asked and not re.search(r"</(?:detailed_job_info|unknown_jobs)>", more):
            raise ValueError("the jobs' details are cut short")
        details = _details(more)
        return [_row(job, details) for job in root.iter("job_list")]
    except (ElementTree.ParseError, ValueError) as error:
        raise UnreadableReply(f"qstat's reply cannot be read ({error}): {reply.text[-300:]!r}") from None


def history_rows(reply: Reply, labels: Mapping[str, str]) -> list[Row] | None:
    """``labels`` are by id: the accounting file has no script's path, but was asked only for this user's last days."""
    if reply.code and OUT_OF_REACH.search(reply.err):
        raise ClusterUnreachable(f"qacct failed: {reply.complaint}")
    if reply.code and not reply.text.strip():
        # Until a first job has ended there is no file, which does not mean that there will be none.
        return [] if re.search("No such file|not found$", reply.err) and reply.code == 1 else None
    rows = {}
    for record in re.split(r"(?m)^=+$", reply.text):
        said = dict(re.findall(r"(?m)^(\w+) +(.*?) *$", record))
        job, task, failed = said.get("jobnumber", ""), said.get("taskid", ""), _number(said.get("failed", ""))
        # A parallel job can have a record for each of its helpers as well.
        helper = said.get("pe_taskid", "NONE") != "NONE"
        if job in labels and "exit_status" in said and failed not in _NOT_THE_END and not helper:
            # ru_maxrss counts kB, also where it is printed as if it counted bytes.
            peak = amount(said.get("maxrss", "")) or 1024 * (amount(said.get("ru_maxrss", "")) or 0)
            rows[job, task] = Row(
                job,
                labels[job],
                _ending(said),
                [int(task)] if task.isdigit() else None,
                code=int(_number(said["exit_status"])),
                cpu_seconds=_number(said.get("cpu", "")),
                peak_memory_bytes=peak or None,
                cores=int(_number(said.get("slots", ""))) or None,
            )
    return list(rows.values())


def resources(text: str) -> dict[str, str]:
    return dict(re.findall(r"([\w.-]+)=([^,\s]+)", text))


def amount(text: str) -> int | None:
    """In bytes. A capital letter is a power of 1024, and a small one of 1000."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)([kmgtKMGT]?)B?", text)
    if not match:
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return round(float(match[1]) * int((1024 if match[2].isupper() else 1000) ** power))


def seconds(text: str) -> int | None:
    """Seconds, or H:M:S with any field left empty."""
    if not re.fullmatch(r"\d+|\d*:\d*:\d*", text):
        return None
    fields = reversed(text.split(":"))
    return sum(int(each or 0) * unit for each, unit in zip(fields, (1, 60, 3600), strict=False)) or None


def _row(job: ElementTree.Element, details: Mapping[str, _Details]) -> Row:
    number, word = str(int(job.findtext("JB_job_number", ""))), job.findtext("state", "")
    own, tasks = details.get(number, _Details()), job.findtext("tasks")
    # A script's path says whose job it is. Its name has to do where that was not asked for.
    label, elements = own.script or job.findtext("JB_name", ""), parse_ranges(tasks) if tasks else None
    if "E" in word and "q" in word:
        error = re.sub(r"^.*?\]: (?:error: )?", "", own.errors[0]) if own.errors else "it gives no reason"
        seen = Observation("queued", note=f"Grid Engine put it in the error state {word}: {error}")
        return Row(number, label, seen, elements, stuck="rejected")
    for letters, (state, note) in _STATES.items():
        if re.fullmatch(letters, word):
            reasons = "; ".join(own.reasons[:3]) if state == "queued" else None
            return Row(number, label, Observation(state, note=note or reasons or None), elements)
    return Row(number, label, unknown_state(word), elements)


def _details(text: str) -> dict[str, _Details]:
    """Not by an XML parser: the forks nest these differently, and print a job's variables whatever bytes they hold."""
    found: dict[str, _Details] = {}
    job, concerned = _Details(), []
    for tag, value in _fields(text):
        if tag == "JB_job_number":
            job = found[value] = _Details()
        elif tag == "JB_script_file":
            job.script = value
        elif tag == "QIM_message":
            job.errors.append(value)
        elif tag in ("ULNG_value", "ULNG"):
            concerned.append(value)
        else:
            for number in found.keys() & concerned:
                found[number].reasons.append(value)
            concerned = []
    return found


def _fields(text: str) -> Iterator[tuple[str, str]]:
    return ((tag, html.unescape(value).strip()) for tag, value in re.findall(rf"<({TAGS})>([^<]*)<", text))


def _ending(said: Mapping[str, str]) -> Observation:
    failed, why = _number(said.get("failed", "")), said.get("failed", "").partition(":")[2].strip()
    if not failed:
        return Observation("exit_code" if _number(said["exit_status"]) else "completed")
    if failed in _HOST_FAILED:
        return Observation("node_failure", note=f"Grid Engine lost track of it: {why}")
    # Some releases name the limit that was enforced, some name three, and some only say that the job was killed.
    limits = resources(said.get("category", ""))
    memory, time = amount(limits.get("h_vmem", "")), seconds(limits.get("h_rt", ""))
    of_memory, of_time = re.search("vmem|rss|memory", why), re.search("_rt|_cpu", why)
    used = (amount(said.get("maxvmem", "")) or 0) / (_number(said.get("slots", "")) or 1)
    if (time and _number(said.get("ru_wallclock", "")) >= time) or (of_time and not of_memory):
        return Observation("timeout")
    if (memory and used >= memory * _NEAR_THE_LIMIT) or (of_memory and not of_time):
        return Observation("out_of_memory")
    if of_time:
        # Memory is sampled, so its peak can be missed. With no limit of the job's own, it was one of the queue's.
        return Observation("out_of_memory" if time and memory else "timeout", note=f"was stopped: {why}")
    if failed == 100 or said.get("deleted_by", "NONE") != "NONE":
        return Observation("cancelled", note="was killed by a signal, as qdel does")
    return Observation("exit_code", note=f"failed in Grid Engine: {why}")


def _number(text: str) -> float:
    match = re.match(r"\d+(?:\.\d+)?", text)
    return float(match[0]) if match else 0
