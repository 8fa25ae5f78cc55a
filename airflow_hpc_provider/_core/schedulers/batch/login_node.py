"""A login node: runs a dialect's commands, and finds our submissions' rows in the replies."""

import asyncio
import re
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.launching import SEND, make_all_folders, send
from airflow_hpc_provider._core.schedulers.batch.login import Login
from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Query, Row, Sent, Target, Ticket
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.choice import transport_for
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import InvalidStage, OutcomeUnknown

# Users and sites rewrite names and comments, but not the path of the script that was submitted.
_TOKEN = re.compile(r"(?:hpc-|/tokens/(?=\w+/launch\.sh))([0-9a-f]{16})")
_PRECEDENCE = ("running", "queued", "unknown")

_Answer = TypeVar("_Answer")


class LoginNode:
    def __init__(self, endpoint: Endpoint, dialect: Dialect, grace: float) -> None:
        self.settings = endpoint.settings(BatchSettings)
        self.dialect = dialect
        self.transport = transport_for(endpoint)
        self.title = f"{dialect.title} on {self.transport.where}"
        self.login = Login(self.settings, self.transport, dialect.programs)
        self.folder = SharedFolder(self.transport, self.settings.work_dir, grace, endpoint.settings(Site))
        # Not the loop's own pool, where a poll would queue behind every task's calls to Airflow.
        self._thread = ThreadPoolExecutor(1, "airflow-hpc-poller")

    async def run(self, script: str) -> Reply:
        return await self.transport.run(await self.login.script() + script)

    async def ask(self, query: Query[_Answer]) -> _Answer:
        return query.read(await self.run(query.command))

    async def aside(self, work: Callable[..., _Answer], *arguments: object) -> _Answer:
        """For what takes time in proportion to the number of jobs."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def read_queue(self, tickets: Sequence[Ticket]) -> list[Row]:
        return [row for some in by_cluster(tickets).values() for row in await self.list_queue(some)]

    async def queue_advice(self, jobs: Iterable[FrozenJob]) -> str:
        """The remedy, if the cluster can tell that one of these jobs' queues does not exist."""
        site = self.dialect.site
        here = (job for job in jobs if job.request.queue and site.clusters(job, []) == site.clusters(None, []))
        names = {name for job in here for name in str(job.request.queue).split(",")}
        if not names or not (known := await self.queues()) or names <= set(known):
            return ""
        return f"There is no queue {min(names - set(known))!r}. Set resources.queue to one of: {', '.join(known)}."

    def site_query(self, stage: StageRef, jobs: int) -> Query[int]:
        """Gives the most jobs in one submission, and notes on the stage which clusters the login sends jobs to."""
        dialect = self.dialect
        arrays = dialect.arrays() if self.settings.arrays and jobs > 1 else Dialect.arrays(dialect)

        def read(reply: Reply) -> int:
            with BatchNotes.editing(stage) as notes:
                notes.clusters = re.findall(r"[^,]+", "".join(re.findall(r"(?m)^clusters=(.+)", reply.text)))
            return arrays.read(reply)

        return Query(f'echo "clusters=$({dialect.site.login_clusters})"\n{arrays.command}', read)

    async def run_sends(
        self, stage: StageRef, batches: Sequence[Batch], sends: str, accepted: str
    ) -> tuple[list[Sent], bytes]:
        """Run calls of ``hpc_send``. Gives what each has reported, and all that was printed."""
        marker = secrets.token_hex(8)
        head = f"{await self.login.script()}hpc_marker={marker} hpc_accepted={quote(accepted)}{SEND}"
        reply = await self.folder.run_in(stage, f"{head}{make_all_folders(batches)}{sends}\nexit 0")
        pieces = (piece.partition("\n") for piece in reply.text.split(f"{marker} ")[1:])
        sent = [Sent(*line.partition(" ")[::2], text) for line, _, text in pieces]
        if reply.code or not sent:
            raise OutcomeUnknown(f"The submit script for {self.title} failed: {reply.complaint}")
        return sent, reply.out

    # All that is asked of the scheduler itself follows. A subclass may reach it by other means than its commands.

    async def close(self) -> None:
        await self.transport.close()

    def credentials_stamp(self) -> object:
        return self.transport.credentials_stamp()

    async def identify(self) -> str:
        reply = await self.run(self.dialect.version())
        if reply.code:
            raise InvalidStage(
                f"Logged in, but {self.title} does not answer: {reply.complaint}. If its commands are not on "
                "the PATH, set login_setup or commands in the connection."
            )
        return reply.text.strip().partition("\n")[0]

    def checks(self) -> AsyncIterator[Finding] | None:
        """For ``airflow hpc check``, in place of those of the scheduler's commands."""
        return None

    async def ready(self, jobs: Sequence[FrozenJob]) -> None:
        """Raise for what only the scheduler can tell is wrong, before anything is submitted."""

    async def queues(self) -> list[str]:
        """Their names; none if they cannot be told."""
        if self.dialect.site.queues is None or (reply := await self.run(self.dialect.site.queues)).code:
            return []
        return list(dict.fromkeys(line for line in reply.text.splitlines() if re.fullmatch(r"[\w.+-]+", line)))

    async def send(self, stage: StageRef, batches: Sequence[Batch]) -> list[Sent]:
        """All in one round trip, up to the first that is not accepted."""
        sends = " &&\n".join(send(self.dialect, stage, batch, self.folder.grace) for batch in batches)
        return (await self.run_sends(stage, batches, sends, self.dialect.accepted))[0]

    async def list_queue(self, tickets: Sequence[Ticket]) -> list[Row]:
        """Of one cluster, as ``Dialect.queue``."""
        query = self.dialect.queue(tickets)
        return await self.aside(query.read, await self.run(query.command))

    async def poll_queue(
        self, first: str, tickets: Sequence[Ticket]
    ) -> tuple[Reply, Callable[[], Awaitable[list[Row]]]]:
        """The reply to ``first``, which prints one line, and what gives the rows of at least ``tickets``."""
        query = self.dialect.queue(tickets)
        reply = await self.run(first + query.command)
        return reply, lambda: self.aside(query.read, replace(reply, out=reply.out.partition(b"\n")[2]))

    async def history(self, tickets: Sequence[Ticket]) -> list[Row] | None:
        """None if the site keeps none."""
        query = self.dialect.history(tickets)
        return await self.aside(query.read, await self.run(query.command)) if query else []

    async def by_id(self, jobs: Sequence[str], *, past: bool) -> list[Row]:
        query = self.dialect.by_id(jobs, past=past)
        return (await self.aside(query.read, await self.run(query.command)) if query else None) or []

    async def cancel(self, first: str, targets: Sequence[Target]) -> None:
        """After the script ``first``."""
        await self.run(first + (self.dialect.cancel(targets) if targets else ""))

    async def throttle(self, changes: Sequence[tuple[Ticket, int | None]]) -> list[str | None]:
        """For each, None or what the scheduler said against it."""
        return await self._refusals(self.dialect.throttle(ticket, limit) for ticket, limit in changes)

    async def stop_avoiding(self, tickets: Sequence[Ticket]) -> list[str | None]:
        """For each, None or what the scheduler said against it."""
        return await self._refusals(map(self.dialect.stop_avoiding, tickets))

    async def _refusals(self, commands: Iterable[str]) -> list[str | None]:
        reply = await self.run("".join(f"{{ {each}; }} 2>&1; printf '\\0%s\\0' $?\n" for each in commands))
        fields = reply.text.split("\0")
        return [None if code == "0" else said for said, code in zip(fields[::2], fields[1::2], strict=False)]


