"""Reads the job ads that condor_q and condor_history print.

They are asked for as XML, the one format in which an empty queue differs from no answer.
"""

import re
from collections.abc import Mapping
from xml.etree import ElementTree

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.observations import Observation, unknown_state
from airflow_hpc_provider._core.schedulers.batch.terms import Row
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: The attribute that holds a submission's label.
LABEL = "AirflowHpc"
ATTRIBUTES = (
    f"{LABEL},ClusterId,ProcId,JobStatus,NumJobStarts,LastRejMatchReason,HoldReason,HoldReasonCode,HoldReasonSubCode,"
    "PeriodicRelease,RemoveReason,ExitCode,ExitBySignal,ExitSignal,JobCurrentStartDate,EnteredCurrentStatus,"
    "RemoteUserCpu,RemoteSysCpu,ResidentSetSize_RAW,ResidentSetSize,CpusProvisioned"
)
OUT_OF_REACH = re.compile(r"(?i)connect|timed? ?out|find address|locate|failed to (?:fetch|commit)|SECMAN|CEDAR")
SUBMITTED_ON_HOLD = 15
NOT_RELEASED = Observation("queued", note="it was submitted on hold, and has not been released yet")

_IDLE, _COMPLETED, _HELD = 1, 4, 5
_RUNNING = {2: None, 3: "is being removed", 6: "is sending its files back", 7: "has been suspended"}
# Held by a person, or while its input is spooled.
_WILL_BE_RELEASED = (1, 16)
_LIMITS = {34: "out_of_memory", 46: "timeout", 47: "timeout"}
# Code 34 is for any resource. With any other subcode, or none, it is taken for memory.
_OUT_OF_DISK = (34, 104)
# Held by an expression of the job, its node or the site. Only the reason's words tell which limit that was.
_BY_POLICY = (3, 21, 26)
_LIMIT_WORDS = {
    "out_of_memory": r"(?i)memory|ResidentSetSize",
    "timeout": r"(?i)(?:wall|run)\w*[ -]?(?:time|clock)|duration",
}

_Ad = Mapping[str, str]


def queue_rows(reply: Reply) -> list[Row]:
    return [_row(ad, ended=_number(ad, "JobStatus") == _COMPLETED) for ad in _ads("condor_q", reply)]


def history_rows(reply: Reply) -> list[Row] | None:
    if reply.code and not OUT_OF_REACH.search(reply.err):
        return None
    return [_row(ad, ended=True) for ad in _ads("condor_history", reply)]


def _ads(program: str, reply: Reply) -> list[_Ad]:
    if reply.code or "Failed to fetch ads" in reply.err:
        raise ClusterUnreachable(f"{program} failed: {reply.complaint}")
    # A reason can quote a path with any bytes in it, which XML does not allow.
    whole = re.search(r"(?s)<classads>.*</classads>", re.sub(r"[\x00-\x08\x0b-\x1f]", "", reply.text))
    try:
        root = ElementTree.fromstring(whole[0] if whole else "")
    except ElementTree.ParseError:
        raise UnreadableReply(f"{program} did not print a list of jobs: {reply.text[-300:]!r}") from None
    ads: list[_Ad] = [{a.get("n", ""): value.get("v") or value.text or "" for a in ad for value in a} for ad in root]
    if any(not {"ClusterId", "ProcId", "JobStatus"} <= ad.keys() for ad in ads):
        raise UnreadableReply(f"{program} printed a job with no id or status: {reply.text[-300:]!r}")
    return ads


def _row(ad: _Ad, *, ended: bool) -> Row:
    job, label, elements = ad["ClusterId"], ad.get(LABEL, ""), [int(_number(ad, "ProcId")) + 1]
    if not ended:
        held = _number(ad, "JobStatus") == _HELD
        return Row(job, label, _live(ad), elements, stuck=_outcome_of_hold(ad) if held else None)
    code = int(128 + _number(ad, "ExitSignal") if ad.get("ExitBySignal") == "t" else _number(ad, "ExitCode"))
    if _number(ad, "JobStatus") == _COMPLETED:
        state, note = "exit_code" if code else "completed", None
    else:
        reason = ad.get("RemoveReason", "with no reason given")
        state = "cancelled" if reason.startswith("via condor_rm") else _limit_in(reason) or "cancelled"
        note = f"was removed from the queue: {reason}"
    start = _number(ad, "JobCurrentStartDate") or None
    return Row(
        job,
        label,
        Observation(state, note=note, started_at=start, ended_at=start and _number(ad, "EnteredCurrentStatus")),
        elements,
        code=code,
        cpu_seconds=_number(ad, "RemoteUserCpu") + _number(ad, "RemoteSysCpu"),
        peak_memory_bytes=1024 * int(_number(ad, "ResidentSetSize_RAW") or _number(ad, "ResidentSetSize")) or None,
        cores=int(_number(ad, "CpusProvisioned")) or None,
    )


def _live(ad: _Ad) -> Observation:
    status = int(_number(ad, "JobStatus"))
    if status == _HELD and _number(ad, "HoldReasonCode") == SUBMITTED_ON_HOLD:
        return NOT_RELEASED
    if status == _HELD:
        return Observation("queued", note=f"HTCondor put it on hold: {ad.get('HoldReason', 'no reason is given')}")
    if status == _IDLE and _number(ad, "NumJobStarts"):
        return Observation("queued", note="it was evicted from its node, and will start again")
    if status == _IDLE:
        why = ad.get("LastRejMatchReason", "").strip()
        return Observation("queued", note=f"no free slot fits it ({why})" if why else None)
    return Observation("running", note=_RUNNING[status]) if status in _RUNNING else unknown_state(ad["JobStatus"])


def _outcome_of_hold(ad: _Ad) -> str | None:
    """None if somebody, or the job's own periodic_release, means to let it go on."""
    code = int(_number(ad, "HoldReasonCode"))
    if code in (*_WILL_BE_RELEASED, SUBMITTED_ON_HOLD) or ad.get("PeriodicRelease", "f") != "f":
        return None
    if (code, _number(ad, "HoldReasonSubCode")) == _OUT_OF_DISK:
        return "rejected"
    if code in _BY_POLICY:
        return _limit_in(ad.get("HoldReason", "")) or ("preempted" if _number(ad, "NumJobStarts") else "rejected")
    return _LIMITS.get(code, "rejected")


def _limit_in(reason: str) -> str | None:
    """A reason may quote a whole expression, which names every limit."""
    named = [outcome for outcome, words in _LIMIT_WORDS.items() if re.search(words, reason)]
    return named[0] if len(named) == 1 else None


def _number(ad: _Ad, name: str) -> float:
    try:
        return float(ad.get(name, 0))
    except ValueError:
        return 0
