"""The trigger for LSF."""

from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class LsfTrigger(BaseHpcTrigger):
    """Watches a deferred stage on an LSF cluster."""

    hook_class = LsfHook
