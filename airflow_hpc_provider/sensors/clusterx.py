"""The sensor for clusterx."""

from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from airflow_hpc_provider.sensors.base import BaseHpcJobSensor


class ClusterxJobSensor(BaseHpcJobSensor):
    """Waits for a job on clusterx that it did not submit."""

    hook_class = ClusterxHook
