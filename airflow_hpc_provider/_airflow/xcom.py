"""The XCom keys of a stage that has ended."""

from typing import Any

from airflow_hpc_provider._core.engine.progress import stage_status
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

STAGE_STATUS = "stage_status"


def side_values(ledger: Ledger, result: StageExecutionResult) -> dict[str, Any]:
    """All but the result itself."""
    objectives = {job.name: job.objectives for job in result.job_statuses if job.status == COMPLETED}
    details = {job.name: details_of(job) for job in result.job_statuses}
    status = stage_status(ledger)
    if status.status in ("queued", "running"):
        status.status = "failed"
    return {
        "objectives": next(iter(objectives.values()), None)
        if ledger.single
        else {name: value for name, value in objectives.items() if value is not None},
        "results_details": next(iter(details.values()), None) if ledger.single else details,
        STAGE_STATUS: status.model_dump(),
    }


def details_of(job: JobStatus) -> dict[str, Any]:
    return {"status": job.status == COMPLETED, "error": job.message, "metrics": job.metrics}
