"""The hook for LSF."""

from airflow_hpc_provider._core.schedulers.lsf.dialect import LsfScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class LsfHook(BaseHpcHook):
    """Runs stages on an LSF cluster, from plain Python."""

    conn_type = "lsf"
    hook_name = "LSF"
    default_conn_name = "lsf_default"
    scheduler_class = LsfScheduler
