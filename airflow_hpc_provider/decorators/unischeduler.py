"""``@task.unischeduler``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.unischeduler import UniSchedulerOperator


class _UniSchedulerTask(FunctionTask, UniSchedulerOperator):
    custom_operator_name = "@task.unischeduler"


unischeduler_task = decorator_for(_UniSchedulerTask)
