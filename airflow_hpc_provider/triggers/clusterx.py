"""The trigger for Clusterx."""

from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class ClusterxTrigger(BaseHpcTrigger):
    """Watches a deferred stage on a platform that clusterx drives."""

    hook_class = ClusterxHook
