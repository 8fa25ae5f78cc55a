"""Reads what a stage's ended jobs left, and lets that correct their verdicts."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from airflow_hpc_provider._core.engine import report
from airflow_hpc_provider._core.engine.packing import returns
from airflow_hpc_provider._core.engine.packing.allocations import for_scheduler
from airflow_hpc_provider._core.engine.roster import Report, Roster
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import budget, downloads
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.packs.files import EndIndex
from airflow_hpc_provider.exceptions import ClusterUnreachable
from airflow_hpc_provider.models.results import JobStatus


async def collect(
    roster: Roster,
    scheduler: Scheduler,
    workspace: Workspace,
    attempts: Sequence[Attempt],
    *,
    final: bool,
    index: EndIndex | None = None,
) -> dict[int, JobFiles]:
    """A completed job whose results cannot be used has failed after all, and may then be retried.

    The scheduler is asked for its figures only by the ``final`` reading.
    """
    ledger = roster.ledger
    attempts = sorted((each for each in attempts if each.submission.native_id), key=lambda each: each.job.index)
    if not attempts:
        return {}
    files = await returns.collect(scheduler, workspace, ledger, attempts, index)
    # The result does not wait for mere figures.
    with contextlib.suppress(ClusterUnreachable):
        if final and (plain := [each for each in attempts if not each.submission.is_queue]):
            await scheduler.add_usage(for_scheduler(ledger), plain, files)
        repeated = {each.job.slot: each.job for each in attempts if each.submission.attempt > 1}
        earlier = [each for past in report.attempts_of(ledger, repeated).values() for each in past[:-1]]
        records = await returns.read_records(scheduler, ledger, earlier, index)
        for each in earlier:
            if (record := records.get((each.submission.token, each.element))) and (left := files.get(each.job.slot)):
                left.earlier[each.submission.token] = JobFiles(
                    record.code,
                    started_at=record.started_at,
                    ended_at=record.ended_at,
                    cpu_seconds=round(record.cpu_seconds, 3),
                    cores=left.cores,
                )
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


def report_of(slot: int, status: JobStatus, left: JobFiles | None) -> Report:
    left = left or JobFiles()
    return Report(slot=slot, status=status, origins={k or "": v for k, v in left.origins.items()}, pinned=left.pinned)


def within_limits(reports: Collection[Report]) -> list[Report]:
    """Each batch of reports kept to the limits of a stage. What all of them exceed goes by location, or is cut."""
    sizes = [((each.slot, key), at.get("parsed", at["size"])) for each in reports for key, at in each.origins.items()]
    fitting = budget.fitting((e for e in sizes if not e[0][1]), budget.OBJECTIVES_EACH, budget.OBJECTIVES_IN_ALL)
    fitting |= budget.fitting((e for e in sizes if e[0][1]), budget.INLINE_EACH, budget.INLINE_IN_ALL)
    tails = sum(len(each.status.stdout or "") + len(each.status.stderr or "") for each in reports)
    if len(fitting) == len(sizes) and tails <= budget.TAILS_IN_ALL:
        return list(reports)
    limits = budget.shared_tails(
        [each.slot for each in reports if each.status.status == "failed"],
        [each.slot for each in reports if each.status.status != "failed"],
    )

    def fitted(each: Report) -> Report:
        status, limit = each.status, limits.get(each.slot)
        excess = {
            key: {"location": at["location"], "size": at["size"]}
            for key, at in each.origins.items()
            if (each.slot, key) not in fitting
        }
        changes = {
            "objectives": excess.get("", status.objectives),
            "message": status.message or (f"the objectives file {budget.BEYOND_THE_STAGE}" if "" in excess else None),
            "outputs": {path: excess.get(path, value) for path, value in status.outputs.items()},
            "stdout": status.stdout and (status.stdout[-limit:] if limit else None),
            "stderr": status.stderr and (status.stderr[-limit:] if limit else None),
        }
        return Report(slot=each.slot, status=status.model_copy(update=changes), pinned=each.pinned or bool(excess))

    return list(map(fitted, reports))
