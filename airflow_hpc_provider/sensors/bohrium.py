"""The sensor for Bohrium."""

from airflow_hpc_provider.hooks.bohrium import BohriumHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class BohriumJobSensor(BaseHpcJobSensor):
    """Waits for a job on Bohrium that it did not submit."""

    hook_class = BohriumHook
