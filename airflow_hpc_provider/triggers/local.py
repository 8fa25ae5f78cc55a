"""The trigger for Local."""

from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class LocalTrigger(BaseHpcTrigger):
    """Watches a deferred stage on one host, as detached processes."""

    hook_class = LocalHook
