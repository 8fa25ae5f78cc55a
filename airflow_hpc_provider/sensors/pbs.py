"""The sensor for PBS."""

from airflow_hpc_provider.hooks.pbs import PbsHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class PbsJobSensor(BaseHpcJobSensor):
    """Waits for a job on PBS that it did not submit."""

    hook_class = PbsHook
