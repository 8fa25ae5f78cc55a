"""Reads what iDDS, PanDA and the job itself say of a work. Pure."""

from collections.abc import Callable
from dataclasses import dataclass

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.panda.replies import JobRecord, Message, Work
from airflow_hpc_provider._core.staging.parcel import parse_verdict
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.verdict import Evidence, verdict

_FAILED = ("Failed", "SubFinished")
_STOPPED = {"Cancelled": "cancelled", "Suspended": "cancelled", "Expired": "timeout"}
_ENDED = ("Finished", *_FAILED, *_STOPPED)
_WAITING = ("New", "Ready", "Queue", "Throttling", "Built", "Transforming", "Terminating", "ToCancel", "Cancelling")
_TASK_OVER = ("done", "finished", "failed", "broken")
# The pilot's error codes. 1150 is no time limit: it is for a job that has touched no file for two hours.
_PILOT = {"1212": "out_of_memory", "1235": "out_of_memory", "1213": "timeout"}

_WITHHELD = "(not shown here, as it may hold a secret)"
_NO_RESULT = (
    "finished, but published no result, so how the job ended is not known. Look in the task's log dataset, and "
    "raise the connection's grace_period if results come late at this site"
)
_NO_SELF_TEST = (
    "not even its test message arrived: if no job's does, ask the site whether its pilots are super users of iDDS, "
    "which takes results only from those and from a workflow's owner"
)
_ONLY_STOMP = (
    "finished, but this site's jobs publish their results over STOMP, and none was stored where it can be "
    "fetched. Ask the site to have its iDDS receiver listen on the asyncresult channel, or to remove the broker "
    "from asyncresult_config"
)


@dataclass(slots=True)
class Facts:
    """All that is known of one work."""

    work: Work
    message: Message | None = None
    #: Its PanDA task's status, if that was asked for.
    task_status: str | None = None
    job: JobRecord | None = None
    #: PanDA could not be asked why the task failed.
    unexplained: bool = False
    #: Why iDDS made no task of it.
    submit_error: str | None = None
    site_has_broker: bool = False
    #: For text that can quote the job, and so its secrets. None if it cannot be shown.
    masked: Callable[[str], str | None] = str

    def quoted(self, text: str, limit: int) -> str:
        return " ".join((self.masked(text) or _WITHHELD).split())[:limit]

    @property
    def record(self) -> Record | None:
        verdict = self.message and self.message.verdict
        return parse_verdict(verdict.encode(errors="replace")) if verdict else None

    @property
    def is_aborted(self) -> bool:
        """JEDI cancels a task's job at once, but comes back to the task only after five minutes."""
        if self.task_status == "aborting":
            return self.job is not None and self.job.status == "cancelled"
        return self.task_status in ("toabort", "aborted")

    @property
    def is_live(self) -> bool:
        return self.work.status not in _ENDED and self.task_status not in _TASK_OVER and not self.is_aborted

    @property
    def has_failed(self) -> bool:
        return self.work.status in _FAILED or self.task_status in ("finished", "failed", "broken")

    @property
    def lacks_result(self) -> bool:
        return self.work.status == "Finished" and not (self.message and (self.message.verdict or self.message.error))


def observe(facts: Facts, *, cancelling: bool = False) -> Observation:
    work, record = facts.work, facts.record
    if work.status == "Finished" or (cancelling and facts.task_status == "done"):
        silence = Observation("lost", provisional=True, note=_ONLY_STOMP if facts.site_has_broker else _NO_RESULT)
        if error := facts.message and facts.message.error:
            silence = Observation("node_failure", note=f"could not be run: {facts.quoted(error, 500)}")
        return verdict(Evidence(Observation(COMPLETED), record, unrecorded=silence))
    if work.status in _STOPPED:
        return Observation(_STOPPED[work.status], note=f"is {work.status} in iDDS")
    # iDDS counts an aborted task as neither finished nor failed, and can leave its work Transforming for ever.
    if facts.is_aborted:
        return Observation("cancelled", note="was aborted in PanDA")
    if facts.has_failed:
        return Observation("cancelled") if cancelling else _failure(facts)
    if work.status not in _WAITING:
        return Observation("unknown", note=f"iDDS calls it {work.status or 'nothing'}")
    if facts.message or facts.task_status == "done":
        return Observation("running")
    return Observation("queued", note="waiting for a grid site" if work.task else "waiting for iDDS to make its task")


def _failure(facts: Facts) -> Observation:
    work, record, job = facts.work, facts.record, facts.job
    if work.task is None:
        why = facts.quoted(facts.submit_error, 300) if facts.submit_error else work.status
        return Observation("rejected", note=f"iDDS made no PanDA task of it: {why}")
    parts = [f"its PanDA task {work.task} failed ({work.status} in iDDS)"]
    if job and job.pilot_said:
        parts.append(f"pilot error {job.pilot_code}: {facts.quoted(job.pilot_said, 300)}")
    elif job and (other := job.dispatcher_said or job.supervisor_said or job.server_said or job.storage_said):
        parts.append(f"PanDA says: {facts.quoted(other, 300)}")
    if job and job.exit_code:
        parts.append(f"iDDS's runner exited with code {job.exit_code}")
        if str(job.exit_code) == "255" and facts.message is None:
            parts.append(_NO_SELF_TEST)
    if error := facts.message and facts.message.error:
        parts.append(facts.quoted(error, 500))
    reason = _PILOT.get(str(job.pilot_code)) if job else None
    # The job's own errors come back in its record, so what is left is the grid's doing.
    said = Observation(reason or "node_failure", provisional=facts.unexplained, note="; ".join(parts))
    return verdict(Evidence(said, record, explained_by=() if reason else ("exit_code", "timeout", "missing_output")))
