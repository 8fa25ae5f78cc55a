"""The hook for Panda."""

from airflow_hpc_provider._core.schedulers.panda.scheduler import PandaScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class PandaHook(BaseHpcHook):
    """Runs stages on the grid, through PanDA and iDDS, from plain Python."""

    conn_type = "panda"
    hook_name = "Panda"
    default_conn_name = "panda_default"
    scheduler_class = PandaScheduler
