"""The trigger for Slurm."""

from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.triggers.base import BaseHpcTrigger


class SlurmTrigger(BaseHpcTrigger):
    """Watches a deferred stage on a Slurm cluster."""

    hook_class = SlurmHook
