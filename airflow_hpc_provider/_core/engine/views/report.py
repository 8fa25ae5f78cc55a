"""Builds a stage's result, and the error that says why it failed. Pure."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from airflow_hpc_provider import exceptions
from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.engine.decide.planning import request_in
from airflow_hpc_provider._core.engine.decide.progress import progress_of, stage_status
from airflow_hpc_provider._core.model import hosts, whereabouts
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED, DECIDED, PRUNED, REASONS, UPSTREAM_FAILED, status_of
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

_IN_FULL = 5
_BY_NAME = 50
_STDERR_LINES = 20
_SIGPIPE_CODE = 141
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


def attempts_of(ledger: Ledger, jobs: Mapping[int, FrozenJob]) -> dict[int, list[Attempt]]:
    """By slot and oldest first, for those of the jobs that have been submitted."""
    attempts, wanted = defaultdict(list), Slots(jobs)
    for submission in ledger.submissions:
        own = submission.tried & wanted
        outcomes = {slot: outcome for outcome, slots in submission.ended.items() for slot in slots & own} if own else {}
        for slot in own:
            element, outcome = submission.slots.rank(slot), outcomes.get(slot)
            attempts[slot].append(Attempt(jobs[slot], submission, element, outcome, slot in submission.downloaded))
    return dict(attempts)


def latest_attempts(ledger: Ledger, jobs: Mapping[int, FrozenJob]) -> list[Attempt]:
    return [each[-1] for each in attempts_of(ledger, jobs).values()]


def job_statuses(
    ledger: Ledger,
    jobs: Mapping[int, FrozenJob],
    slots: Collection[int],
    files: Mapping[int, JobFiles],
    scheduler: Scheduler,
) -> dict[int, JobStatus]:
    """For ``slots``, in their order. ``jobs`` holds at least them and their parents."""
    progress = progress_of(ledger)
    chosen = {slot: jobs[slot] for slot in slots}
    outcomes = {slot: outcome for outcome, ended in progress.ended.items() for slot in ended & chosen}
    holders = autoscale.allocation_ids(ledger, Slots(chosen))

    def id_of(attempt: Attempt) -> str | None:
        if attempt.submission.is_queue:
            return holders.get((attempt.submission.token, attempt.job.slot))
        return scheduler.native_id(attempt.submission, attempt.element)

    attempts = attempts_of(ledger, chosen)
    statuses = []
    for slot, job in chosen.items():
        outcome, past, left = outcomes.get(slot), attempts.get(slot, []), files.get(slot) or JobFiles()
        attempt = past[-1] if past else None
        fields: dict[str, Any] = {"status": "running" if slot in progress.running else "queued"}
        if outcome is not None:
            fields["status"] = status_of(outcome)
            if outcome == UPSTREAM_FAILED:
                fields.update(reason=outcome, message=_blame(ledger, jobs, slot, progress.ended))
            elif outcome in DECIDED:
                fields.update(reason=outcome, message=REASONS[outcome])
            elif outcome != COMPLETED:
                fields.update(reason=outcome, message=_message(outcome, attempt, left))
                if {outcome, left.return_code} & set(ledger.rules.continue_on) and slot not in ledger.current.withdrawn:
                    fields["message"] += f", in the last of its {ledger.rules.max_slices} slices (policy.max_slices)"
                fields["message"] = "; ".join([fields["message"], *left.advice])
            elif remarks := left.remarks + _gaps(jobs, attempt):
                fields["message"] = "; ".join(remarks)
        elif attempt and slot in attempt.submission.cancelling and attempt.outcome is None:
            fields.update(status="unknown", message="was asked to stop, which the scheduler has not confirmed")
        if attempt:
            fields.update(
                native_id=id_of(attempt),
                attempts=attempt.submission.attempt,
                nodes=_nodes(attempt, left),
                metrics=_metrics(ledger, attempt, left),
                history=[_earlier(ledger, each, left, id_of(each)) for each in past[:-1]],
            )
            if build := ledger.builds.get(job.environment or ""):
                fields["packages"] = build.versions_in(attempt.submission.try_number, len(ledger.slots))
            runs = (fields["metrics"], *(each["metrics"] for each in fields["history"]))
            if hours := [each["core_hours"] for each in runs if "core_hours" in each]:
                fields["metrics"]["total_core_hours"] = round(sum(hours), 6)
        if left.written:
            written = {path: each for path, each in left.written.items() if path in left.outputs or path.endswith("/")}
            # The files of jobs that were preassigned have been brought to the worker.
            conn_id = None if ledger.preassigns else ledger.conn_id
            fields["files"], fields["originals"] = whereabouts.described(
                written, conn_id, has_travelled=not scheduler.staging.shares_files
            )
        rejected = outcome == "rejected"
        statuses.append(
            JobStatus(
                job_id=job_id(ledger, job),
                name=job.name,
                stage_id=ledger.stage_id,
                return_code=-1 if rejected else left.return_code,
                stdout="" if rejected else left.stdout,
                stderr=fields["message"] if rejected else left.stderr,
                outputs=left.outputs,
                objectives=left.reports[-1] if outcome == PRUNED and left.reports else left.objectives,
                work_dir=left.work_dir,
                **fields,
            )
        )
    return dict(zip(chosen, statuses, strict=True))


def stage_result(
    ledger: Ledger, statuses: list[JobStatus], cause: str | None = None, dropped: Collection[str] = ()
) -> StageExecutionResult:
    """``cause`` is what ended the stage early, if something did. ``dropped`` names the jobs that do not count."""
    failed = [status for status in statuses if status.status != COMPLETED and status.name not in dropped]
    reasons = Counter(each.reason or each.status for each in failed)
    message = "\n".join(filter(None, [cause, *(_account(ledger, failed, reasons, len(statuses)) if failed else ())]))
    return StageExecutionResult(
        stage_name=ledger.stage_name,
        success=not failed and cause is None,
        error_message=defused(message) or None,
        artifacts={f"{each.name}/{path}": value for each in statuses for path, value in each.outputs.items()},
        job_statuses=statuses,
    )


def counted_result(
    ledger: Ledger, failed: list[JobStatus], location: str | None, cause: str | None
) -> StageExecutionResult:
    """``failed`` are the first of those that did not complete."""
    progress = progress_of(ledger)
    dropped = ledger.search.dropped
    reasons = +Counter(
        {outcome: len(slots - dropped) for outcome, slots in progress.ended.items() if outcome != COMPLETED}
    )
    account = _account(ledger, failed, reasons, progress.total) if reasons else ()
    return StageExecutionResult(
        stage_name=ledger.stage_name,
        success=not reasons and not progress.unfinished and cause is None,
        error_message=defused("\n".join(filter(None, [cause, *account]))) or None,
        job_statuses=None,
        failures=failed,
        counts=stage_status(ledger).counts,
        conn_id=ledger.conn_id,
        results_location=location,
    )


def shown_jobs(result: StageExecutionResult) -> list[JobStatus]:
    return result.job_statuses or result.failures or []


def reasons_of(result: StageExecutionResult) -> set[str | None]:
    """Why jobs failed. Those that were only cancelled say nothing about that, unless they are all."""
    reasons = {each.reason for each in shown_jobs(result) if each.status != COMPLETED} - {UPSTREAM_FAILED, PRUNED}
    return reasons - {"cancelled", None} or reasons


def stage_error(result: StageExecutionResult) -> exceptions.StageFailed:
    reasons = reasons_of(result)
    kind = _ERRORS.get(str(next(iter(reasons)))) if len(reasons) == 1 else None
    return (kind or exceptions.StageFailed)(result.error_message or "", result)


def _message(outcome: str, attempt: Attempt | None, left: JobFiles) -> str:
    if attempt is None:
        return "was cancelled before it was submitted"
    if outcome == "cancelled" and attempt.outcome != outcome:
        return f"was cancelled after its slice {attempt.submission.slice}"
    if left.message:
        return left.message
    if outcome == "exit_code" and left.return_code == _SIGPIPE_CODE:
        return (
            "exited with code 141 (signal 13): a program wrote to a pipe that its reader, such as head, had closed. "
            "Under pipefail, which is set for commands, that fails the job. Write `{ program || true; } | head`, "
            "or begin with `set +o pipefail`"
        )
    if outcome == "exit_code" and left.return_code:
        signal = f" (signal {left.return_code - 128})" if 128 < left.return_code < 160 else ""
        return f"exited with code {left.return_code}{signal}"
    return attempt.submission.note_on(attempt.job.slot, outcome) or REASONS.get(outcome, outcome)


def _gaps(jobs: Mapping[int, FrozenJob], attempt: Attempt | None) -> list[str]:
    gap = attempt.submission.left_out.get(attempt.job.slot) if attempt else None
    return [f"ran without the files of {some_names(jobs, Slots(gap))}, which did not complete"] if gap else []


def some_names(jobs: Mapping[int, FrozenJob], slots: Slots) -> str:
    names = [repr(jobs[slot].name) for slot in slots.first(_IN_FULL) if slot in jobs]
    if not names:
        return f"{len(slots):,} job(s)"
    return ", ".join(names) + (f" and {len(slots) - len(names):,} more" if len(slots) > len(names) else "")


def _blame(ledger: Ledger, jobs: Mapping[int, FrozenJob], slot: int, ended: Mapping[str, Slots]) -> str:
    """A parent that has failed itself comes before one that was only cancelled. One that still runs is not to blame."""
    for group, needed in ledger.quorums.get(slot, ()):
        if (
            len(failed := Slots.joined(group & slots for each, slots in ended.items() if each != COMPLETED))
            > len(group) - needed
        ):
            return f"needs {needed:,} of {len(group):,} jobs, and {some_names(jobs, failed)} did not complete"
    parents = ledger.graph.parents.get(slot, set())
    culprits = [
        (status_of(outcome) != "failed", min(own))
        for outcome, slots in ended.items()
        if outcome != COMPLETED and (own := slots & parents)
    ]
    return (
        f"comes after {jobs[min(culprits)[1]].name!r}, which did not complete" if culprits else REASONS[UPSTREAM_FAILED]
    )


def _earlier(ledger: Ledger, attempt: Attempt, latest: JobFiles, native_id: str | None) -> dict[str, Any]:
    left, outcome = latest.earlier.get(attempt.submission.token) or JobFiles(), str(attempt.outcome)
    return {
        "native_id": native_id,
        "status": status_of(outcome),
        "reason": None if outcome == COMPLETED else outcome,
        "return_code": left.return_code,
        "nodes": _nodes(attempt, left),
        "metrics": _metrics(ledger, attempt, left),
    }


def _nodes(attempt: Attempt, left: JobFiles) -> list[str]:
    noted = attempt.submission.nodes_of(attempt.job.slot)
    # Of a packed job, the ledger knows only the first node.
    return list(hosts.expanded((left.nodes or noted) if attempt.submission.is_queue else (noted or left.nodes)))


def _metrics(ledger: Ledger, attempt: Attempt, left: JobFiles) -> dict[str, Any]:
    submitted, start, end = attempt.submission.submitted_at, left.started_at, left.ended_at
    request = request_in(ledger, attempt.submission, attempt.job)
    run = max(end - start, 0) if start and end else None
    # A script's directives may ask for any number.
    asked = None if attempt.job.header else request.cores
    cores, cpu, peak = left.cores or asked, left.cpu_seconds, left.peak_memory_bytes
    figures = {
        "submit_time": _moment(submitted),
        "start_time": _moment(start),
        "end_time": _moment(end),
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


def _moment(at: float | None) -> str | None:
    if not at:
        return None
    second, micro = divmod(round(at * 1e6), 10**6)
    return f"{_second(second)}.{micro // 1000:03}+00:00"


@functools.lru_cache(maxsize=4096)
def _second(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).isoformat()[:19]


def _account(ledger: Ledger, failed: Sequence[JobStatus], reasons: Counter[str], total: int) -> Iterator[str]:
    tally = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    yield f"Some jobs failed in stage '{ledger.stage_name}': {reasons.total()} of {total} ({tally})."
    # One of each reason comes first, and the cancelled last, so that a rare cause is not buried.
    firsts = {each.reason: each for each in reversed(failed) if each.status == "failed"}
    rest = sorted(failed, key=lambda each: each.status != "failed")
    ordered = list({each.job_id: each for each in chain(reversed(firsts.values()), rest)}.values())
    for each in ordered[:_IN_FULL]:
        facts = [
            each.reason,
            each.native_id and f"id {each.native_id}",
            f"on {', '.join(each.nodes[:_IN_FULL])}{' and more' * bool(each.nodes[_IN_FULL:])}" if each.nodes else None,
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
        unnamed = reasons.total() - _IN_FULL - len(others[:_BY_NAME])
        more = f", and {unnamed} more" if unnamed > 0 else ""
        yield f"- also: {named}{more}"
