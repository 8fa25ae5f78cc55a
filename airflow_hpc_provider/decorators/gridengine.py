"""``@task.gridengine``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.gridengine import GridEngineOperator


class _GridEngineTask(FunctionTask, GridEngineOperator):
    custom_operator_name = "@task.gridengine"


gridengine_task = decorator_for(_GridEngineTask)
