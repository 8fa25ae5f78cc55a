"""A throwaway Slurm cluster to test DAGs against. Its pytest fixture is in ``fixtures``."""

from airflow_hpc_provider.testing._slurm import SlurmCluster

__all__ = ["SlurmCluster"]
