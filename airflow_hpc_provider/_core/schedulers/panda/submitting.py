"""Makes a try's workflow and adds works to it. Each has a token in its name, by which a lost reply is looked up."""

import asyncio
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Rejected, Unknown
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef, revision_of
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.panda import sandbox
from airflow_hpc_provider._core.schedulers.panda.cache import Cache
from airflow_hpc_provider._core.schedulers.panda.client import Client, open_client
from airflow_hpc_provider._core.schedulers.panda.notes import GridNotes, Workflow, WorkNotes
from airflow_hpc_provider._core.schedulers.panda.replies import mark
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.settings import Options, plain
from airflow_hpc_provider._core.staging import contents
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown

_MEGABYTE = 1024**2
# The AID2E runner's default. iDDS has no way to leave memory to the site.
_DEFAULT_MEMORY = 4000 * _MEGABYTE
_DEFAULT_WALLTIME = 7 * 24 * 3600
# To iDDS, a workflow's walltime is how long it waits for more works when it has none that are live.
_OPEN_FOR = 30 * 24 * 3600
_ON_THE_WORKFLOW = {"cloud", "site", "working_group", "task_type", "processing_type"}
_DROPPED = Rejected(
    "PanDA's cache has dropped the stage's sandbox, as it does after seven days in which nothing looks at the stage. "
    "Run the task again, which uploads a new one."
)


