"""Reads what jjobs and jhist say."""

import re

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.observations import unknown_state
from airflow_hpc_provider._core.model.slots import parse_ranges
from airflow_hpc_provider._core.schedulers.batch.terms import Row
from airflow_hpc_provider._core.schedulers.lsf import family
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: Begins a line of ours, with the ids that jjobs was asked for.
ASKED = "HPC-ASKED"

_STATES = family.states("the scheduler")
_STATES["UNKNOWN"] = _STATES["UNKWN"]
# Only the first columns split safely: a pending job has no host, and a name can hold spaces.
_ROW = re.compile(rf"([1-9]\d*)(?:{family.INDEXES})?\s+\S+\s+([A-Z][A-Z_]+)\s(.*)")
_OURS = re.compile(rf"hpc-[0-9a-f]{{16}}(?:{family.INDEXES})?")
#: In place of our own names, anybody's.
ANY_NAME = re.compile(rf"{family.INDEXES}|$")
_NOT_FOUND = re.compile(r"Job <(\d+)> is not found")
_PAST = re.compile(rf"Job <([1-9]\d*)(?:{family.INDEXES})?>.*?Job Name <([^>]*)>", re.DOTALL)
_EVENTS = re.compile(r"\d: (Done successfully|Exited|Started on|Submitted from)")
_ENDINGS = {"Done successfully": "DONE", "Exited": "EXIT"}


def queue_rows(reply: Reply, largest_array: int, name: re.Pattern[str] = _OURS) -> list[Row]:
    text = reply.text
    lines = text.splitlines()
    asked = {word for line in lines if line.startswith(ASKED) for word in line.split()[1:]}
    absent = set(_NOT_FOUND.findall(text))
    # The exit code for an unknown id varies, and without the header garbage would look like an empty queue.
    listed = any(line.startswith("JOBID") for line in lines) and (not reply.code or absent)
    if not listed and not (asked and asked <= absent):
        said = " ".join(line for line in lines if not line.startswith(ASKED))
        kind = ClusterUnreachable if reply.code else UnreadableReply
        raise kind(f"jjobs failed: {Reply(reply.code, f'{reply.err} {said}'.encode(), '').complaint}")
    rows = []
    for line in lines:
        ours = name.search(line)
        if match := _ROW.match(line):
            job, indexes, state, label = match.groups()
            indexes = indexes or (ours and ours[1])
            # An array's pending elements share a row, which stands for all that have none of their own.
            unlisted = range(1, largest_array + 1) if state in ("PEND", "PSUSP") else None
            rows.append(
                Row(
                    job,
                    label,
                    _STATES.get(state) or unknown_state(state),
                    parse_ranges(indexes) if indexes else unlisted,
                )
            )
        elif ours and line[:1].isdigit():
            raise UnreadableReply(f"jjobs printed a row that cannot be read: {line[:200]!r}")
    return sorted(rows, key=lambda row: -len(row.elements or ()))


def history_rows(reply: Reply, name: re.Pattern[str] = _OURS) -> list[Row]:
    """The jobs that have ended. The format is not documented, so what cannot be read is passed over."""
    rows = []
    for record in family.records(reply.text):
        match, events = _PAST.search(record), _EVENTS.findall(record)
        if match and events and events[-1] in _ENDINGS and (ours := name.search(match[3])):
            indexes = match[2] or ours[1]
            rows.append(Row(match[1], match[3], _STATES[_ENDINGS[events[-1]]], parse_ranges(indexes or "") or None))
    return rows
