"""Slurm as a scheduler, by its commands or by its REST API."""

from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.batch.settings import SlurmSettings
from airflow_hpc_provider._core.schedulers.slurm.dialect import SlurmDialect


class SlurmScheduler(BatchScheduler):
    dialect_class = SlurmDialect

    def _node_for(self, endpoint: Endpoint) -> LoginNode:
        if not endpoint.settings(SlurmSettings).rest_url:
            return super()._node_for(endpoint)
        # Every DAG file that names Slurm would otherwise wait for httpx to load.
        from airflow_hpc_provider._core.schedulers.slurm.rest.node import RestNode

        return RestNode(endpoint, self.site.grace_period)
