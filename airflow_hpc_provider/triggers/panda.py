"""The trigger for Panda."""

from airflow_hpc_provider.hooks.panda import PandaHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class PandaTrigger(BaseHpcTrigger):
    """Watches a deferred stage on the grid, through PanDA and iDDS."""

    hook_class = PandaHook
