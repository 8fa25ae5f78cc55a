"""Makes sure that an output is what its job wrote, where other jobs can reach it too."""

import re
from collections import Counter
from collections.abc import Sequence

from airflow_hpc_provider._core.model.graph import Graph
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.files import Status
from airflow_hpc_provider._core.staging.records import OutputFile, Record
from airflow_hpc_provider._core.staging.wanted import Reader, Wanted, shown

_SECOND = 10**9
# The link to a function's pickled argument, which the function never sees.
_ARGUMENT = re.compile(r"[0-9a-f]{64}\.pickle")


def explain(attempt: Attempt, record: Record, left: JobFiles) -> None:
    """Put into words what the record says of the job's inputs, and of the files that it left out."""
    outputs, facts = attempt.job.outputs, list[str]()
    for (kind, number, text), count in Counter(record.notes).items():
        path = outputs[int(number)].path if number.isdigit() and int(number) < len(outputs) else None
        if kind == "problem":
            left.message = shown(text)[:1000]
        elif kind in ("old", "input") and path:
            what = (
                f"{count:,} file(s) matching {path!r} were there before it"
                if kind == "old"
                else f"{path!r} is an input"
            )
            facts.append(f'{what}, and did not change; "allow_existing": True takes such files')
    linked = [repr(shown(text)) for kind, _, text in record.notes if kind == "link" and not _ARGUMENT.fullmatch(text)]
    if linked and attempt.outcome == "exit_code":
        # The one that it has complained of comes first.
        linked.sort(key=lambda name: name[1:-1] not in (left.stderr or ""))
        names = ", ".join(linked[:5]) + (" and more" if linked[5:] else "")
        facts.append(f'it had read-only links as inputs ({names}); to change one, give it "mode": "copy"')
    if attempt.outcome == COMPLETED:
        left.remarks += facts
    else:
        left.advice += facts


def void_descendants(read: Sequence[tuple[Attempt, JobFiles]]) -> None:
    """A job may have run before the reading of its parent's files failed that one."""
    if failed := [attempt.job.slot for attempt, left in read if left.fault]:
        graph, slots = Graph({}), {attempt.job.name: attempt.job.slot for attempt, _ in read}
        for attempt, _ in read:
            for parent in slots.keys() & attempt.job.after:
                graph.add(slots[parent], attempt.job.slot)
        void = graph.descendants(failed)
        for attempt, left in read:
            left.is_void = attempt.job.slot in void


async def drop_changed(reader: Reader, exposed: Sequence[Wanted]) -> set[Wanted]:
    """Turn to a job's own copy where it has one. Returns the files that have none, and are not as it left them."""
    while True:
        copies = {each: f"{layout.kept(each.attempt.job.slot)}/{each.listed.path}" for each in exposed if each.listed}
        found = await reader.files.stat({*(each.path for each in copies), *copies.values()})
        changed = []
        for each, copy in copies.items():
            status = found.get(each.path)
            if status and each.listed and is_as_listed(status, each.listed):
                each.place, each.is_inside = each.path, status.is_inside
            if copy in found and found[copy].size == each.size:
                each.path = copy
                # The result may be given before the next job has run.
                each.place = None if each.attempt.job.is_overwritten else each.place
            elif each.place is None:
                changed.append(each)
        exposed = changed
        if not any(each.attempt.outcome == COMPLETED for each in changed) or not await reader.wait():
            break
    for each in changed:
        each.fail_as_changed(gone=each.path not in found)
    return set(changed)


def is_as_listed(status: Status, listed: OutputFile) -> bool:
    """The first records have no time, and those from a node without GNU find only its seconds."""
    if listed.mtime_ns is None:
        return True
    time = status.mtime_ns if listed.mtime_ns % _SECOND else status.mtime_ns - status.mtime_ns % _SECOND
    return (status.size, time) == (listed.size, listed.mtime_ns)
