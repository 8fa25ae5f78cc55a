"""The operator for Bohrium."""

from airflow_hpc_provider.hooks.bohrium import BohriumHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.bohrium import BohriumTrigger


class BohriumOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on Bohrium."""

    hook_class = BohriumHook
    trigger_class = BohriumTrigger
