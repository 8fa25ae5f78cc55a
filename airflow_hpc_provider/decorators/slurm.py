"""``@task.slurm``."""

from airflow_hpc_provider.decorators.base import FunctionTask, decorator_for
from airflow_hpc_provider.operators.slurm import SlurmOperator


class _SlurmTask(FunctionTask, SlurmOperator):
    custom_operator_name = "@task.slurm"


slurm_task = decorator_for(_SlurmTask)
