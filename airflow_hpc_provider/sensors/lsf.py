"""The sensor for LSF."""

from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class LsfJobSensor(BaseHpcJobSensor):
    """Waits for a job on LSF that it did not submit."""

    hook_class = LsfHook
