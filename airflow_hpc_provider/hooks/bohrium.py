"""The hook for Bohrium."""

from airflow_hpc_provider._core.schedulers.bohrium.scheduler import BohriumScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class BohriumHook(BaseHpcHook):
    """Runs stages on Bohrium, from plain Python."""

    conn_type = "bohrium"
    hook_name = "Bohrium"
    default_conn_name = "bohrium_default"
    scheduler_class = BohriumScheduler
