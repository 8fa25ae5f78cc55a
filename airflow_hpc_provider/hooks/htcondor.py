"""The hook for HTCondor."""

from airflow_hpc_provider._core.schedulers.htcondor.scheduler import HTCondorScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class HTCondorHook(BaseHpcHook):
    """Runs stages on an HTCondor pool, from plain Python."""

    conn_type = "htcondor"
    hook_name = "HTCondor"
    default_conn_name = "htcondor_default"
    scheduler_class = HTCondorScheduler
