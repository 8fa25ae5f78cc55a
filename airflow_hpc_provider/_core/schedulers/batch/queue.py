"""Reads the queues of the clusters that some submissions may be on, and finds the submissions' rows in them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.schedulers.batch.cluster import Cluster
from airflow_hpc_provider._core.schedulers.batch.dialect import Row, Ticket
from airflow_hpc_provider._core.schedulers.batch.verdict import as_one

# Users and sites rewrite names and comments, but not the path of the script that was submitted.
_TOKEN = re.compile(r"(?:hpc-|/tokens/(?=\w+/launch\.sh))([0-9a-f]{16})")


def by_cluster(tickets: Iterable[Ticket]) -> dict[str, list[Ticket]]:
    grouped = defaultdict(list)
    for ticket in tickets:
        for name in ticket.submission.handle.get("clusters") or [""]:
            grouped[name].append(replace(ticket, cluster=name) if name else ticket)
    return grouped


def on_cluster(rows: list[Row], name: str) -> list[Row]:
    return [replace(row, cluster=name) for row in rows] if name else rows


def by_token(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        for token in set(_TOKEN.findall(row.label)):
            grouped[token].append(row)
    return grouped


def by_element(ticket: Ticket, rows: Iterable[Row]) -> dict[int, Row]:
    """Ids wrap around and twins share a token, so a row is believed only if both are the owner's."""
    owned = [row for row in rows if row.id == ticket.id]
    if ticket.is_array:
        return {element: row for row in owned for element in row.elements or ()}
    return {1: as_one(owned)} if owned else {}


async def read_queue(cluster: Cluster, tickets: Sequence[Ticket]) -> list[Row]:
    dialect, rows = cluster.dialect, []
    for name, some in by_cluster(tickets).items():
        rows += on_cluster(dialect.parse_queue(await cluster.run(dialect.queue_command(some))), name)
    return rows
