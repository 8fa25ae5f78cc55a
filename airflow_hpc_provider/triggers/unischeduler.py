"""The trigger for UniScheduler."""

from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class UniSchedulerTrigger(BaseHpcTrigger):
    """Watches a deferred stage on a JH UniScheduler cluster."""

    hook_class = UniSchedulerHook
