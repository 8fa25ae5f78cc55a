"""The sensor for PanDA."""

from airflow_hpc_provider.hooks.panda import PandaHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class PandaJobSensor(BaseHpcJobSensor):
    """Waits for a job on PanDA that it did not submit."""

    hook_class = PandaHook
