"""Creates, uploads and adds jobs, so that none is ever paid for twice.

Only add starts a job, and Bohrium has no way to make it safe to repeat. So a submission's handle gets ``job``, the
id from create, and is stored just before the add. Without it, the submission can be sent again; with it, never.
"""

import contextlib
import re
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model.faults import QueueFull
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.schedulers.base import Batch, Workspace
from airflow_hpc_provider._core.schedulers.bohrium import verdict
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, Json, Refused, number, together
from airflow_hpc_provider._core.schedulers.bohrium.listing import Lister
from airflow_hpc_provider._core.schedulers.bohrium.order import order_of
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings
from airflow_hpc_provider._core.schedulers.bohrium.transfer import Transfer
from airflow_hpc_provider._core.staging import parcel
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage, OutcomeUnknown

# A cap on the number of jobs clears by itself, unlike one on a job's size or on money.
_CAP = re.compile(
    r"too many (\w+ )?(jobs|tasks)|(number of|concurrent|running|queued) (\w+ )?(jobs|tasks).*(limit|quota|exceed)"
    r"|(任务|作业)数.*(上限|限制)",
    re.IGNORECASE,
)


class _Uploaded(NamedTuple):
    submission: Submission
    body: Json
    handle: Json


class Submitter:
    def __init__(self, api: Api, transfer: Transfer, lister: Lister, settings: BohriumSettings) -> None:
        self._api, self._transfer, self._lister, self._settings = api, transfer, lister, settings

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, str | HpcError]:
        """In waves, which bound what a crash leaves in doubt. They start small, as a cap wastes a wave's uploads."""
        answers: dict[str, str | HpcError] = {}
        width = 1
        while batches and all(isinstance(answer, str | InvalidStage) for answer in answers.values()):
            wave, batches = batches[:width], batches[width:]
            uploads = await together((self._upload(workspace, batch) for batch in wave), width)
            ready = []
            for batch, upload in zip(wave, uploads, strict=False):
                if isinstance(upload, HpcError):
                    answers[batch.submission.token] = _unsent(batch.submission, upload)
                else:
                    batch.submission.handle, batch.submission.submitted_at = upload.handle, time.time()
                    ready.append(upload)
            if ready:
                workspace.save()
            for each, answer in zip(ready, await together(map(self._add, ready), width), strict=True):
                answers[each.submission.token] = answer
            width = min(2 * width, self._settings.parallel_requests)
        return answers

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        handle = submission.handle
        if "job" not in handle:
            return None
        if handle.get("added"):
            return str(handle["job"])
        job_id = handle["job"]
        detail = await self._api.detail(job_id)
        if not (detail and verdict.was_added(detail)):
            rows = await self._lister.rows(handle.get("group", ()), {submission.label}, len(ledger.submissions))
            if rows:
                job_id = number(rows[submission.label]["id"])
                detail = await self._api.detail(job_id)
        if detail and verdict.was_added(detail) and verdict.is_ours(detail, submission):
            _note_ids(handle, {**detail, "jobId": job_id, "bohrJobId": detail.get("bohrId")})
            return str(job_id)
        if detail and abandon and submission.cancelling and verdict.is_ours(detail, submission):
            # It may be a job that is waiting for a machine.
            with contextlib.suppress(Refused):
                await self._api.kill(job_id)
        raise OutcomeUnknown(
            f"{self._api.title} does not show that job {handle['job']} was started, but cannot rule that out."
        )

    async def _upload(self, workspace: Workspace, batch: Batch) -> _Uploaded:
        ledger, submission, (job,) = workspace.ledger, batch.submission, batch.jobs
        order = order_of(job, batch.request, self._settings)
        group = ledger.handle["groups"].get(str(order.project))
        try:
            with tempfile.TemporaryFile() as file:
                await parcel.write_zip(file, parcel.entries(ledger, submission, job, order.header), workspace.storage)
                created = await self._api.create(order.project, order.name(submission), group)
                key = await self._transfer.upload(created, file)
        except OSError as error:
            raise HpcError(f"Could not pack job {job.name!r} in {tempfile.gettempdir()}: {error}") from None
        body = order.body(submission, int(created["jobId"]), key)
        notes = {
            "group": group and [group],
            "minutes": body.get("maxRunTime"),
            "ignore_exit_code": order.options.ignore_exit_code,
        }
        handle = {name: value for name, value in notes.items() if value}
        _note_ids(handle, created)
        return _Uploaded(submission, body, handle)

    async def _add(self, upload: _Uploaded) -> str | HpcError:
        submission = upload.submission
        try:
            added = await self._api.add(upload.body)
        except OutcomeUnknown as doubt:
            return doubt
        except (Refused, ClusterUnreachable) as error:
            return _unsent(submission, error)
        _note_ids(submission.handle, added)
        submission.handle["added"] = True
        return str(submission.handle["job"])


def _note_ids(handle: Json, reply: Json) -> None:
    handle["job"] = number(reply["jobId"])
    if other := number(reply.get("bohrJobId")):
        handle["bohr_job"] = other
    if "group" in handle and (other := number(reply.get("jobGroupId"))):
        handle["group"] = [handle["group"][0], other]


def _unsent(submission: Submission, error: HpcError) -> HpcError:
    """For a submission that is known not to have started a job."""
    # Such a try is not one of the unclear sends that the engine counts: an outage has a limit of its own.
    submission.handle, submission.sends = {}, 1
    return QueueFull(str(error)) if isinstance(error, Refused) and _CAP.search(error.said) else error
