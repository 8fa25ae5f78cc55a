"""What Airflow discovers about this provider."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {"package-name": "airflow-hpc-provider", "name": "HPC", "description": "Jobs on HPC schedulers"}
