"""The sensor for HTCondor."""

from airflow_hpc_provider.hooks.htcondor import HTCondorHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class HTCondorJobSensor(BaseHpcJobSensor):
    """Waits for a job on HTCondor that it did not submit."""

    hook_class = HTCondorHook
