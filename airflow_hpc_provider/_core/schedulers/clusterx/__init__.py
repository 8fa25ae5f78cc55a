"""clusterx, through the site's own package."""

from airflow_hpc_provider._core.schedulers.clusterx.scheduler import ClusterxScheduler

__all__ = ["ClusterxScheduler"]
