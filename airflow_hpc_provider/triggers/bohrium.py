"""The trigger for Bohrium."""

from airflow_hpc_provider.hooks.bohrium import BohriumHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class BohriumTrigger(BaseHpcTrigger):
    """Watches a deferred stage on Bohrium."""

    hook_class = BohriumHook
