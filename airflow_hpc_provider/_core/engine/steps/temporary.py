"""Removes temporary outputs that no job needs any more, with the copies that were made of them."""

import posixpath
from collections.abc import Iterator, Mapping

from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.steps import settling
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.manifest import FrozenJob, Link
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.staging import layout, provenance, records
from airflow_hpc_provider._core.staging.files import RemoteFiles
from airflow_hpc_provider._core.staging.records import OutputFile, Record
from airflow_hpc_provider._core.transports.shell import join

# Folders that other jobs had as links are read-only.
_REMOVE = """
hpc_each() {{ local hpc_command=$1; shift; [ $# = 0 ] || printf '%s\\0' "$@" | xargs -0 $hpc_command --; }}
hpc_each 'rm -f' {files} 2>/dev/null || {{ hpc_each 'chmod u+w' {holders}; hpc_each 'rm -f' {files}; }}
hpc_code=$?
hpc_each rmdir {folders} 2>/dev/null
exit $hpc_code
"""


async def remove(tracker: Tracker, logs: StageLogs, makers: Slots) -> None:
    """Only what a record lists, and is still as it was then, so never a file of the user's or of a later job's."""
    ledger, scheduler = logs.ledger, tracker.watcher.scheduler
    folder, graph = scheduler.shared_folder, quorums.whole_graph(ledger)
    assert folder
    own = makers - logs.heads.reused
    takers = Slots.joined(graph.children.get(slot, ()) for slot in own) - logs.heads.reused
    attempts = report.latest_attempts(ledger, {slot: logs.jobs[slot] for slot in own | takers})
    index = await settling.index_for(scheduler, ledger, len(attempts))
    found = await folder.read_records(ledger, attempts, index, limit=records.WHOLE)
    ended = {each.job.slot: record for each in attempts if (record := found.get((each.submission.token, each.element)))}
    made = {slot: _temporary(logs.jobs[slot], ended[slot]) for slot in own & ended}
    listed = {path: file for slot in made for path, file in _originals(logs.jobs[slot], ended[slot], made[slot])}
    copies = {slot: dict(_copies(logs.jobs[slot], ended[slot], made)) for slot in takers & ended}
    listed |= (pair for some in copies.values() for pair in some.items())

    now = await RemoteFiles(folder.transport, layout.root_of(ledger)).stat(listed)
    files = [p for p, status in now.items() if not listed[p].is_folder and provenance.is_as_listed(status, listed[p])]
    # Should such a job ever run again, it must not think that it still has its inputs.
    marks = [f"{layout.job_dir(slot)}/staged" for slot, some in copies.items() if some]
    folders = sorted((path for path in now if listed[path].is_folder), reverse=True)
    holders = {posixpath.dirname(path) for path in files}
    reply = await folder.run_in(
        ledger, _REMOVE.format(files=join(marks + files), holders=join(holders), folders=join(folders))
    )
    ledger.temporary -= makers
    if reply.code:
        tracker.log.warning("Some temporary outputs could not be removed: %s", reply.complaint)
    elif files:
        size = show_size(sum(listed[path].size for path in files))
        tracker.log.info("Removed the temporary outputs of %d job(s): %s with their copies.", len(made), size)


def _temporary(job: FrozenJob, record: Record) -> list[OutputFile]:
    """A job's temporary files, but for those that a lasting output also matches."""
    files = [each for each in record.outputs or () if each.spec < len(job.outputs)]
    lasting = {each.path for each in files if not job.outputs[each.spec].temporary}
    return [each for each in files if each.path not in lasting and each.path != "."]


def _originals(job: FrozenJob, record: Record, files: list[OutputFile]) -> Iterator[tuple[str, OutputFile]]:
    """A job in a ``working_dir`` also sets copies aside."""
    aside = [layout.kept(job.slot), *(layout.given(job.slot, source) for source, _ in job.taken)]
    for base in (str(record.work_dir), *(aside if job.working_dir else ())):
        yield from ((f"{base}/{each.path}", each) for each in files)


def _copies(job: FrozenJob, record: Record, made: Mapping[int, list[OutputFile]]) -> Iterator[tuple[str, OutputFile]]:
    """A child's copies of temporary files, but for those that are its own outputs or that it passes on."""
    if record.outputs is None or record.work_dir == records.REMOVED:
        return
    listed = {each.path for each in record.outputs}
    for link in job.links:
        for each in made.get(link.slot, ()) if link.job and link.slot is not None else ():
            path = _path_of(link, each.path)
            if path and path not in listed and not any(globs.covers(source, path) for source, _ in job.taken):
                yield f"{record.work_dir}/{path}", each


def _path_of(link: Link, path: str) -> str | None:
    """Where a parent's file arrives, if it does."""
    if f"{path}/".startswith(f"{link.source}/"):
        return link.path + path[len(link.source) :]
    if not globs.covers(link.source, path):
        return None
    fixed = globs.MAGIC.split(link.source)[0].rfind("/") + 1
    return posixpath.normpath(f"{link.into}/{path[fixed:]}")
