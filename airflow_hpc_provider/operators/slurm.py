"""The operator for Slurm."""

from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.slurm import SlurmTrigger


class SlurmOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on a Slurm cluster."""

    hook_class = SlurmHook
    trigger_class = SlurmTrigger
