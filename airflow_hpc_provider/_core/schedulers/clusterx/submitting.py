"""Submits to clusterx, whose ``run`` can fail after it has made the job.

With a shared folder, a token's owner is the number of a send, and the wrapper turns other sends away. Without
one, nothing can show that a job is absent, so a submission in doubt is never sent again.
"""

import re
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._core.model.faults import AccessDenied, QueueFull, UnknownHost
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.schedulers.base import Batch, Workspace
from airflow_hpc_provider._core.schedulers.batch.cluster import root_of
from airflow_hpc_provider._core.schedulers.clusterx import launching, parameters
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge, CallFailed
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.upload import require_written
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown

_VOID = "void"
_FULL = re.compile(r"too many (?:jobs|requests)|number of jobs|job (?:count|limit)|throttl|\b429\b", re.IGNORECASE)
_FINAL = re.compile(r"\b40[013]\b|forbidden|denied|unauthori[sz]ed|invalid ?param", re.IGNORECASE)


class Submitter:
    def __init__(self, bridge: Bridge, grace: float) -> None:
        self._bridge = bridge
        self._settings = bridge.settings
        self._grace = grace

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, str | HpcError]:
        ledger = workspace.ledger
        fresh = {batch.submission.token for batch in batches if "name" not in batch.submission.handle}
        params = [await self._parameters(workspace, batch) for batch in batches]
        workspace.save()
        if "folder" in ledger.handle:
            await self._write_plans(ledger, batches)
        try:
            replies = await self._bridge.call("run", params=params)
        except InvalidStage as error:
            replies = [{"invalid": str(error)}]
        except (CallFailed, AccessDenied, UnknownHost):
            _unsend(batches, fresh)
            raise
        _unsend(batches[len(replies) :], fresh)
        # Noted at once, since looking up the one that failed may itself fail.
        for batch, reply in zip(batches, replies, strict=False):
            if batch.submission.token in fresh:
                batch.submission.native_id = reply.get("id")
        workspace.save()
        return {
            batch.submission.token: await self._answer(ledger, batch.submission, reply, batch.submission.token in fresh)
            for batch, reply in zip(batches, replies, strict=False)
        }

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        # The name is stored before the job is sent.
        if "name" not in submission.handle:
            if abandon and "folder" in ledger.handle:
                await self._claim(ledger, submission, _VOID)
            return None
        return await self._adopt(ledger, submission, await self._search(submission, 1), abandon=abandon)

    async def _parameters(self, workspace: Workspace, batch: Batch) -> dict[str, Any]:
        ledger, submission, settings = workspace.ledger, batch.submission, self._settings
        name = parameters.job_name(ledger, submission, batch.jobs[0], settings.max_name_length)
        notes = {
            "name": name,
            "shared": "folder" in ledger.handle,
            "nodes": batch.request.nodes,
            "limit": launching.time_limit(ledger, batch.request),
        }
        submission.handle.update((key, value) for key, value in notes.items() if value)
        if notes["shared"]:
            command = launching.shared_command(ledger, batch, settings.rank_variable)
        else:
            command = await launching.carrying_command(workspace, batch, settings.rank_variable)
        return {**parameters.of_request(batch.request), "job_name": name, "cmd": command}

    async def _write_plans(self, ledger: Ledger, batches: Sequence[Batch]) -> None:
        lines = [f"cd {quote(root_of(ledger))} || exit"]
        for batch in batches:
            token, plan = batch.submission.token, quote(launching.plan(ledger, batch, self._grace))
            path = layout.plan(token)
            lines.append(
                f"mkdir -p {layout.ends_dir(token)} && printf %s {plan} >{path}.$$ && mv -f {path}.$$ {path} || exit"
            )
        require_written(await self._bridge.transport.run("\n".join(lines)), self._where(ledger))

    async def _answer(
        self, ledger: Ledger, submission: Submission, reply: dict[str, str], fresh: bool
    ) -> str | HpcError:
        if submission.native_id:
            return submission.native_id
        if "invalid" in reply and fresh:
            return InvalidStage(f"{self._bridge.title} refused it: {reply['invalid']}")
        try:
            if "id" in reply:
                return await self._resent(ledger, submission, reply["id"])
            return await self._after_error(ledger, submission, reply.get("error") or reply["invalid"])
        except HpcError as error:
            # Given, not raised, so that the batches after this one are known not to have been sent.
            return error if isinstance(error, OutcomeUnknown) else OutcomeUnknown(str(error))

    async def _resent(self, ledger: Ledger, submission: Submission, job_id: str) -> str | HpcError:
        """An earlier send may have arrived meanwhile, and started. Polls stop whichever has lost."""
        if await self._claim(ledger, submission, str(submission.sends)) == str(submission.sends):
            return job_id
        jobs = await self._search(submission, self._settings.lookup_tries) | {str(submission.sends): job_id}
        return await self._adopt(ledger, submission, jobs, abandon=False) or QueueFull("A submission was withdrawn")

    async def _after_error(self, ledger: Ledger, submission: Submission, said: str) -> str | HpcError:
        settings, title, shared = self._settings, self._bridge.title, submission.handle.get("shared")
        submission.handle["error"] = said[:300]
        error = settings.read(said, full=_FULL, final=_FINAL)
        clear = not isinstance(error, OutcomeUnknown)
        # Even a clear refusal may come from reading the new job back. Only a folder can stop such a job.
        jobs = await self._search(submission, 1 if clear and shared else settings.lookup_tries)
        if jobs or shared:
            final = clear or submission.sends >= settings.submit_tries
            if found := await self._adopt(ledger, submission, jobs, abandon=final):
                del submission.handle["error"]
                return found
        else:
            final = clear
        if not final:
            return OutcomeUnknown(f"{title} gave no clear answer: {said}")
        if isinstance(error, QueueFull):
            return QueueFull(f"{title} takes no more jobs for now: {said}")
        return InvalidStage(f"{title} refused it: {said}")

    async def _search(self, submission: Submission, tries: int) -> dict[str, str]:
        """The ids of the token's jobs, by send."""
        jobs = await self._bridge.ask(
            "find",
            label=submission.label,
            name=submission.handle["name"],
            tries=tries,
            interval=self._settings.lookup_interval,
        )
        # A copy that somebody has made of a job has a longer name than the job.
        jobs.sort(key=lambda job: -len(job["name"]))
        return {send: job["id"] for job in jobs if (send := parameters.send_of(submission, job))}

    async def _adopt(
        self, ledger: Ledger, submission: Submission, jobs: dict[str, str], *, abandon: bool
    ) -> str | None:
        first = min(jobs, default=None)
        if submission.handle.get("shared"):
            first = await self._claim(ledger, submission, first or (_VOID if abandon else None))
            if first is None or first == _VOID:
                if jobs:
                    await self._bridge.ask("stop", ids=list(jobs.values()))
                return None
        if first not in jobs:
            why = (
                f" Submitting it had failed with: {submission.handle['error']}" if "error" in submission.handle else ""
            )
            fact = "it has started" if first else "that does not show that there is none"
            raise OutcomeUnknown(f"{self._bridge.title} does not list {submission.handle['name']}, but {fact}.{why}")
        return jobs[first]

    async def _claim(self, ledger: Ledger, submission: Submission, claimant: str | None) -> str | None:
        """Offer the token to ``claimant``, and return whoever has it then. Without the folder, no job can start."""
        folder, link = layout.token_dir(submission.token), layout.owner(submission.token)
        offer = f"mkdir -p {folder} && ln -sn {claimant} {link}\n" if claimant else ""
        reply = await self._bridge.transport.run(
            f"cd {quote(root_of(ledger))} || {{ echo {claimant or ''}; exit 0; }}\n{offer}readlink {link}"
        )
        if claimant:
            require_written(reply, self._where(ledger))
        return reply.text.strip() or None

    def _where(self, ledger: Ledger) -> str:
        return f"{self._bridge.transport.where}:{root_of(ledger)}"


def _unsend(batches: Sequence[Batch], fresh: set[str]) -> None:
    """Note that these did not go out, and so are in no doubt unless an earlier send did."""
    for batch in batches:
        if batch.submission.token in fresh:
            del batch.submission.handle["name"]
