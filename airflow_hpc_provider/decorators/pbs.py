"""``@task.pbs``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.pbs import PbsOperator


class _PbsTask(FunctionTask, PbsOperator):
    custom_operator_name = "@task.pbs"


pbs_task = decorator_for(_PbsTask)