class Submitter:
    def __init__(self, server: Server, site: Site) -> None:
        self._server = server
        self._site = site

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, Answer]:
        answers: dict[str, Answer] = {}
        identities: dict[int, dict[str, Any]] = {}
        declared = [each.submission for each in batches if each.submission.revision is None]
        if declared and await Cache(self._server).has_dropped(workspace.stage):
            # One of which a part may have been sent must still be followed.
            answers = {each.token: _DROPPED for each in declared if not WorkNotes.of(each).request}
            if not (batches := [each for each in batches if each.submission.token not in answers]):
                return answers
        batch = batches[0]
        try:
            async with open_client(self._server, GridNotes.of(workspace.stage).cache) as client:
                for batch in batches:
                    submission = batch.submission
                    request = WorkNotes.of(submission).request or await self._request(client, workspace, batch)
                    if isinstance(request, Rejected):
                        answers[submission.token] = request
                        continue
                    if request not in identities:
                        identities[request] = await self._server.workflow_identity(request)
                    answers[submission.token] = await self._send(client, workspace, batch, identities[request])
        except HpcError as error:
            with WorkNotes.editing(batch.submission) as notes:
                notes.doubted_at = time.time()
            # As an InvalidStage, it would spare the task a retry, and some of the batch's works may exist.
            raised = HpcError(str(error)) if isinstance(error, InvalidStage) else error
            answers[batch.submission.token] = Unknown(str(error), None if isinstance(error, OutcomeUnknown) else raised)
        return answers

    async def find(self, submission: SubmissionRef, *, abandon: bool) -> Accepted | None:
        """Sending again is safe: works that exist are skipped, and iDDS refuses a name twice in one request."""
        request = WorkNotes.of(submission).request
        if request is None:
            return None
        missing = await self._missing(submission, request)
        if not missing or not abandon:
            return None if missing else Accepted(str(request))
        with WorkNotes.editing(submission) as notes:
            notes.doubted_at = notes.doubted_at or time.time()
        if submission.cancelling >= submission.live:
            # The polls watch for a late one, so that the others can be cancelled meanwhile.
            return Accepted(str(request))
        while missing and (left := notes.doubted_at + self._site.grace_period - time.time()) > 0:
            await asyncio.sleep(min(left, max(self._site.min_poll_interval, self._site.grace_period / 10)))
            missing = await self._missing(submission, request)
        if missing == submission.slots:
            return None
        return Accepted(str(request), missing, f"did not reach {self._server.title}, which gave no clear answer")

    def rehearse(self, stage: StageRef, batch: Batch) -> Rehearsal:
        """What iDDS's client is given."""
        works = [self._work(stage, batch, job, element) for element, job in enumerate(batch.jobs, 1)]
        return Rehearsal.of_request(
            {"workflow": self._workflow(stage, batch), "limits": _limits(batch.request), "works": works}
        )

    async def _missing(self, submission: SubmissionRef, request: int) -> frozenset[int]:
        owners, live = (await self._server.works(request)).owners, submission.live
        return frozenset(
            slot for slot, at in submission.elements().items() if slot in live and (submission.token, at) not in owners
        )

    async def _request(self, client: Client, workspace: Workspace, first: Batch) -> int | Rejected:
        """The try's workflow, which is made for its first job."""
        stage, notes = workspace.stage, GridNotes.of(workspace.stage)
        made: int | Rejected | None = None
        if notes.workflow:
            # A late twin of a workflow does no harm: it gets no works.
            made = notes.workflow.request or await self._server.request_named(notes.workflow.name)
        else:
            notes.workflow = Workflow(name=f"{self._stem(stage, first.request)}.{secrets.token_hex(8)}")
            notes.put(stage)
            workspace.save()
        if made is None:
            fields = self._workflow(stage, first) | _limits(first.request) | {"max_walltime": _OPEN_FOR}
            made = await client.submit("workflow", workflow=fields)
        if isinstance(made, int) and notes.workflow.request is None:
            notes.workflow.request, notes.open = made, [*notes.open, made]
            notes.put(stage)
        return made

    async def _send(self, client: Client, workspace: Workspace, batch: Batch, identity: dict[str, Any]) -> Answer:
        stage, submission, request = workspace.stage, batch.submission, identity["request_id"]
        due = await self._missing(submission, request) if WorkNotes.of(submission).request else submission.live
        walltime = batch.request.walltime if contents.time_limit(stage, batch.request) != stage.timeout else None
        file = sandbox.name(stage.stage_id, revision_of(stage, submission))
        WorkNotes(request=request, sandbox=file, cache=GridNotes.of(stage).cache, walltime=walltime).put(submission)
        workspace.save()
        workflow = self._workflow(stage, batch) | identity
        refusals: dict[int, Rejected] = {}
        for element, job in enumerate(batch.jobs, 1):
            if job.slot in due:
                work = self._work(stage, batch, job, element)
                made = await client.submit("work", workflow=workflow, work=work, limits=_limits(batch.request))
                if isinstance(made, Rejected):
                    refusals[job.slot] = made
        # The relay can report a failure after iDDS has stored the work.
        if refusals and (refused := (await self._missing(submission, request)).intersection(refusals)):
            first = refusals[min(refused)]
            return first if refused == submission.slots else Accepted(str(request), refused, first.reason)
        return Accepted(str(request))

    def _stem(self, stage: StageRef, request: Request) -> str:
        return f"{self._server.connection.prefix(Options(**request.options))}.{plain(stage.stage_name, 24)}"

    def _workflow(self, stage: StageRef, batch: Batch) -> dict[str, Any]:
        """Each work carries a copy of its workflow's settings, so jobs can differ in them."""
        extras, request = self._server.connection.extras, batch.request
        file = sandbox.name(stage.stage_id, revision_of(stage, batch.submission))
        return Options(**request.options).model_dump(include=_ON_THE_WORKFLOW) | {
            "name": _workflow_name(stage),
            "sandbox": f"{GridNotes.of(stage).cache or self._server.connection.cache_url}/cache/{file}",
            "queue": request.queue,
            "vo": extras.task_vo,
        }

    def _work(self, stage: StageRef, batch: Batch, job: FrozenJob, element: int) -> dict[str, Any]:
        submission, request, revision = batch.submission, batch.request, revision_of(stage, batch.submission)
        options = Options(**request.options)
        name = f"{self._stem(stage, request)}.{plain(job.name, 24)}_{job.index}.{mark(submission.token, element)}"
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
                "plan": contents.plan([job.slot], submission, contents.time_limit(stage, request)).decode(),
                "limit": GridNotes.of(stage).result_limit,
                "post_script": sandbox.post_script_name(options.post_script),
            },
            "log_dataset_name": f"{name if options.enable_separate_log else _workflow_name(stage)}.$WORKFLOWID.log/",
            "container_options": {"container_image": request.image} if request.image else None,
        }


def _workflow_name(stage: StageRef) -> str:
    return workflow.name if (workflow := GridNotes.of(stage).workflow) else ""


def _limits(request: Request) -> dict[str, Any]:
    """A work inherits none of these from its workflow but the memory."""
    return {
        "core_count": request.cpus or 1,
        "total_memory": math.ceil((request.memory or _DEFAULT_MEMORY) / _MEGABYTE),
        # iDDS counts seconds, but hands the number on as it is to JEDI, which counts hours.
        "max_walltime": math.ceil((request.walltime or _DEFAULT_WALLTIME) / 3600),
        "priority": request.options.get("priority"),
        # The default of 5 would multiply policy.retry_max.
        "max_attempt": 1,
    }
