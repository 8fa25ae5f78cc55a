"""The operator for HTCondor."""

from airflow_hpc_provider.hooks.htcondor import HTCondorHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.htcondor import HTCondorTrigger


class HTCondorOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on an HTCondor pool."""

    hook_class = HTCondorHook
    trigger_class = HTCondorTrigger
