"""The operator for Grid Engine."""

from airflow_hpc_provider.hooks.gridengine import GridEngineHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.gridengine import GridEngineTrigger


class GridEngineOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on a Grid Engine cluster."""

    hook_class = GridEngineHook
    trigger_class = GridEngineTrigger
