"""The hook for Local."""

from airflow_hpc_provider._core.schedulers.local import LocalScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class LocalHook(BaseHpcHook):
    """Runs stages on one host, as detached processes, from plain Python."""

    conn_type = "local"
    hook_name = "Local"
    default_conn_name = None
    scheduler_class = LocalScheduler
