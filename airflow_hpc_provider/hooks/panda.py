"""The hook for Panda."""

from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.schedulers.panda import PandaScheduler


class PandaHook(BaseHpcHook):
    """Runs stages on the grid, through PanDA and iDDS, from plain Python."""

    conn_type = "panda"
    hook_name = "Panda"
    default_conn_name = "panda_default"
    scheduler_class = PandaScheduler
