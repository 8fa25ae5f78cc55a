"""The trigger for PBS."""

from airflow_hpc_provider.hooks.pbs import PbsHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class PbsTrigger(BaseHpcTrigger):
    """Watches a deferred stage on a PBS cluster."""

    hook_class = PbsHook
