"""Builds a stage's result, and the error that says why it failed. Pure."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from airflow_hpc_provider import exceptions
from airflow_hpc_provider._core.engine.planning import request_in
from airflow_hpc_provider._core.engine.progress import progress_of
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED, REASONS, RECALLED, status_of
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

_IN_FULL = 5
_BY_NAME = 50
_STDERR_LINES = 20
_ERRORS = {
    "out_of_memory": exceptions.OutOfMemory,
    "timeout": exceptions.TimedOut,
    "preempted": exceptions.Preempted,
    "node_failure": exceptions.NodeFailure,
}


def job_id(ledger: Ledger, job: FrozenJob) -> str:
    return job.job_id or f"{ledger.stage_name}_{job.name}_{job.index}"


def defused(text: str) -> str:
    """Log viewers open and close folds at these marks, wherever in a line they stand."""
    return re.sub(r"::(?=(?:end)?group::)", ": :", text)


def latest_attempts(ledger: Ledger, jobs: Mapping[int, FrozenJob]) -> dict[int, Attempt]:
    """By slot, for the jobs that have been submitted."""
    attempts = {}
    for submission in reversed(ledger.submissions):
        outcomes = {slot: outcome for outcome, slots in submission.ended.items() for slot in slots}
        for slot, element in submission.elements().items():
            if slot in jobs and slot not in attempts and outcomes.get(slot) != RECALLED:
                attempts[slot] = Attempt(
                    jobs[slot], submission, element, outcomes.get(slot), slot in submission.downloaded
                )
    return attempts


def job_statuses(
    ledger: Ledger, jobs: Mapping[int, FrozenJob], files: Mapping[int, JobFiles], scheduler: Scheduler
) -> list[JobStatus]:
    progress = progress_of(ledger)
    outcomes = {slot: outcome for outcome, slots in progress.ended.items() for slot in slots}
    attempts = latest_attempts(ledger, jobs)
    statuses = []
    for slot, job in jobs.items():
        outcome, attempt, left = outcomes.get(slot), attempts.get(slot), files.get(slot) or JobFiles()
        fields: dict[str, Any] = {"status": "running" if slot in progress.running else "queued"}
        if outcome is not None:
            fields["status"] = status_of(outcome)
            if outcome != COMPLETED:
                fields.update(reason=outcome, message=_message(outcome, attempt, left))
        elif attempt and slot in attempt.submission.cancelling and attempt.outcome is None:
            fields.update(status="unknown", message="was asked to stop, which the scheduler has not confirmed")
        if attempt:
            fields.update(
                native_id=scheduler.native_id(attempt.submission, attempt.element),
                attempts=attempt.submission.attempt,
                metrics=_metrics(ledger, attempt, left),
            )
        rejected = outcome == "rejected"
        statuses.append(
            JobStatus(
                job_id=job_id(ledger, job),
                name=job.name,
                return_code=-1 if rejected else left.return_code,
                stdout="" if rejected else left.stdout,
                stderr=fields["message"] if rejected else left.stderr,
                outputs=left.outputs,
                objectives=left.objectives,
                work_dir=left.work_dir,
                **fields,
            )
        )
    return statuses


def stage_result(ledger: Ledger, statuses: list[JobStatus], cause: str | None = None) -> StageExecutionResult:
    """``cause`` is what ended the stage early, if something did."""
    failed = [status for status in statuses if status.status != COMPLETED]
    message = "\n".join(filter(None, [cause, *(_account(ledger, failed, len(statuses)) if failed else ())]))
    return StageExecutionResult(
        stage_name=ledger.stage_name,
        success=not failed and cause is None,
        error_message=defused(message) or None,
        artifacts={f"{each.name}/{path}": value for each in statuses for path, value in each.outputs.items()},
        job_statuses=statuses,
    )


def reasons_of(result: StageExecutionResult) -> set[str | None]:
    """Why jobs failed. Those that were only cancelled say nothing about that, unless they are all."""
    reasons = {each.reason for each in result.job_statuses if each.status != COMPLETED}
    return reasons - {"cancelled", None} or reasons


def stage_error(result: StageExecutionResult) -> exceptions.StageFailed:
    reasons = reasons_of(result)
    kind = _ERRORS.get(str(next(iter(reasons)))) if len(reasons) == 1 else None
    return (kind or exceptions.StageFailed)(result.error_message or "", result)


def _message(outcome: str, attempt: Attempt | None, left: JobFiles) -> str:
    if attempt is None:
        return "was cancelled before it was submitted"
    if left.message:
        return left.message
    if outcome == "exit_code" and left.return_code:
        signal = f" (signal {left.return_code - 128})" if 128 < left.return_code < 160 else ""
        return f"exited with code {left.return_code}{signal}"
    return attempt.submission.note_on(attempt.job.slot, outcome) or REASONS.get(outcome, outcome)


def _metrics(ledger: Ledger, attempt: Attempt, left: JobFiles) -> dict[str, Any]:
    submitted, start, end = attempt.submission.submitted_at, left.started_at, left.ended_at
    request = request_in(ledger, attempt.submission, attempt.job)
    run = max(end - start, 0) if start and end else None
    # A script's directives may ask for any number.
    asked = None if attempt.job.header else (request.nodes or 1) * (request.tasks_per_node or 1) * (request.cpus or 1)
    cores, cpu, peak = left.cores or asked, left.cpu_seconds, left.peak_memory_bytes
    moments = {"submit_time": submitted, "start_time": start, "end_time": end}
    figures = {
        **{
            key: datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds") for key, at in moments.items() if at
        },
        # The cluster's clock may be behind ours.
        "queue_seconds": start and round(max(start - submitted, 0), 3),
        "run_seconds": run and round(run, 3),
        "cpu_seconds": cpu,
        "cores": cores,
        "core_hours": round(cores * run / 3600, 6) if cores and run else None,
        "cpu_efficiency": round(cpu / (cores * run), 4) if cores and run and cpu is not None else None,
        "peak_memory_bytes": peak,
        "requested_memory_bytes": request.memory,
        "memory_efficiency": round(peak / request.memory, 4) if peak and request.memory else None,
    }
    return {key: value for key, value in figures.items() if value is not None}


def _account(ledger: Ledger, failed: Sequence[JobStatus], total: int) -> Iterator[str]:
    reasons = Counter(each.reason or each.status for each in failed)
    tally = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    yield f"Some jobs failed in stage '{ledger.stage_name}': {len(failed)} of {total} ({tally})."
    # One of each reason comes first, and the cancelled last, so that a rare cause is not buried.
    firsts = {each.reason: each for each in reversed(failed) if each.status == "failed"}
    rest = sorted(failed, key=lambda each: each.status != "failed")
    ordered = list({each.job_id: each for each in chain(reversed(firsts.values()), rest)}.values())
    for each in ordered[:_IN_FULL]:
        facts = [
            each.reason,
            each.native_id and f"id {each.native_id}",
            f"attempt {each.attempts}" if each.attempts else None,
        ]
        yield f"- {each.name} ({', '.join(filter(None, facts))}): {each.message or each.status}"
        if each.work_dir:
            yield f"  folder: {each.work_dir}"
        if each.stderr and each.stderr.strip() and each.stderr != each.message:
            yield "  end of stderr:"
            yield from (f"    {line}" for line in each.stderr.rstrip()[-2000:].splitlines()[-_STDERR_LINES:])
    if others := ordered[_IN_FULL:]:
        named = ", ".join(f"{each.name} ({each.reason or each.status})" for each in others[:_BY_NAME])
        more = f", and {len(others) - _BY_NAME} more" if len(others) > _BY_NAME else ""
        yield f"- also: {named}{more}"
