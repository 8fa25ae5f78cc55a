"""``@task.lsf``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.lsf import LsfOperator


class _LsfTask(FunctionTask, LsfOperator):
    custom_operator_name = "@task.lsf"


lsf_task = decorator_for(_LsfTask)
