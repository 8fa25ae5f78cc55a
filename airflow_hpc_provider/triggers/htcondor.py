"""The trigger for HTCondor."""

from airflow_hpc_provider.hooks.htcondor import HTCondorHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class HTCondorTrigger(BaseHpcTrigger):
    """Watches a deferred stage on an HTCondor pool."""

    hook_class = HTCondorHook
