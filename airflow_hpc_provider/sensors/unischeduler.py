"""The sensor for UniScheduler."""

from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class UniSchedulerJobSensor(BaseHpcJobSensor):
    """Waits for a job on UniScheduler that it did not submit."""

    hook_class = UniSchedulerHook
