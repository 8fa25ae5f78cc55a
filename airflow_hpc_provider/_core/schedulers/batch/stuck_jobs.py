"""Ends jobs that a scheduler has set aside for an error, and would keep for ever.

The reason goes into the job's log before the job is removed, because a history may not keep it, and the look that
saw it may be lost.
"""

import re
from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import REASONS
from airflow_hpc_provider._core.schedulers.batch.login_node import by_element
from airflow_hpc_provider._core.schedulers.batch.terms import Row, Target, Ticket
from airflow_hpc_provider._core.transports.shell import quote

_LEAD = "airflow-hpc: removed from the queue as"
_LINE = re.compile(rf"{_LEAD} ({'|'.join(REASONS)}): (.*)")
# It must fit in the part of a log that a poll reads.
_LONGEST_NOTE = 600
#: For a stage that has secrets. The scheduler's reason may quote the job's options, and notes are not masked.
WITHHELD = Observation("queued", note="the scheduler has set it aside for an error, so it is being removed")


def removal(tickets: Sequence[Ticket], rows: Mapping[str, list[Row]]) -> tuple[str, list[Target]]:
    """The script that writes their reasons, and the jobs to cancel after it."""
    lines, targets = [], []
    for ticket in tickets:
        if not any(row.stuck for row in rows.get(ticket.submission.token, ())):
            continue
        stuck = {element: row for element, row in by_element(ticket, rows).items() if row.stuck}
        for element, row in stuck.items():
            note = " ".join(str(row.observation.note).split()).encode()[:_LONGEST_NOTE].decode(errors="ignore")
            line = quote(f"{_LEAD} {row.stuck}: {note}")
            lines.append(f"printf '%s\\n' {line} 2>/dev/null >>{quote(f'{ticket.folder}/{element}.log')}\n")
        if stuck:
            targets.append(Target(ticket, ticket.id, sorted(stuck) if ticket.is_array else None))
    return "".join(lines), targets


def ending(log: str, path: str, *, has_secrets: bool) -> Observation | None:
    """From ``log``, the end of the file at ``path``."""
    if not (found := _LINE.search(log)):
        return None
    withheld = f"was removed from the queue, for a reason that may hold a secret; see {path}"
    return Observation(found[1], note=withheld if has_secrets else found[2])
