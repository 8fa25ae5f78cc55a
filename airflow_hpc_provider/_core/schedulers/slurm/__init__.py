"""Slurm, from 20.11 on."""

from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.slurm.dialect import SlurmDialect


class SlurmScheduler(BatchScheduler):
    dialect_class = SlurmDialect
