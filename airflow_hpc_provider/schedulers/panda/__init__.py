"""PanDA, through iDDS."""

from airflow_hpc_provider.schedulers.panda.scheduler import PandaScheduler

__all__ = ["PandaScheduler"]
