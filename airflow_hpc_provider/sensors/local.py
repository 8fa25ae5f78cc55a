"""The sensor for local processes."""

from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class LocalJobSensor(BaseHpcJobSensor):
    """Waits for a job of the Local scheduler that it did not submit."""

    hook_class = LocalHook
