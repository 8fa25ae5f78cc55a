"""The sensor for Grid Engine."""

from airflow_hpc_provider.hooks.gridengine import GridEngineHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class GridEngineJobSensor(BaseHpcJobSensor):
    """Waits for a job on Grid Engine that it did not submit."""

    hook_class = GridEngineHook
