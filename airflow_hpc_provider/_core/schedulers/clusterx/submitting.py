"""Submits to clusterx, whose ``run`` can fail after it has made the job.

With a shared folder, a token's owner is the number of a send, and the wrapper turns other sends away. Without
one, nothing can show that a job is absent, so a submission in doubt is never sent again.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Full, NotSent, Rejected, Unknown
from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.clusterx import launching, parameters
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge, CallFailed
from airflow_hpc_provider._core.schedulers.clusterx.parameters import JobNotes
from airflow_hpc_provider._core.schedulers.refusals import Refusal, meaning_of
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.shared_folder import VOID
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

_FULL = r"too many (?:jobs|requests)|number of jobs|job (?:count|limit)|throttl|\b429\b"
_FINAL = (
    r"\b40[013]\b|forbidden|denied|unauthori[sz]ed|invalid ?param|invalid TrainingJob"
    # The package's own words, before it sends anything: no machine fits, or no image, partition or tmpdir is set.
    r"|Cannot find flavor|无法识别的规格|未指定镜像|请设置|请手工设置"
)


class Submitter:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._settings, self._folder = bridge, bridge.settings, bridge.folder

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, Answer]:
        stage = workspace.stage
        fresh = {batch.submission.token for batch in batches if not JobNotes.of(batch.submission).name}
        params = [await self._parameters(workspace, batch) for batch in batches]
        workspace.save()
        if root_of(stage):
            await self._folder.write_in(stage, "\n".join(self._write_plan(stage, batch) for batch in batches))
        try:
            replies = await self._bridge.call("run", params=params)
        except InvalidStage as error:
            replies = [{"invalid": str(error)}]
        except (CallFailed, AccessDenied, UnknownHost):
            _note(batches, [], fresh)
            raise
        # Stored at once, since looking up the one that failed may itself fail.
        _note(batches, replies, fresh)
        workspace.save()
        return {
            batch.submission.token: await self._answer(stage, batch.submission, reply, batch.submission.token in fresh)
            for batch, reply in zip(batches, replies, strict=False)
        }

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | Unknown | None:
        notes = JobNotes.of(submission)
        if notes.id:
            return Accepted(notes.id)
        if notes.name:
            return await self._adopt(stage, submission, await self._search(submission, 1), abandon=abandon)
        if abandon and root_of(stage):
            await self._folder.claim(stage, submission.token, VOID)
        return None

    async def rehearse(self, workspace: Workspace, batches: Sequence[Batch]) -> list[Rehearsal]:
        """The verdicts are the package's. Its platform is not asked."""
        checked = await self._bridge.call("check", params=[parameters.of_request(each.request) for each in batches])
        with parameters.PlatformNotes.editing(workspace.stage) as notes:
            notes.backend = checked["backend"]
        requests = [await self._parameters(workspace, batch) for batch in batches]
        return [
            Rehearsal.of_request(request, request["cmd"])._replace(
                accepted=not flaw, verdict=flaw or "clusterx finds the parameters valid"
            )
            for request, flaw in zip(requests, checked["flaws"], strict=True)
        ]

    async def _parameters(self, workspace: Workspace, batch: Batch) -> dict[str, Any]:
        stage, settings = workspace.stage, self._settings
        with JobNotes.editing(batch.submission) as notes:
            notes.name = parameters.job_name(stage, batch.submission, batch.jobs[0], settings.max_name_length)
            notes.shared, notes.nodes, notes.queue = bool(root_of(stage)), batch.request.nodes, batch.request.queue
            notes.limit = contents.time_limit(stage, batch.request)
        if notes.shared:
            command = launching.shared_command(stage, batch, settings.rank_variable)
        else:
            command = await launching.carrying_command(workspace, batch, settings.rank_variable)
        return {**parameters.of_request(batch.request), "job_name": notes.name, "cmd": command}

    def _write_plan(self, stage: StageRef, batch: Batch) -> str:
        token, plan = batch.submission.token, quote(launching.plan(stage, batch, self._folder.grace))
        path = layout.plan(token)
        return f"mkdir -p {layout.ends_dir(token)} && printf %s {plan} >{path}.$$ && mv -f {path}.$$ {path} || exit"

    async def _answer(self, stage: StageRef, submission: SubmissionRef, reply: dict[str, str], fresh: bool) -> Answer:
        if fresh and "error" not in reply:
            return (
                Accepted(reply["id"])
                if "id" in reply
                else Rejected(f"{self._bridge.title} refused it: {reply['invalid']}")
            )
        try:
            if "id" in reply:
                return await self._resent(stage, submission, reply["id"])
            return await self._after_error(stage, submission, reply.get("error") or reply["invalid"])
        except HpcError as error:
            # Given, not raised, so that the batches after this one are known not to have been sent.
            return Unknown(str(error))

    async def _resent(self, stage: StageRef, submission: SubmissionRef, job_id: str) -> Answer:
        """An earlier send may have arrived meanwhile, and started. Polls stop whichever has lost."""
        send = str(submission.sends)
        if await self._folder.claim(stage, submission.token, send) == send:
            return Accepted(job_id)
        jobs = await self._search(submission, self._settings.lookup_tries) | {send: job_id}
        return await self._adopt(stage, submission, jobs, abandon=False) or NotSent()

    async def _after_error(self, stage: StageRef, submission: SubmissionRef, said: str) -> Answer:
        settings, title = self._settings, self._bridge.title
        with JobNotes.editing(submission) as notes:
            # Notes are stored unmasked, and the platform may quote an option that holds a secret.
            notes.error = None if stage.hidden else said[:300]
        meaning = meaning_of(said, settings.refusals(full=_FULL, final=_FINAL))
        final = meaning is not Refusal.UNCLEAR
        # Even a clear refusal may come from reading the new job back. Only a folder can stop such a job.
        jobs = await self._search(submission, 1 if final and notes.shared else settings.lookup_tries)
        if jobs or notes.shared:
            final = final or submission.sends >= settings.submit_tries
            if found := await self._adopt(stage, submission, jobs, abandon=final):
                return found
        if not final:
            return Unknown(f"{title} gave no clear answer: {said}")
        if meaning is Refusal.FULL:
            return Full(f"{title} takes no more jobs for now: {said}")
        return Rejected(f"{title} refused it: {said}")

    async def _search(self, submission: SubmissionRef, tries: int) -> dict[str, str]:
        """The ids of the token's jobs, by send."""
        notes, interval = JobNotes.of(submission), self._settings.lookup_interval
        jobs = await self._bridge.ask(
            "find", label=submission.label, name=notes.name, queue=notes.queue, tries=tries, interval=interval
        )
        # A copy that somebody has made of a job has a longer name than the job.
        jobs.sort(key=lambda job: -len(job["name"]))
        return {send: job["id"] for job in jobs if (send := parameters.send_of(submission, job))}

    async def _adopt(
        self, stage: StageRef, submission: SubmissionRef, jobs: dict[str, str], *, abandon: bool
    ) -> Accepted | Unknown | None:
        first, notes = min(jobs, default=None), JobNotes.of(submission)
        if notes.shared:
            first = await self._folder.claim(stage, submission.token, first or (VOID if abandon else None))
            if first is None or first == VOID:
                if jobs:
                    await self._bridge.ask("stop", ids=list(jobs.values()))
                return None
        if first in jobs:
            return Accepted(jobs[first])
        why = f" Submitting it had failed with: {notes.error}" if notes.error else ""
        fact = "it has started" if first else "that does not show that there is none"
        return Unknown(f"{self._bridge.title} does not list {notes.name}, but {fact}.{why}")


def _note(batches: Sequence[Batch], replies: Sequence[dict[str, str]], fresh: set[str]) -> None:
    """Notes the ids of first sends. A batch with no reply did not go out, so its name is forgotten."""
    for batch, reply in itertools.zip_longest(batches, replies):
        if batch.submission.token in fresh:
            with JobNotes.editing(batch.submission) as notes:
                notes.name, notes.id = (notes.name, reply.get("id")) if reply else (None, None)
