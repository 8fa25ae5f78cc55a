"""The operator for Panda."""

from airflow_hpc_provider.hooks.panda import PandaHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.panda import PandaTrigger


class PandaOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on the grid, through PanDA and iDDS."""

    hook_class = PandaHook
    trigger_class = PandaTrigger
