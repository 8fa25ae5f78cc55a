"""The operator for Local."""

from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.local import LocalTrigger


class LocalOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on one host, as detached processes."""

    hook_class = LocalHook
    trigger_class = LocalTrigger
