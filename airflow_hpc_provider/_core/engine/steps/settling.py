"""Reads what ended jobs left, once; lets that correct their verdicts; and appends those to the result log."""

import contextlib
import graphlib
import json
from collections.abc import Iterator, Mapping, Sequence

from airflow_hpc_provider._core.engine.backends import collecting, reports, secret_files
from airflow_hpc_provider._core.engine.backends.allocations import for_scheduler
from airflow_hpc_provider._core.engine.decide.progress import progress_of, unsettled
from airflow_hpc_provider._core.engine.state.entries import Result
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.steps import prefetch
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider._core.model.defaults import without_collecting
from airflow_hpc_provider._core.model.graph import Graph
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import downloads, layout
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.packs.files import EndIndex
from airflow_hpc_provider.exceptions import ClusterUnreachable

# Of more jobs than are listed, so many are read together, which still gives each the ends of its logs.
_AT_ONCE = 2000


async def settle(tracker: Tracker, logs: StageLogs, workspace: Workspace, read_ahead: str | None = None) -> None:
    """A completed job whose results cannot be used has failed after all, and may then be retried."""
    ledger, scheduler = tracker.ledger, tracker.watcher.scheduler
    if not (pending := unsettled(ledger, progress_of(ledger))):
        return
    await logs.load_jobs()
    index = await index_for(scheduler, ledger, len(pending))
    slots = [slot for slot in logs.jobs if slot in pending] if len(pending) > _AT_ONCE else list(pending)

    async def settle_some(some: list[int]) -> None:
        nonlocal pending
        attempts = report.latest_attempts(ledger, {slot: logs.jobs[slot] for slot in some if slot in pending})
        files = prefetch.adopted(read_ahead, attempts) or await read(ledger, scheduler, workspace, attempts, index)
        if any(left.fault for left in files.values()):
            tracker.draw_conclusions()
            pending &= unsettled(ledger, progress_of(ledger))
        await logs.add_results(results_of(ledger, logs.jobs, [s for s in some if s in pending], files, scheduler))

    for some in batches(ledger.graph, slots):
        # A batch's objects are gone before the collector is back, which then has nothing to walk.
        with without_collecting():
            await settle_some(some)


def batches(graph: Graph, slots: list[int]) -> Iterator[list[int]]:
    """No job comes in an earlier one than its parents, whose results could yet make it void."""
    if len(slots) <= sizes.MOST_LISTED:
        yield slots
        return
    if graph.parents:
        wanted, parents = Slots(slots), graph.parents
        order = graphlib.TopologicalSorter({slot: parents[slot] for slot in slots if slot in parents}).static_order()
        linked = [slot for slot in order if slot in wanted]
        wanted -= linked
        slots = [slot for slot in slots if slot in wanted] + linked
    yield from (slots[start : start + _AT_ONCE] for start in range(0, len(slots), _AT_ONCE))


async def index_for(scheduler: Scheduler, ledger: Ledger, count: int) -> EndIndex | None:
    """Spares a search of the runners' events for each of many batches."""
    if count <= sizes.MOST_LISTED or scheduler.shared_folder is None:
        return None
    index = EndIndex(scheduler.shared_folder.transport, layout.root_of(ledger))
    await index.load()
    return index


async def read(
    ledger: Ledger,
    scheduler: Scheduler,
    workspace: Workspace,
    attempts: Sequence[Attempt],
    index: EndIndex | None = None,
    *,
    with_usage: bool = True,
) -> Mapping[int, JobFiles]:
    """By slot. The scheduler is asked for its figures only ``with_usage``."""
    attempts = sorted((each for each in attempts if each.submission.native_id), key=lambda each: each.job.index)
    if not attempts:
        return {}
    files = await collecting.collect(scheduler, workspace, ledger, attempts, index)
    # The result does not wait for mere figures.
    with contextlib.suppress(ClusterUnreachable):
        if with_usage and (plain := [each for each in attempts if not each.submission.is_queue]):
            await scheduler.add_usage(for_scheduler(ledger), plain, files)
        repeated = {each.job.slot: each.job for each in attempts if each.submission.attempt > 1}
        earlier = [each for past in report.attempts_of(ledger, repeated).values() for each in past[:-1]]
        records = await collecting.read_records(scheduler, ledger, earlier, index)
        for each in earlier:
            if (record := records.get((each.submission.token, each.element))) and (left := files.get(each.job.slot)):
                left.earlier[each.submission.token] = JobFiles(
                    record.code,
                    started_at=record.started_at,
                    ended_at=record.ended_at,
                    cpu_seconds=round(record.cpu_seconds, 3),
                    cores=left.cores,
                    nodes=record.nodes,
                )
    if ledger.search.proposing:
        mask = secret_files.mask_for(ledger, workspace.storage)
        for slot, reported in (await reports.read(scheduler, ledger, files, mask)).items():
            files[slot].reports = reported
    judge(ledger, attempts, files)
    submissions = {submission.token: submission for submission in ledger.submissions}
    for each in attempts:
        left = files.get(each.job.slot)
        is_delivered = left and each.outcome and not left.undelivered
        if is_delivered and any(output.download_to for output in each.job.outputs):
            submissions[each.submission.token].downloaded.add(each.job.slot)
    downloads.require_delivered(files)
    return files


def judge(ledger: Ledger, attempts: Sequence[Attempt], files: Mapping[int, JobFiles]) -> None:
    """Whoever first reads a completed job's files writes into the ledger that they fail it."""
    submissions = {submission.token: submission for submission in ledger.submissions}
    for each in attempts:
        if (left := files.get(each.job.slot)) and left.fault and each.outcome == COMPLETED:
            submissions[each.submission.token].end({each.job.slot}, left.fault, left.message)


def results_of(
    ledger: Ledger,
    jobs: Mapping[int, FrozenJob],
    slots: Sequence[int],
    files: Mapping[int, JobFiles],
    scheduler: Scheduler,
) -> list[Result]:
    """``jobs`` holds at least those of ``slots`` and their parents."""
    results, nothing = [], JobFiles()
    for slot, status in report.job_statuses(ledger, jobs, slots, files, scheduler).items():
        left = files.get(slot, nothing)
        origins = {key or "": origin for key, origin in left.origins.items()}
        results.append(
            Result(
                slot=slot,
                index=jobs[slot].index,
                pinned=left.pinned,
                gave_way=left.gave_way,
                origins=origins,
                reports_json=json.dumps(left.reports) if left.reports else "[]",
                status=status,
            )
        )
    return results
