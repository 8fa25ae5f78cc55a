"""Looks at all stages on a cluster with one queue query, and reads files only for jobs that have ended."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from airflow_hpc_provider._core.model.faults import UnknownFormat, require_format
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.base import Look
from airflow_hpc_provider._core.schedulers.batch.cluster import Cluster, root_of, ticket_of
from airflow_hpc_provider._core.schedulers.batch.dialect import Row, Ticket
from airflow_hpc_provider._core.schedulers.batch.queue import by_cluster, by_element, by_token, on_cluster
from airflow_hpc_provider._core.schedulers.batch.verdict import judge
from airflow_hpc_provider._core.staging import layout, records
from airflow_hpc_provider._core.staging.completion_hints import Glancer
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_LOG_TAIL = 1024
_IDS_IN_ONE_QUERY = 2000
# Asking for more at once would hold up the event loop, which is shared.
_ENDINGS_IN_ONE_READ = 4000
# A triggerer lives for months, and a site may gain a history or mend it.
_WITHOUT_HISTORY = 3600

_Result = TypeVar("_Result")

# One line: the host, then a word for each folder. A folder whose work_dir's parent is missing too has not
# been deleted: its file system is away.
_CHECK_FOLDERS = f"""
printf '%s' "$(uname -n)"
for hpc_root; do
    if [ -e "$hpc_root/{layout.MARKER}" ]; then printf ' here'
    elif hpc_marker=$(cd "$hpc_root" 2>/dev/null && compgen -G '{layout.ANY_MARKER}'); then
        hpc_marker=${{hpc_marker##*-}}; printf ' %s' "${{hpc_marker//[!0-9A-Za-z]/_}}"
    elif [ -d "${{hpc_root%/*/*}}/" ]; then printf ' gone'
    else printf ' away'
    fi
done
echo
"""


@dataclass(slots=True)
class _Ending:
    """A job that the queue does not show as live."""

    stage: int
    root: str
    ticket: Ticket
    slot: int
    element: int
    row: Row | None


def _recall(endings: list[_Ending], absent: dict[str, Ticket], history: dict[str, list[Row]]) -> None:
    past = {token: by_element(ticket, history.get(token, ())) for token, ticket in absent.items()}
    for each in endings:
        each.row = each.row or past[each.ticket.submission.token].get(each.element)


class Poller:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._dialect = cluster.dialect
        self._glancer = Glancer(cluster.transport)
        self._no_history_until = 0.0
        # Not the loop's own pool, where a poll would queue behind every task's calls to Airflow.
        self._thread = ThreadPoolExecutor(1, "airflow-hpc-poller")
        #: The queue at the last poll, by token.
        self.rows: dict[str, list[Row]] = {}

    async def poll(self, ledgers: Sequence[Ledger]) -> list[Look]:
        placed = [(at, ledger) for at, ledger in enumerate(ledgers) if "folder" in ledger.handle]
        tickets = {at: [ticket_of(ledger, sub) for sub in ledger.watched()] for at, ledger in placed}
        everything = [ticket for group in tickets.values() for ticket in group]
        roots = join(root_of(ledger) for _, ledger in placed)
        clusters = by_cluster(everything) or {"": []}
        query = self._dialect.queue_command(next(iter(clusters.values())))
        reply = await self._cluster.run(f"set -- {roots}{_CHECK_FOLDERS}{query}")
        first, _, listing = reply.out.partition(b"\n")
        host, *places = first.decode(errors="replace").split(" ")
        if len(places) != len(placed):
            raise ClusterUnreachable(f"{self._cluster.title} could not be asked: {reply.complaint}")
        unanswered = await self._read_queues(clusters, Reply(reply.code, listing, reply.err))

        looks: list[Look] = [{} for _ in ledgers]
        endings: list[_Ending] = []

        def sort() -> None:
            for (at, ledger), place in zip(placed, places, strict=True):
                trouble = self._trouble(ledger, host, place)
                # Jobs outlive their folder, and cancelling them needs looks to confirm it.
                if trouble and not (place == "gone" and any(sub.cancelling for sub in ledger.watched())):
                    looks[at] = trouble
                    continue
                if silent := unanswered.keys() & (ticket.submission.token for ticket in tickets[at]):
                    looks[at] = unanswered[min(silent)]
                    continue
                observations: dict[int, Observation] = {}
                looks[at] = observations
                for ticket in tickets[at]:
                    endings.extend(self._sort(at, root_of(ledger), ticket, observations))

        await self._aside(sort)
        await self._settle(endings, looks)
        # What was seen still holds, and the next poll finds the twins again.
        with contextlib.suppress(ClusterUnreachable):
            await self._cancel_twins(everything)
        return looks

    async def history(self, tickets: Sequence[Ticket]) -> dict[str, list[Row]]:
        """By token; empty where the site keeps none."""
        rows: list[Row] = []
        for some in (
            group[start : start + _IDS_IN_ONE_QUERY]
            for group in by_cluster(tickets).values()
            for start in range(0, len(group), _IDS_IN_ONE_QUERY)
        ):
            command = self._dialect.history_command(some) if time.time() >= self._no_history_until else None
            if command is None:
                break
            found = await self._aside(self._dialect.parse_history, await self._cluster.run(command), some)
            if found is None:
                self._no_history_until = time.time() + _WITHOUT_HISTORY
            rows += found or []
        return await self._aside(by_token, rows) if rows else {}

    async def glance(self, ledgers: Sequence[Ledger]) -> bool:
        return await self._glancer.glance(ledgers)

    async def _aside(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """For what takes time in proportion to the number of jobs."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def _read_queues(self, clusters: dict[str, list[Ticket]], first: Reply) -> dict[str, HpcError]:
        """One cluster's outage concerns only its own submissions. Returns their errors by token."""
        rows: list[Row] = []
        errors: dict[str, HpcError] = {}
        for at, (name, tickets) in enumerate(clusters.items()):
            try:
                reply = await self._cluster.run(self._dialect.queue_command(tickets)) if at else first
                rows += on_cluster(await self._aside(self._dialect.parse_queue, reply), name)
            except ClusterUnreachable as error:
                errors[name] = error
        if len(errors) == len(clusters):
            raise errors[min(errors)]
        self.rows = await self._aside(by_token, rows)
        return {ticket.submission.token: error for name, error in errors.items() for ticket in clusters[name]}

    def _trouble(self, ledger: Ledger, host: str, place: str) -> HpcError | None:
        if ledger.handle.get("host", host) != host:
            return self._cluster.elsewhere(ledger)
        if place == "gone":
            return self._cluster.gone(ledger)
        if place == "away":
            return ClusterUnreachable(f"The file system of {root_of(ledger)} is not there on {host}.")
        try:
            if place != "here":
                require_format("The stage folder", int(place) if place.isdigit() else place, layout.FORMAT)
        except UnknownFormat as error:
            return error
        return None

    def _sort(self, stage: int, root: str, ticket: Ticket, observations: dict[int, Observation]) -> list[_Ending]:
        submission = ticket.submission
        rows = by_element(ticket, self.rows.get(submission.token, ()))
        if rows and len(submission.handle.get("clusters", ())) > 1:
            submission.handle["clusters"] = [rows[min(rows)].cluster]
        live, endings = submission.live, []
        for slot, element in submission.elements().items():
            if slot in live:
                row = rows.get(element)
                if row and row.observation.state in LIVE_STATES:
                    observations[slot] = row.observation
                else:
                    endings.append(_Ending(stage, root, ticket, slot, element, row))
        return endings

    async def _settle(self, endings: list[_Ending], looks: list[Look]) -> None:
        """The records are read after the queue, so that a job which has left it has written its own.

        A failure here concerns only the stages that needed the answer.
        """
        absent = {each.ticket.submission.token: each.ticket for each in endings if each.row is None}
        try:
            history = await self.history(list(absent.values()))
        except ClusterUnreachable as error:
            for each in endings:
                if each.row is None:
                    looks[each.stage] = error
        else:
            if history:
                await self._aside(_recall, endings, absent, history)

        endings = [each for each in endings if isinstance(looks[each.stage], dict)]
        for start in range(0, len(endings), _ENDINGS_IN_ONE_READ):
            try:
                await self._read_records(endings[start : start + _ENDINGS_IN_ONE_READ], looks)
            except ClusterUnreachable as error:
                for each in endings[start:]:
                    looks[each.stage] = error
                return

    async def _read_records(self, endings: list[_Ending], looks: list[Look]) -> None:
        reads, logs = [], {}
        for each in endings:
            submission = each.ticket.submission
            token = submission.token
            reads.append(records.request(f"{each.root}/", token, each.element, len(submission.slots), records.HEAD))
            if each.row is None or each.row.observation.state != COMPLETED:
                path = logs[token, each.element] = f"{each.root}/{layout.scheduler_log(token, each.element)}"
                reads.append(Read(path, _LOG_TAIL, tail=True))
        found = await RemoteFiles(self._cluster.transport).read(reads)
        await self._aside(self._judge, endings, found, logs, looks)

    def _judge(
        self,
        endings: list[_Ending],
        found: dict[str, bytes],
        logs: dict[tuple[str, int], str],
        looks: list[Look],
    ) -> None:
        written = records.parse_all(found)
        for each in endings:
            key = each.ticket.submission.token, each.element
            text = found.get(logs.get(key, ""), b"").decode(errors="replace")
            if isinstance(observations := looks[each.stage], dict):
                observations[each.slot] = judge(
                    each.row, written.get(key), self._dialect.reason_in_log(text) if text else None
                )

    async def _cancel_twins(self, tickets: Sequence[Ticket]) -> None:
        """A twin would exit as soon as it started, but until then it holds a place in the queue."""
        twins = {
            (row.id, row.cluster): replace(ticket, cluster=row.cluster)
            for ticket in tickets
            for row in self.rows.get(ticket.submission.token, ())
            if row.id != ticket.id and row.observation.state == "queued"
        }
        if twins:
            await self._cluster.run(
                self._dialect.cancel_command([(ticket, id_, None) for (id_, _), ticket in twins.items()])
            )
