"""The hook for PBS."""

from airflow_hpc_provider._core.schedulers.pbs.dialect import PbsScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class PbsHook(BaseHpcHook):
    """Runs stages on a PBS cluster, from plain Python."""

    conn_type = "pbs"
    hook_name = "PBS"
    default_conn_name = "pbs_default"
    scheduler_class = PbsScheduler
