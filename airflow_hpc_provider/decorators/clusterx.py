"""``@task.clusterx``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.clusterx import ClusterxOperator


class _ClusterxTask(FunctionTask, ClusterxOperator):
    custom_operator_name = "@task.clusterx"


clusterx_task = decorator_for(_ClusterxTask)
