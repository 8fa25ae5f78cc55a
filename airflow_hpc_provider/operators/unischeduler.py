"""The operator for UniScheduler."""

from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.unischeduler import UniSchedulerTrigger


class UniSchedulerOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on a JH UniScheduler cluster."""

    hook_class = UniSchedulerHook
    trigger_class = UniSchedulerTrigger
