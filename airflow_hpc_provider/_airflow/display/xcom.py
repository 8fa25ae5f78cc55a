"""The XCom keys of a stage that has ended."""

from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._core.engine.decide.progress import stage_status
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

STAGE_STATUS = "stage_status"


def side_values(ledger: Ledger, result: StageExecutionResult) -> dict[str, Any]:
    """All but the result itself."""
    values = results_by_name(result.job_statuses or [])
    if result.job_statuses is None:
        # So that nobody takes a part for the whole.
        values = dict.fromkeys(values)
    elif ledger.single:
        values = {key: next(iter(by_name.values()), None) for key, by_name in values.items()}
    status = stage_status(ledger)
    if status.status in ("queued", "running"):
        status.status = "failed"
    return {**values, STAGE_STATUS: status.model_dump()}


def results_by_name(jobs: Sequence[JobStatus]) -> dict[str, Any]:
    return {
        "objectives": {
            job.name: job.objectives for job in jobs if job.status == COMPLETED and job.objectives is not None
        },
        "results_details": {job.name: details_of(job) for job in jobs},
    }


def details_of(job: JobStatus) -> dict[str, Any]:
    completed = job.status == COMPLETED
    return {"status": completed, "error": None if completed else job.message, "metrics": job.metrics}
