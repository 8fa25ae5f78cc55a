"""``@task.panda``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.panda import PandaOperator


class _PandaTask(FunctionTask, PandaOperator):
    custom_operator_name = "@task.panda"


panda_task = decorator_for(_PandaTask)
