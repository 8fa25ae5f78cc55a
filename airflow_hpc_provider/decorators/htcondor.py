"""``@task.htcondor``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.htcondor import HTCondorOperator


class _HTCondorTask(FunctionTask, HTCondorOperator):
    custom_operator_name = "@task.htcondor"


htcondor_task = decorator_for(_HTCondorTask)
