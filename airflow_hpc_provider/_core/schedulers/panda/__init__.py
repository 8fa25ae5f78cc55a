"""PanDA, through iDDS."""

from airflow_hpc_provider._core.schedulers.panda.scheduler import PandaScheduler

__all__ = ["PandaScheduler"]
