"""The hook for UniScheduler."""

from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.schedulers.unischeduler import UniSchedulerScheduler


class UniSchedulerHook(BaseHpcHook):
    """Runs stages on a JH UniScheduler cluster, from plain Python."""

    conn_type = "unischeduler"
    hook_name = "UniScheduler"
    default_conn_name = "unischeduler_default"
    scheduler_class = UniSchedulerScheduler
