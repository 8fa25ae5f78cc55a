"""Looks at all stages on a cluster with one queue query, and reads files only for jobs that have ended."""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from airflow_hpc_provider._core.model.observations import Look
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.schedulers.batch import stuck_jobs
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode, by_cluster, by_element, by_token
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Row, Target, Ticket
from airflow_hpc_provider._core.staging import layout, records
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.verdict import Evidence, verdict
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_LOG_TAIL = 1024
_IDS_IN_ONE_QUERY = 2000
# Asking for more at once would hold up the event loop, which is shared.
_ENDINGS_IN_ONE_READ = 4000
# A triggerer lives for months, and a site may gain a history or mend it.
_WITHOUT_HISTORY = 3600

# A loop in bash would take longer than the rest of the poll.
_TIDY = r"""{
    { printf '%s.payload\0' "$@"; printf '%s.params.json\0' "$@"; } | xargs -0 rm -f
    { printf '%s.out\0' "$@"; printf '%s.err\0' "$@"; printf '%s\0' "${hpc_logs[@]}"; } |
        xargs -0 sh -c 'find "$@" -prune -type f -size 0c -exec rm -f {} +' sh
} 2>/dev/null"""

_Rows = dict[str, list[Row]]


@dataclass(slots=True)
class _Ending:
    """A job that the queue does not show as live."""

    stage: int
    ticket: Ticket
    slot: int
    element: int
    row: Row | None
    walltime: int | None

    @property
    def log(self) -> str:
        return f"{self.ticket.folder}/{self.element}.log"


class Poller:
    def __init__(self, node: LoginNode) -> None:
        self._node = node
        self._dialect = node.dialect
        self._no_history_until = 0.0

    async def poll(self, stages: Sequence[StageRef]) -> list[Look]:
        tickets = [[Ticket.of(stage, sub) for sub in stage.watched()] for stage in stages]
        everything = [ticket for group in tickets for ticket in group]
        troubles, rows, unanswered = await self._read_queues(stages, by_cluster(everything) or {"": []})
        looks: list[Look] = [
            trouble or next(filter(None, (unanswered.get(ticket.submission.token) for ticket in group)), None) or {}
            for trouble, group in zip(troubles, tickets, strict=True)
        ]
        endings = await self._node.aside(lambda: list(_sort(stages, tickets, rows, looks)))
        await self._settle(stages, endings, looks)
        # A twin would exit as soon as it started, but until then it holds a place in the queue.
        twins = {
            (row.id, row.cluster): Target(replace(ticket, cluster=row.cluster), row.id)
            for ticket in everything
            for row in rows.get(ticket.submission.token, ())
            if row.id != ticket.id and row.observation.state == "queued"
        }
        marks, stuck = stuck_jobs.removal(everything, rows)
        # If these fail, what was seen still holds, and the next poll tries again.
        with contextlib.suppress(ClusterUnreachable):
            if stuck or twins:
                await self._node.cancel(marks, [*stuck, *twins.values()])
            await self._allow_bad_nodes(everything, rows)
        return looks

    async def history(self, tickets: Sequence[Ticket]) -> dict[str, dict[int, Row]]:
        """By token and element; empty where the site keeps none."""
        rows: list[Row] = []
        for group in by_cluster(tickets).values():
            for start in range(0, len(group), _IDS_IN_ONE_QUERY):
                if time.time() >= self._no_history_until:
                    found = await self._node.history(group[start : start + _IDS_IN_ONE_QUERY])
                    self._no_history_until = time.time() + _WITHOUT_HISTORY if found is None else 0
                    rows += found or []
        past = await self._node.aside(by_token, rows) if rows else {}
        return {ticket.submission.token: by_element(ticket, past) for ticket in tickets}

    async def _allow_bad_nodes(self, tickets: Sequence[Ticket], rows: _Rows) -> None:
        """For submissions that have no other node in service."""
        starved = [
            ticket
            for ticket in tickets
            if ticket.submission.avoid and BatchNotes.of(ticket.submission).excluded is not None
            if any(row.lacks_nodes for row in rows.get(ticket.submission.token, ()))
        ]
        if not starved:
            return
        for ticket, refusal in zip(starved, await self._node.stop_avoiding(starved), strict=False):
            if refusal is None:
                with BatchNotes.editing(ticket.submission) as notes:
                    notes.excluded = None

    async def _read_queues(
        self, stages: Sequence[StageRef], clusters: dict[str, list[Ticket]]
    ) -> tuple[list[HpcError | None], _Rows, dict[str, HpcError]]:
        """Each stage's trouble with its folder, the rows by token, and by token the outage of a single cluster."""
        first, first_rows = await self._node.poll_queue(self._node.folder.check(stages), next(iter(clusters.values())))
        troubles = self._node.folder.troubles(stages, first)
        rows: list[Row] = []
        errors: dict[str, HpcError] = {}
        for at, (name, tickets) in enumerate(clusters.items()):
            try:
                found = await (self._node.list_queue(tickets) if at else first_rows())
                rows += [replace(row, cluster=name) for row in found] if name else found
            except ClusterUnreachable as error:
                errors[name] = error
        if len(errors) == len(clusters):
            raise errors[min(errors)]
        unanswered = {ticket.submission.token: error for name, error in errors.items() for ticket in clusters[name]}
        return troubles, await self._node.aside(by_token, rows), unanswered

    async def _settle(self, stages: Sequence[StageRef], endings: list[_Ending], looks: list[Look]) -> None:
        """The records are read after the queue, so that a job which has left it has written its own.

        A failure here concerns only the stages that needed the answer.
        """
        absent = [each for each in endings if each.row is None]
        try:
            past = await self.history(list({each.ticket.submission.token: each.ticket for each in absent}.values()))
            for each in absent:
                each.row = past[each.ticket.submission.token].get(each.element)
        except ClusterUnreachable as error:
            for each in absent:
                looks[each.stage] = error
        endings = [each for each in endings if isinstance(looks[each.stage], dict)]
        for start in range(0, len(endings), _ENDINGS_IN_ONE_READ):
            some = endings[start : start + _ENDINGS_IN_ONE_READ]
            try:
                found = await RemoteFiles(self._node.transport).read(_reads(some), then=_tidying(some))
            except ClusterUnreachable as error:
                for each in endings[start:]:
                    looks[each.stage] = error
                return
            await self._node.aside(self._judge, stages, some, found, looks)

    def _judge(
        self, stages: Sequence[StageRef], endings: list[_Ending], found: dict[str, bytes], looks: list[Look]
    ) -> None:
        written = records.parse_all(found)
        for each in endings:
            text, row = found.get(each.log, b"").decode(errors="replace"), each.row
            reasons = (reason for words, reason in self._dialect.logged.items() if text and re.search(words, text))
            stuck = stuck_jobs.ending(text, each.log, has_secrets=bool(stages[each.stage].hidden))
            evidence = Evidence(
                stuck or (row.observation if row else None),
                written.get((each.ticket.submission.token, each.element)),
                restarts=row.restarts if row else 0,
                logged=next(reasons, None),
                walltime=each.walltime,
            )
            if isinstance(look := looks[each.stage], dict):
                look[each.slot] = verdict(evidence)


