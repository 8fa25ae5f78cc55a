"""Makes a try's workflow and adds works to it. Each has a token in its name, by which a lost reply is looked up.

The ledger's handle has ``sandbox``, ``result_limit``, ``workflow`` (its name, and then its request id) and the
requests that are still ``open``. A submission's has ``request`` from before its first work is sent, and
``doubted_at`` once a work may be on its way with nobody waiting for the reply.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.schedulers.base import Batch, Workspace
from airflow_hpc_provider._core.schedulers.panda import sandbox
from airflow_hpc_provider._core.schedulers.panda.client import Client, open_client
from airflow_hpc_provider._core.schedulers.panda.replies import mark
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.settings import Options, plain
from airflow_hpc_provider._core.staging import contents
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

_MEGABYTE = 1024**2
# The AID2E runner's default. iDDS has no way to leave memory to the site.
_DEFAULT_MEMORY = 4000 * _MEGABYTE
# To iDDS, a workflow's walltime is how long it waits for more works when it has none that are live.
_OPEN_FOR = 30 * 24 * 3600
_ON_THE_WORKFLOW = {"cloud", "site", "working_group", "task_type", "processing_type"}


class Submitter:
    def __init__(self, server: Server, site: Site) -> None:
        self._server = server
        self._site = site

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, str | HpcError]:
        answers: dict[str, str | HpcError] = {}
        tokens: dict[int, str] = {}
        batch = batches[0]
        try:
            async with open_client(self._server) as client:
                for batch in batches:
                    handle = batch.submission.handle
                    request = handle.get("request") or await self._request(client, workspace, batch.request)
                    if isinstance(request, InvalidStage):
                        answers[batch.submission.token] = request
                        continue
                    if request not in tokens:
                        tokens[request] = await self._server.workflow_token(request)
                    answers[batch.submission.token] = await self._send(
                        client, workspace, batch, request, tokens[request]
                    )
        except HpcError as error:
            batch.submission.handle["doubted_at"] = time.time()
            # An InvalidStage as an answer would say that none of the batch's works exists.
            answers[batch.submission.token] = HpcError(str(error)) if isinstance(error, InvalidStage) else error
        return answers

    async def find(self, submission: Submission, *, abandon: bool) -> str | None:
        """Sending again is safe: works that exist are skipped, and iDDS refuses a name twice in one request."""
        request = submission.handle.get("request")
        if request is None:
            return None
        missing = await self._missing(submission)
        if not missing:
            return str(request)
        if not abandon:
            return None
        until = submission.handle.setdefault("doubted_at", time.time()) + self._site.grace_period
        if submission.cancelling >= submission.live:
            # The polls watch for a late one, so that the others can be cancelled meanwhile.
            return str(request)
        while missing and (left := until - time.time()) > 0:
            await asyncio.sleep(min(left, max(self._site.min_poll_interval, self._site.grace_period / 10)))
            missing = await self._missing(submission)
        if missing == submission.slots:
            return None
        if missing:
            submission.end(missing, "rejected", f"did not reach {self._server.title}, which gave no clear answer")
        return str(request)

    async def _missing(self, submission: Submission) -> set[int]:
        owners = (await self._server.works(submission.handle["request"])).owners
        absent = {slot for slot, at in submission.elements().items() if (submission.token, at) not in owners}
        return absent & submission.live

    async def _request(self, client: Client, workspace: Workspace, first: Request) -> int | InvalidStage:
        """The try's workflow, which is made for its first job."""
        ledger = workspace.ledger
        if noted := ledger.handle.get("workflow"):
            # A late twin of a workflow does no harm: it gets no works.
            made = noted.get("request") or await self._server.request_named(noted["name"])
        else:
            made, noted = None, {"name": f"{self._stem(ledger, first)}.{secrets.token_hex(8)}"}
            ledger.handle["workflow"] = noted
            workspace.save()
        if made is None:
            fields = self._workflow(ledger, first) | _limits(first) | {"max_walltime": _OPEN_FOR}
            made = await client.submit("workflow", workflow=fields)
            if isinstance(made, InvalidStage):
                return made
        if "request" not in noted:
            noted["request"] = made
            ledger.handle.setdefault("open", []).append(made)
        return int(made)

    async def _send(
        self, client: Client, workspace: Workspace, batch: Batch, request: int, token: str
    ) -> str | InvalidStage:
        ledger, submission = workspace.ledger, batch.submission
        due = await self._missing(submission) if "request" in submission.handle else submission.live
        submission.handle = {"request": request}
        workspace.save()
        workflow = self._workflow(ledger, batch.request) | {"request_id": request, "token": token}
        refusals: dict[int, InvalidStage] = {}
        for element, job in enumerate(batch.jobs, 1):
            if job.slot in due:
                work = self._work(ledger, batch, job, element)
                made = await client.submit("work", workflow=workflow, work=work, limits=_limits(batch.request))
                if isinstance(made, InvalidStage):
                    refusals[job.slot] = made
        # The relay can report a failure after iDDS has stored the work.
        if refusals and (refused := await self._missing(submission) & refusals.keys()):
            if refused == submission.slots:
                return refusals[min(refused)]
            submission.end(refused, "rejected", str(refusals[min(refused)]))
        return str(request)

    def _stem(self, ledger: Ledger, request: Request) -> str:
        return f"{self._server.connection.prefix(Options(**request.options))}.{plain(ledger.stage_name, 24)}"

    def _workflow(self, ledger: Ledger, request: Request) -> dict[str, Any]:
        """Each work carries a copy of its workflow's settings, so jobs can differ in them."""
        extras = self._server.connection.extras
        return Options(**request.options).model_dump(include=_ON_THE_WORKFLOW) | {
            "name": _workflow_name(ledger),
            "sandbox": f"{self._server.connection.cache_url}/cache/{ledger.handle['sandbox']}",
            "queue": request.queue,
            "vo": extras.task_vo,
        }

    def _work(self, ledger: Ledger, batch: Batch, job: FrozenJob, element: int) -> dict[str, Any]:
        submission, request, revision = batch.submission, batch.request, str(ledger.revision)
        options = Options(**request.options)
        name = f"{self._stem(ledger, request)}.{plain(job.name, 24)}_{job.index}.{mark(submission.token, element)}"
        alone = submission.model_copy(update={"slots": {job.slot}})
        return {
            "name": name,
            "job_key": name,
            "func": sandbox.function(revision),
            # These go on the job's command line, where all who can see the task can read them.
            "kwargs": {
                "folder": sandbox.folder(revision),
                "token": submission.token,
                "slot": job.slot,
                "attempt": submission.attempt,
                "plan": contents.plan(ledger, alone, 0).decode(),
                "limit": ledger.handle["result_limit"],
                "post_script": sandbox.post_script_name(options.post_script),
            },
            "log_dataset_name": f"{name if options.enable_separate_log else _workflow_name(ledger)}.$WORKFLOWID.log/",
            "container_options": {"container_image": request.image} if request.image else None,
        }


def _workflow_name(ledger: Ledger) -> str:
    return str(ledger.handle["workflow"]["name"])


def _limits(request: Request) -> dict[str, Any]:
    """A work inherits none of these from its workflow but the memory."""
    return {
        "core_count": request.cpus or 1,
        "total_memory": math.ceil((request.memory or _DEFAULT_MEMORY) / _MEGABYTE),
        "max_walltime": request.walltime,
        "priority": request.options.get("priority"),
        # The default of 5 would multiply policy.retry_max.
        "max_attempt": 1,
    }
