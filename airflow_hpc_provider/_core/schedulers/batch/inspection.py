"""Sees a command-line scheduler's jobs by their tokens, so also those that no ledger has an id for."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.schedulers.batch.cluster import Cluster, root_of, stem_of, ticket_of
from airflow_hpc_provider._core.schedulers.batch.diagnosis import diagnose, try_work_folder
from airflow_hpc_provider._core.schedulers.batch.dialect import Row, Ticket
from airflow_hpc_provider._core.schedulers.batch.queue import by_token, read_queue
from airflow_hpc_provider._core.schedulers.inspection import Finding, Inspector, Presence
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.listing import StageFolder, list_folders
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import HpcError


class FolderInspector(Inspector):
    """For a scheduler that has stage folders, runs one job a token, and knows it only by what a ledger notes."""

    def __init__(self, scheduler: Scheduler, transport: Transport, work_dir: str) -> None:
        super().__init__(scheduler)
        self._transport = transport
        self._work_dir = work_dir

    async def diagnose(self) -> AsyncIterator[Finding]:
        async for finding in super().diagnose():
            yield finding
            if finding.status == "failed":
                return
        try:
            yield await try_work_folder(self._transport, self._work_dir)
        except HpcError as error:
            yield Finding.of_error("work folder", error)

    async def folders(self, ledgers: Sequence[Ledger]) -> list[StageFolder]:
        roots = [root_of(ledger) for ledger in ledgers if "folder" in ledger.handle]
        return await list_folders(self._transport, self._work_dir, roots)

    def ledger_of(self, folder: StageFolder) -> Ledger | str:
        if folder.tokens - folder.recorded:
            return "its ledger is gone, and nothing shows that its jobs have ended"
        return _ledger_of(folder)


class BatchInspector(FolderInspector):
    def __init__(self, scheduler: Scheduler, cluster: Cluster) -> None:
        super().__init__(scheduler, cluster.transport, cluster.work_dir)
        self._cluster = cluster

    def diagnose(self) -> AsyncIterator[Finding]:
        return diagnose(self._cluster)

    def ledger_of(self, folder: StageFolder) -> Ledger | str:
        return _ledger_of(folder)

    async def census(self, stages: Sequence[tuple[Ledger, Collection[str]]]) -> list[list[Presence] | HpcError]:
        """One queue query. Unlike a poll, it reads no history and no records, and cancels no twin."""
        tickets = [_tickets(ledger, tokens) for ledger, tokens in stages]
        everything = [ticket for group in tickets for ticket in group]
        if not everything:
            return [[] for _ in stages]
        host, unclaimed = await self._unclaimed([ledger for ledger, _ in stages])
        rows = by_token(await read_queue(self._cluster, everything))
        found: list[list[Presence] | HpcError] = []
        for (ledger, _), group in zip(stages, tickets, strict=True):
            presences = []
            for submission in (ticket.submission for ticket in group):
                token = submission.token
                live = _presences(token, rows.get(token, ()))
                presences += live or ([Presence.unconfirmed(token, len(submission.live))] if token in unclaimed else [])
            found.append(presences if ledger.handle.get("host", host) == host else self._cluster.elsewhere(ledger))
        return found

    async def _unclaimed(self, ledgers: Sequence[Ledger]) -> tuple[str, set[str]]:
        """The host's name, and the tokens under which a job that arrived late could still run."""
        tests = [
            f"[ ! -d {quote(root)} ] || [ -L {quote(f'{root}/{layout.owner(sub.token)}')} ] || echo {quote(sub.token)}"
            for ledger in ledgers
            if "folder" in ledger.handle and (root := root_of(ledger))
            for sub in ledger.unconfirmed()
        ]
        host, _, tokens = (await self._transport.run("\n".join(["uname -n", *tests]))).text.partition("\n")
        return host, set(tokens.split())


def _ledger_of(folder: StageFolder) -> Ledger | str:
    stage_id, name = str(folder.origin.get("stage_id")), str(folder.origin.get("stage_name"))
    ledger = Ledger(stage_id=stage_id, stage_name=name, scheduler="", handle={"folder": folder.path})
    as_made = re.fullmatch(r"[0-9a-f]{32}", stage_id) and folder.path.endswith(f"/{stem_of(ledger)}-{stage_id[:12]}")
    return ledger if as_made else "it has been copied or renamed"


def _tickets(ledger: Ledger, tokens: Collection[str]) -> list[Ticket]:
    if "folder" not in ledger.handle:
        return []
    unlisted = sorted(set(tokens) - {submission.token for submission in ledger.submissions})
    others = (Submission(token=token, slots={0}, attempt=1, try_number=1, submitted_at=0) for token in unlisted)
    return [ticket_of(ledger, submission) for submission in (*ledger.submissions, *others)]


def _presences(token: str, rows: Sequence[Row]) -> list[Presence]:
    seen: dict[str, list[tuple[Observation, int]]] = defaultdict(list)
    for row in rows:
        seen[row.id].append((row.observation, len(row.elements or [1])))
    return [presence for job, each in seen.items() if (presence := Presence.of_observations(token, job, each))]
