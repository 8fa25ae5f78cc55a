"""Sees a command-line scheduler's jobs by their tokens, so also those that no ledger has an id for."""

from collections import defaultdict
from collections.abc import Sequence

from airflow_hpc_provider._core.model.findings import Presence
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode, by_token
from airflow_hpc_provider._core.schedulers.batch.terms import Row, Ticket
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.layout import FolderNotes, root_of
from airflow_hpc_provider._core.staging.shared_folder import elsewhere
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import HpcError


async def census(node: LoginNode, stages: Sequence[StageRef]) -> list[list[Presence] | HpcError]:
    """One queue query. Unlike a poll, it reads no history and no records, and cancels no twin."""
    tickets = [[Ticket.of(stage, sub) for sub in stage.submissions] if root_of(stage) else [] for stage in stages]
    everything = [ticket for group in tickets for ticket in group]
    if not everything:
        return [[] for _ in stages]
    # Under a token that nobody has claimed, a job that arrived late could still run.
    tests = (
        f"[ ! -d {quote(root)} ] || [ -L {quote(f'{root}/{layout.owner(sub.token)}')} ] || echo {quote(sub.token)}"
        for stage in stages
        for sub in stage.submissions
        if sub.native_id is None and sub.is_live and (root := root_of(stage))
    )
    host, *unclaimed = (await node.transport.run("\n".join(["uname -n", *tests]))).text.split()
    rows = by_token(await node.read_queue(everything))
    found: list[list[Presence] | HpcError] = []
    for stage, group in zip(stages, tickets, strict=True):
        presences = []
        for sub in (ticket.submission for ticket in group):
            doubt = [Presence.unconfirmed(sub.token, len(sub.live))] if sub.token in unclaimed else []
            presences += _presences(sub.token, rows.get(sub.token, ())) or doubt
        notes = FolderNotes.of(stage)
        found.append(presences if notes.host in (None, host) else elsewhere(notes))
    return found


def _presences(token: str, rows: Sequence[Row]) -> list[Presence]:
    seen: dict[str, list[tuple[Observation, int]]] = defaultdict(list)
    for row in rows:
        seen[row.id].append((row.observation, len(row.elements or [1])))
    return [presence for job, each in seen.items() if (presence := Presence.of_observations(token, job, each))]
