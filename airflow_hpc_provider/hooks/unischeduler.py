"""The hook for UniScheduler."""

from airflow_hpc_provider._core.schedulers.unischeduler.dialect import UniSchedulerScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class UniSchedulerHook(BaseHpcHook):
    """Runs stages on a JH UniScheduler cluster, from plain Python."""

    conn_type = "unischeduler"
    hook_name = "UniScheduler"
    default_conn_name = "unischeduler_default"
    scheduler_class = UniSchedulerScheduler
