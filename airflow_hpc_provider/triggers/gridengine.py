"""The trigger for Grid Engine."""

from airflow_hpc_provider.hooks.gridengine import GridEngineHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class GridEngineTrigger(BaseHpcTrigger):
    """Watches a deferred stage on a Grid Engine cluster."""

    hook_class = GridEngineHook
