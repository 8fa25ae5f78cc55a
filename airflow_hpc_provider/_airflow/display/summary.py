"""What the log and the tab say of a stage that has ended."""

import json
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from airflow_hpc_provider._airflow.display.narration import job_title
from airflow_hpc_provider._airflow.display.wording import counted, inert, log_fold, span
from airflow_hpc_provider._core.engine.views.report import shown_jobs
from airflow_hpc_provider._core.engine.watch.tracker import Log
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

FAILURES_IN_LOG = 5
LINES_OF_A_FAILURE = 30

# Characters of objectives for the tab: for the stage, and the least and most for one job.
_OBJECTIVES, _FEWEST, _MOST = 2_000_000, 100, 20_000
_OUTPUTS_NAMED, _NUMBERS = 20, 12


def log_summary(log: Log, result: StageExecutionResult, ledger: Ledger) -> None:
    """With a single job's tails, because Airflow may overwrite what a trigger streamed."""
    jobs = shown_jobs(result)
    if ledger.single and jobs:
        for earlier in _earlier_slices(jobs[0], ledger):
            log.info("%s", inert(earlier))
        if tails := _tails(jobs[0]):
            log_fold(log, f"The end of the output of job {jobs[0].name!r}", tails)
        log.info("%s", inert(_ending(jobs[0], ledger)))
    else:
        for job in [job for job in jobs if job.status == "failed"][:FAILURES_IN_LOG]:
            log_fold(log, _ending(job, ledger), _tails(job), LINES_OF_A_FAILURE)
        counts = Counter(job.status if job.status != "failed" else f"failed ({job.reason})" for job in jobs)
        counts = counts if result.counts is None else Counter(result.counts)
        tally = ", ".join(f"{count:,} {what}" for what, count in counts.most_common()) or "it has no jobs"
        log.info("%s", inert(f"Stage {result.stage_name!r} has ended: {tally}."))
    if result.results_location and result.job_statuses is None:
        log.info("Every job's result is in %s, which a hook's iter_results reads.", inert(result.results_location))
    for line in _figures(jobs if result.counts is None else []):
        log.info("%s", line)


def details_of(jobs: Sequence[JobStatus]) -> list[dict[str, Any]]:
    """For the tab. It cannot use the result, which may be huge, unpushed, or in another XCom backend."""
    room = min(max(_OBJECTIVES // max(len(jobs), 1), _FEWEST), _MOST)
    details = []
    for job in jobs:
        objectives = "" if job.objectives is None else json.dumps(job.objectives, ensure_ascii=False)
        fields = {
            **job.model_dump(include={"status", "reason", "message", "return_code", "stdout", "stderr", "work_dir"}),
            **{key: value for key, value in job.metrics.items() if not key.endswith("_time")},
            "objectives": objectives[:room] + "…" * (len(objectives) > room) or None,
            "numbers": _numbers(job.objectives) if len(objectives) > room else None,
            "nodes": job.nodes[:_OUTPUTS_NAMED] or None,
            "codes": [each["return_code"] for each in job.history] or None,
            "outputs": list(job.outputs)[:_OUTPUTS_NAMED] or None,
        }
        details.append({key: value for key, value in fields.items() if value is not None})
    return details


def _numbers(objectives: Any) -> dict[str, Any] | None:
    """The tab's columns, for objectives that are too long for it."""
    items = objectives.items() if isinstance(objectives, dict) else ()
    return dict([(key[:80], value) for key, value in items if type(value) in (int, float)][:_NUMBERS]) or None


def observation_of(job: JobStatus) -> Observation:
    start, end = (job.metrics.get(key) for key in ("start_time", "end_time"))
    return Observation(
        job.reason or job.status,
        started_at=start and datetime.fromisoformat(start).timestamp(),
        ended_at=end and datetime.fromisoformat(end).timestamp(),
    )


def _tails(job: JobStatus) -> dict[str, str]:
    streams = {"stdout": job.stdout, "stderr": job.stderr}
    return {stream: text for stream, text in streams.items() if text and text.strip() and text != job.message}


def _is_slice(earlier: dict[str, Any], ledger: Ledger) -> bool:
    return not {earlier["reason"], earlier["return_code"]}.isdisjoint(ledger.rules.continue_on)


def _earlier_slices(job: JobStatus, ledger: Ledger) -> Iterator[str]:
    for number, each in enumerate((each for each in job.history if _is_slice(each, ledger)), 1):
        seconds = each["metrics"].get("run_seconds")
        lasting = f" for {span(seconds)}" if seconds else ""
        yield f"{job_title(job.name, each['native_id'], 1)} ran slice {number}{lasting}."


def _ending(job: JobStatus, ledger: Ledger) -> str:
    how = f"{job.status}: {job.message}" if job.message else job.status
    if job.status in ("cancelled", "unknown") and job.message:
        how = job.message
    slices = 1 + sum(_is_slice(each, ledger) for each in job.history)
    return f"{job_title(job.name, job.native_id, job.attempts, slices)} {how}".rstrip(".") + "."


def _figures(jobs: Sequence[JobStatus]) -> Iterator[str]:
    def having(*keys: str) -> list[dict[str, Any]]:
        return [job.metrics for job in jobs if all(key in job.metrics for key in keys)]

    for label, key in (("Queued", "queue_seconds"), ("Running", "run_seconds")):
        if times := [each[key] for each in having(key)]:
            spread = f"median {span(statistics.median(times))}, longest {span(max(times))}"
            yield f"{label}: {span(times[0]) if len(jobs) == 1 else spread}"
    if costs := having("core_hours"):
        hours = sum(each.get("total_core_hours", each["core_hours"]) for each in costs)
        repeated = sum(any("core_hours" not in each["metrics"] for each in job.history) for job in jobs)
        aside = f", not counting the earlier attempts of {counted(repeated, 'job')}" if repeated else ""
        amount = f"{hours:,.{1 if hours >= 10 else 3}f}" if hours >= 0.001 else "under 0.001"
        yield f"Core-hours: {amount}{aside}"
    used = having("cpu_seconds", "core_hours")
    if held := 3600 * sum(each["core_hours"] for each in used):
        busy = sum(each["cpu_seconds"] for each in used)
        # A site may let a job use cores that it was not given.
        yield f"CPU efficiency: {min(busy / held, 1):.0%} ({span(busy)} of CPU time in {span(held)} of core time)"
    if peaks := having("peak_memory_bytes"):
        top = max(peaks, key=lambda each: (each.get("memory_efficiency", 0), each["peak_memory_bytes"]))
        peak, asked = top["peak_memory_bytes"], top.get("requested_memory_bytes")
        against = f" of {show_size(asked)} requested ({peak / asked:.0%})" if asked else ""
        yield f"Peak memory: {show_size(peak)}{against}{', in the fullest job' * (len(jobs) > 1)}"
