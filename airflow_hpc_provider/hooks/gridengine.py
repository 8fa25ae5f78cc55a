"""The hook for Grid Engine."""

from airflow_hpc_provider._core.schedulers.gridengine.dialect import GridEngineScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class GridEngineHook(BaseHpcHook):
    """Runs stages on a Grid Engine cluster, from plain Python."""

    conn_type = "gridengine"
    hook_name = "Grid Engine"
    default_conn_name = "gridengine_default"
    scheduler_class = GridEngineScheduler
