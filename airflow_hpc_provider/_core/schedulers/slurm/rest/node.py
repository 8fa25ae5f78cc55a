"""A login node of which only the files are used. All that Slurm's commands would do goes to slurmrestd."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.slots import format_ranges
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch.login import Login
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode
from airflow_hpc_provider._core.schedulers.batch.settings import SlurmSettings
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Row, Sent, Target, Ticket
from airflow_hpc_provider._core.schedulers.slurm.dialect import HARMLESS, throttle_steps
from airflow_hpc_provider._core.schedulers.slurm.replies import OUT_OF_REACH
from airflow_hpc_provider._core.schedulers.slurm.rest import diagnosis, listing, submitting
from airflow_hpc_provider._core.schedulers.slurm.rest.api import OLD, Answer, Api
from airflow_hpc_provider._core.schedulers.slurm.rest.description import refuse_beyond
from airflow_hpc_provider._core.schedulers.slurm.rest.dialect import RestDialect
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.local import LocalTransport
from airflow_hpc_provider.exceptions import ClusterUnreachable

# The first versions that cancel many jobs in one request, and that look many up in the history.
_CANCELS_MANY, _RECALLS_MANY = 41, 42
_IN_ONE_URL = 100
# Asking for one job costs the site about as much as listing this many.
_JOBS_WORTH_A_REQUEST = 100
_MOST_REMEMBERED = 1000


class RestNode(LoginNode):
    dialect: RestDialect

    def __init__(self, endpoint: Endpoint, grace: float) -> None:
        self._api = Api(endpoint)
        # The password is then the token, which no SSH server may be offered.
        for_files = endpoint if endpoint.settings(SlurmSettings).token_command else replace(endpoint, password=None)
        super().__init__(for_files, RestDialect(endpoint), grace)
        self.title = f"{self.dialect.title} on {self._api.where}"
        if isinstance(self.transport, LocalTransport):
            bare = self.settings.model_copy(update={"login_shell": False, "login_setup": ()})
            self.login = Login(bare, self.transport, ())
        #: How many jobs of others the last listing had.
        self._others = 0
        self._cancelled: dict[str, set[int]] = {}

    async def close(self) -> None:
        await self._api.close()
        await super().close()

    def credentials_stamp(self) -> object:
        return super().credentials_stamp(), self._api.token

    async def identify(self) -> str:
        await self.queues()
        return f"slurm {self._api.release}, through v0.0.{await self._api.version()} of its REST API"

    def checks(self) -> AsyncIterator[Finding]:
        return diagnosis.checks(self, self._api)

    async def ready(self, jobs: Sequence[FrozenJob]) -> None:
        # A token that is wrong must show before any job is in doubt.
        await self.queues()
        version = await self._api.version()
        for job in jobs if version == OLD else ():
            if job.header or job.request.options:
                named = {"job-name": job.script_name} if job.script_name and job.header is not None else {}
                refuse_beyond(version, named | self.dialect.options_of(job))

    async def queues(self) -> list[str]:
        return [str(each["name"]) for each in await self._api.items("slurm/{}/partitions", "partitions")]

    async def send(self, stage: StageRef, batches: Sequence[Batch]) -> list[Sent]:
        return await submitting.send(self, self._api, stage, batches)

    async def list_queue(self, tickets: Sequence[Ticket]) -> list[Row]:
        """slurmrestd cannot list one user's jobs."""
        jobs = await self._api.items("slurm/{}/jobs", "jobs", trim=listing.trim)
        own = await self.aside(listing.own, jobs, self._api.user, tickets)
        self._others = len(jobs) - len(own)
        return await self.aside(listing.queue_rows, own, tickets, self._cancelled)

    async def poll_queue(
        self, first: str, tickets: Sequence[Ticket]
    ) -> tuple[Reply, Callable[[], Awaitable[list[Row]]]]:
        async def rows() -> list[Row]:
            # Only a listing shows the twin of a submission that was sent again.
            few = 0 < len(tickets) <= max(self._others // _JOBS_WORTH_A_REQUEST, 1)
            if not few or any(ticket.submission.sends > 1 for ticket in tickets):
                return await self.list_queue(tickets)
            jobs = await self._with_ids([ticket.id for ticket in tickets])
            return await self.aside(listing.queue_rows, jobs, tickets, self._cancelled)

        return await self.transport.run(first), rows

    async def history(self, tickets: Sequence[Ticket]) -> list[Row] | None:
        jobs = await self.past([ticket.id for ticket in tickets])
        return None if jobs is None else await self.aside(listing.history_rows, jobs, tickets)

    async def by_id(self, jobs: Sequence[str], *, past: bool) -> list[Row]:
        if past:
            return await self.aside(listing.history_rows, await self.past(jobs) or [], ())
        if len(jobs) <= max(self._others // _JOBS_WORTH_A_REQUEST, 1):
            found = await self._with_ids(jobs)
        else:
            found = await self._api.items("slurm/{}/jobs", "jobs", trim=listing.trim)
            self._others = len(found)
        return await self.aside(listing.queue_rows, found, (), {})

    async def past(self, ids: Sequence[str]) -> list[Any] | None:
        """From accounting, or None if the site has none that takes our token."""
        jobs, width = [], _IN_ONE_URL if await self._api.version() >= _RECALLS_MANY else 1
        for at in range(0, len(ids), width):
            answer = await self._api.call("GET", "slurmdb/{}/jobs", params={"step": ids[at : at + width]})
            if "Nothing found" in answer.error:
                continue
            is_down = OUT_OF_REACH.search(answer.error) and "authentication" not in answer.error
            if answer.has_no_route or (answer.body and answer.error and not is_down):
                return None
            jobs += self._api.items_of(answer, "jobs")
        return jobs

    async def cancel(self, first: str, targets: Sequence[Target]) -> None:
        if first:
            await self.transport.run(first)
        version = await self._api.version()
        if targets and version >= _CANCELS_MANY:
            ids = [each for target in targets for each in _names(target, None)]
            answers = [await self._api.call("DELETE", "slurm/{}/jobs", json={"jobs": ids})]
        else:
            ids = [each for target in targets for each in _names(target, _IN_ONE_URL if version == OLD else 1)]
            answers = [await self._api.call("DELETE", f"slurm/{{}}/job/{quote(each, safe='')}") for each in ids]
        if error := next(filter(None, map(_trouble, answers)), None):
            raise ClusterUnreachable(f"{self.title} did not cancel the jobs: {error}")
        for ticket, _, elements in targets:
            self._cancelled.setdefault(ticket.submission.token, set()).update(elements or ())
        for token in list(self._cancelled)[:-_MOST_REMEMBERED]:
            del self._cancelled[token]

    async def throttle(self, changes: Sequence[tuple[Ticket, int | None]]) -> list[str | None]:
        refusals: list[str | None] = []
        for ticket, throttle in changes:
            refusal = None
            for step in throttle_steps(ticket, throttle):
                change = {"array": str(throttle or 0)} if step == "update" else {"hold": step == "uhold"}
                if refusal := _trouble(await self._api.call("POST", f"slurm/{{}}/job/{ticket.id}", json=change)):
                    break
            refusals.append(refusal)
        return refusals

    async def stop_avoiding(self, tickets: Sequence[Ticket]) -> list[str | None]:
        refusals, is_old = [], await self._api.version() == OLD
        for ticket in tickets:
            own = BatchNotes.of(ticket.submission).excluded
            change = {"exclude_nodes": own} if is_old else {"excluded_nodes": [own]}
            refusals.append(_trouble(await self._api.call("POST", f"slurm/{{}}/job/{ticket.id}", json=change)))
        return refusals

    async def _with_ids(self, ids: Sequence[str]) -> list[Any]:
        jobs = []
        for each in ids:
            answer = await self._api.call("GET", f"slurm/{{}}/job/{each}", trim=listing.trim)
            if not (answer.body and "Invalid job id" in answer.error):
                jobs += self._api.items_of(answer, "jobs")
        return jobs


def _names(target: Target, width: int | None) -> Iterator[str]:
    """Each for up to ``width`` elements."""
    if target.elements is None:
        yield target.id
        return
    width = width or len(target.elements)
    for at in range(0, len(target.elements), width):
        some = target.elements[at : at + width]
        yield f"{target.id}_{some[0]}" if len(some) == 1 else f"{target.id}_[{format_ranges(some)}]"


def _trouble(answer: Answer) -> str | None:
    """What went wrong with a change of jobs, other than that some of them have ended."""
    parts = (each for key in ("status", "results") for each in answer.body.get(key) or () if isinstance(each, dict))
    errors = (error.get("string") if isinstance(error := each.get("error"), dict) else error for each in parts)
    said = (str(each) for each in (answer.error, *errors) if each and each != "No error")
    return next((each for each in said if not HARMLESS.search(each)), None)
