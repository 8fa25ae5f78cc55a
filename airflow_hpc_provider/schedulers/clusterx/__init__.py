"""clusterx, through the site's own package."""

from airflow_hpc_provider.schedulers.clusterx.scheduler import ClusterxScheduler

__all__ = ["ClusterxScheduler"]
