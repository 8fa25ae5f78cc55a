"""Creates, uploads and adds jobs, so that none is ever paid for twice.

Only add starts a job, and Bohrium has no way to make it safe to repeat. So a submission's notes get ``job``, the
id from create, and are stored just before the add. Without it, the submission can be sent again; with it, never.
"""

import contextlib
import re
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Full, NotSent, Rejected, Unknown
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.bohrium import states
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, Json, Refused, job_id, number, together
from airflow_hpc_provider._core.schedulers.bohrium.listing import Lister
from airflow_hpc_provider._core.schedulers.bohrium.order import order_of
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings
from airflow_hpc_provider._core.schedulers.bohrium.states import GroupNotes, JobNotes
from airflow_hpc_provider._core.schedulers.bohrium.transfer import Transfer
from airflow_hpc_provider._core.staging import parcel
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown

# A cap on the number of jobs clears by itself, unlike one on a job's size or on money.
_CAP = re.compile(
    r"too many (\w+ )?(jobs|tasks)|(number of|concurrent|running|queued) (\w+ )?(jobs|tasks).*(limit|quota|exceed)"
    r"|(任务|作业)数.*(上限|限制)",
    re.IGNORECASE,
)


class _Uploaded(NamedTuple):
    submission: SubmissionRef
    body: Json
    notes: JobNotes


class Submitter:
    def __init__(self, api: Api, transfer: Transfer, lister: Lister, settings: BohriumSettings) -> None:
        self._api, self._transfer, self._lister, self._settings = api, transfer, lister, settings

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, Answer]:
        """In waves, which bound what a crash leaves in doubt. They start small, as a cap wastes a wave's uploads."""
        answers: dict[str, Answer] = {}
        width = 1
        while batches and all(isinstance(answer, Accepted | Rejected) for answer in answers.values()):
            wave, batches = batches[:width], batches[width:]
            uploads = await together((self._upload(workspace, batch) for batch in wave), width)
            ready = []
            for batch, upload in zip(wave, uploads, strict=False):
                if isinstance(upload, HpcError):
                    answers[batch.submission.token] = _unsent(upload)
                else:
                    upload.notes.put(batch.submission)
                    ready.append(upload)
            workspace.save(*(each.submission for each in ready))
            for each, answer in zip(ready, await together(map(self._add, ready), width), strict=True):
                answers[each.submission.token] = _unsent(answer) if isinstance(answer, HpcError) else answer
            width = min(2 * width, self._settings.parallel_requests)
        return answers

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | Unknown | None:
        notes = JobNotes.of(submission)
        if notes.added or notes.job is None:
            return Accepted(str(notes.job)) if notes.added else None
        job, detail = notes.job, await self._lister.describe(submission, notes.job)
        if not (detail and states.was_added(detail)) and (
            rows := await self._lister.rows(notes.group, {submission.label}, len(stage.submissions))
        ):
            job = rows[submission.label]["id"]
            detail = await self._lister.describe(submission, job, rows[submission.label])
        if detail and states.is_ours(detail, submission):
            if states.was_added(detail):
                _with_ids(notes, {**detail, "jobId": job, "bohrJobId": detail.get("bohrId")}).put(submission)
                return Accepted(str(job))
            if abandon and submission.cancelling:
                # It may be a job that is waiting for a machine.
                with contextlib.suppress(Refused):
                    await self._api.kill(job)
        return Unknown(f"{self._api.title} does not show that job {notes.job} was started, but cannot rule that out.")

    async def _upload(self, workspace: Workspace, batch: Batch) -> _Uploaded:
        stage, submission, (job,) = workspace.stage, batch.submission, batch.jobs
        order = order_of(job, batch.request, self._settings)
        group = (GroupNotes.of(stage).groups or {}).get(str(order.project))
        entries = parcel.entries(stage, submission, job, stage.timeout, order.header)
        try:
            with tempfile.TemporaryFile() as file:
                await parcel.write_zip(file, entries, workspace.storage)
                created = await self._api.create(order.project, order.name(submission), group)
                key = await self._transfer.upload(created, file)
        except OSError as error:
            raise HpcError(f"Could not pack job {job.name!r} in {tempfile.gettempdir()}: {error}") from None
        body = order.body(submission, job_id(created["jobId"]), key)
        if group and self._api.version == "v4" and not self._settings.sandbox:
            # As in the one sequence that the vendor has verified there.
            body["jobGroupId"] = group
        notes = JobNotes(minutes=body.get("maxRunTime"), ignore_exit_code=order.options.ignore_exit_code)
        notes.group = [group] if group else []
        return _Uploaded(submission, body, _with_ids(notes, created))

    async def _add(self, upload: _Uploaded) -> Answer:
        try:
            added = await self._api.add(upload.body)
        except OutcomeUnknown as doubt:
            return Unknown(str(doubt))
        upload.notes.added = True
        _with_ids(upload.notes, added).put(upload.submission)
        return Accepted(str(upload.notes.job))


def _with_ids(notes: JobNotes, reply: Json) -> JobNotes:
    notes.job, notes.bohr_job = job_id(reply["jobId"]), job_id(reply.get("bohrJobId")) or notes.bohr_job
    if notes.group and (other := number(reply.get("jobGroupId"))):
        notes.group = [notes.group[0], other]
    return notes


def _unsent(error: HpcError) -> Answer:
    """For a submission that is known not to have started a job."""
    if isinstance(error, Refused) and _CAP.search(error.said):
        return Full(str(error))
    return Rejected(str(error)) if isinstance(error, InvalidStage) else NotSent(error)
