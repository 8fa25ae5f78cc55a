"""The executor to name in place of ``LocalExecutor`` on Airflow 3.3."""

from airflow_hpc_provider._airflow.compat.local_executor import SafeLocalExecutor


class LocalExecutor(SafeLocalExecutor):  # type: ignore[misc]
    """Airflow's own, except that it never fails a deferred task for waking early.

    It has the same name so that tasks with ``executor="LocalExecutor"`` still find it.
    """
