"""The sensor for Slurm."""

from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class SlurmJobSensor(BaseHpcJobSensor):
    """Waits for a job on Slurm that it did not submit."""

    hook_class = SlurmHook
