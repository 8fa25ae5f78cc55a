"""Bohrium, a cloud service that runs each job in a container of its own."""

from airflow_hpc_provider._core.schedulers.bohrium.scheduler import BohriumScheduler

__all__ = ["BohriumScheduler"]