def by_cluster(tickets: Iterable[Ticket]) -> dict[str, list[Ticket]]:
    grouped = defaultdict(list)
    for ticket in tickets:
        for name in BatchNotes.of(ticket.submission).clusters or [""]:
            grouped[name].append(replace(ticket, cluster=name) if name else ticket)
    return grouped


def placed(stage: StageRef, submission: SubmissionRef) -> Ticket:
    """For a submission that a poll has seen, and whose cluster is therefore known."""
    return replace(Ticket.of(stage, submission), cluster=next(iter(BatchNotes.of(submission).clusters), ""))


def by_token(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        for token in set(_TOKEN.findall(row.label)):
            grouped[token].append(row)
    return grouped


def by_element(ticket: Ticket, rows: Mapping[str, list[Row]]) -> dict[int, Row]:
    """Ids wrap around and twins share a token, so a row is believed only if both are the owner's."""
    owned = [row for row in rows.get(ticket.submission.token, ()) if row.id == ticket.id]
    if ticket.is_array:
        return {element: row for row in owned for element in row.elements or ()}
    return {1: owned[0] if len(owned) == 1 else _as_one(owned)} if owned else {}


def _as_one(rows: Sequence[Row]) -> Row:
    """A script's own array is live while any element is, and complete only when every element is."""

    def rank(row: Row) -> int:
        state = row.observation.state
        return _PRECEDENCE.index(state) if state in _PRECEDENCE else len(_PRECEDENCE) + (state == COMPLETED)

    return replace(
        min(rows, key=rank),
        cores=sum(row.cores or 0 for row in rows),
        cpu_seconds=sum(row.cpu_seconds or 0 for row in rows) or None,
        peak_memory_bytes=max(row.peak_memory_bytes or 0 for row in rows) or None,
    )