def _sort(stages: Sequence[StageRef], tickets: list[list[Ticket]], rows: _Rows, looks: list[Look]) -> Iterator[_Ending]:
    """Puts the live jobs into the looks, and yields the others."""
    for stage, (group, look) in enumerate(zip(tickets, looks, strict=True)):
        if not isinstance(look, dict):
            continue
        for ticket in group:
            submission, own = ticket.submission, by_element(ticket, rows)
            live, notes = submission.live, BatchNotes.of(submission)
            if own and len(notes.clusters) > 1:
                notes.clusters = [own[min(own)].cluster]
                notes.put(submission)
            for slot, element in submission.elements().items():
                if slot in live and (row := own.get(element)) and row.observation.is_live:
                    look[slot] = stuck_jobs.WITHHELD if row.stuck and stages[stage].hidden else row.observation
                elif slot in live:
                    yield _Ending(stage, ticket, slot, element, own.get(element), notes.walltime)


def _tidying(endings: list[_Ending]) -> str:
    """Sites count files, and of a job that has succeeded nobody wants the text that ran, or an empty log."""
    done = [each for each in endings if each.row and each.row.observation.state == COMPLETED]
    prefixes = (
        f"{each.ticket.folder.rsplit('/', 2)[0]}/{layout.attempt_prefix(each.slot, each.ticket.submission.attempt)}"
        for each in done
    )
    return f"set -- {join(prefixes)}; hpc_logs=({join(each.log for each in done)})\n{_TIDY}" if done else ":"


def _reads(endings: list[_Ending]) -> Iterator[Read]:
    for each in endings:
        yield records.request(each.ticket.folder, each.element, len(each.ticket.submission.slots), records.HEAD)
        if each.row is None or each.row.observation.state != COMPLETED:
            yield Read(each.log, _LOG_TAIL, tail=True)
