"""A login node: runs a dialect's commands, and finds our submissions' rows in the replies."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.login import Login
from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Query, Row, Ticket
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.choice import transport_for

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
        self.folder = SharedFolder(self.transport, self.settings.work_dir, grace, endpoint.settings(Site).encoding)

    async def run(self, script: str) -> Reply:
        return await self.transport.run(await self.login.script() + script)

    async def ask(self, query: Query[_Answer]) -> _Answer:
        return query.read(await self.run(query.command))

    async def read_queue(self, tickets: Sequence[Ticket]) -> list[Row]:
        return [row for some in by_cluster(tickets).values() for row in await self.ask(self.dialect.queue(some))]

    async def queue_advice(self, jobs: Iterable[FrozenJob]) -> str:
        """The remedy, if the cluster can tell that one of these jobs' queues does not exist."""
        site = self.dialect.site
        here = (job for job in jobs if job.request.queue and site.clusters(job, []) == site.clusters(None, []))
        names = {name for job in here for name in str(job.request.queue).split(",")}
        if not names or site.queues is None:
            return ""
        reply = await self.run(site.queues)
        known = dict.fromkeys(line for line in reply.text.splitlines() if re.fullmatch(r"[\w.+-]+", line))
        if reply.code or not known or names <= known.keys():
            return ""
        return f"There is no queue {min(names - known.keys())!r}. Set resources.queue to one of: {', '.join(known)}."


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
