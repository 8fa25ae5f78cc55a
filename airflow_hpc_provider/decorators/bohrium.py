"""``@task.bohrium``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.bohrium import BohriumOperator


class _BohriumTask(FunctionTask, BohriumOperator):
    custom_operator_name = "@task.bohrium"


bohrium_task = decorator_for(_BohriumTask)
