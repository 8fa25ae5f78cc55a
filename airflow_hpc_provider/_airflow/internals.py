"""Where connections.py finds this."""

from airflow_hpc_provider._airflow.compat.supervisor import runs_in_process

__all__ = ["runs_in_process"]
