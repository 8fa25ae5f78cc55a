"""A DAG that cancels the jobs of ended tasks, for sites where only the workers can log in."""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, task


def sweep_dag(dag_id: str = "hpc_sweep", **arguments: Any) -> DAG:
    """Assign it to a name in a DAG file. ``arguments`` are those of ``DAG``. By default it runs every 15 minutes."""

    @task
    def cancel_orphans() -> list[str]:
        from airflow_hpc_provider._airflow.sweep import orphans

        return orphans.cancel_all()

    defaults: dict[str, Any] = {"schedule": timedelta(minutes=15), "catchup": False, "max_active_runs": 1}
    with DAG(dag_id, **defaults | arguments) as dag:
        cancel_orphans()
    return dag
