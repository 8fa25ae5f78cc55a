"""The operator for PBS."""

from airflow_hpc_provider.hooks.pbs import PbsHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.pbs import PbsTrigger


class PbsOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on a PBS cluster."""

    hook_class = PbsHook
    trigger_class = PbsTrigger
