"""The hook for Slurm."""

from airflow_hpc_provider._core.schedulers.slurm.scheduler import SlurmScheduler
from airflow_hpc_provider.hooks.base import BaseHpcHook


class SlurmHook(BaseHpcHook):
    """Runs stages on a Slurm cluster, from plain Python."""

    conn_type = "slurm"
    hook_name = "Slurm"
    default_conn_name = "slurm_default"
    scheduler_class = SlurmScheduler
