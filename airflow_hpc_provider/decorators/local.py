"""``@task.local``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.local import LocalOperator


class _LocalTask(FunctionTask, LocalOperator):
    custom_operator_name = "@task.local"


local_task = decorator_for(_LocalTask)
