"""The operator for Clusterx."""

from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.clusterx import ClusterxTrigger


class ClusterxOperator(BaseHpcOperator):
    """Runs a job, or a stage of jobs, on a platform that clusterx drives."""

    hook_class = ClusterxHook
    trigger_class = ClusterxTrigger
