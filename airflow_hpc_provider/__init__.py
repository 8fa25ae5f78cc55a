"""Run jobs, and stages of thousands of jobs, on HPC schedulers from Apache Airflow."""

from airflow_hpc_provider.exceptions import StopStage
from airflow_hpc_provider.models.declarations import Job, Policy, Prune, Resources
from airflow_hpc_provider.models.plans import PlannedSubmission
from airflow_hpc_provider.models.results import JobStatus, Progress, StageExecutionResult, StageStatus
from airflow_hpc_provider.upstream import output_file, output_files

__all__ = [
    "Job",
    "JobStatus",
    "PlannedSubmission",
    "Policy",
    "Progress",
    "Prune",
    "Resources",
    "StageExecutionResult",
    "StageStatus",
    "StopStage",
    "output_file",
    "output_files",
]
