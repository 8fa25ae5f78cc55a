"""The operator for LSF."""

from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.lsf import LsfTrigger


class LsfOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on an LSF cluster."""

    hook_class = LsfHook
    trigger_class = LsfTrigger
