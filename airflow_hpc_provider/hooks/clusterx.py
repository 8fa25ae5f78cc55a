"""The hook for Clusterx."""

from airflow_hpc_provider._core.schedulers.clusterx.scheduler import ClusterxScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class ClusterxHook(BaseHpcHook):
    """Runs stages on a platform that clusterx drives, from plain Python."""

    conn_type = "clusterx"
    hook_name = "Clusterx"
    default_conn_name = "clusterx_default"
    scheduler_class = ClusterxScheduler
