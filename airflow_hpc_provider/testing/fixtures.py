"""Pytest fixtures. In ``conftest.py``: ``pytest_plugins = ["airflow_hpc_provider.testing.fixtures"]``."""

from collections.abc import Iterator

import pytest

from airflow_hpc_provider.testing import SlurmCluster

__all__ = ["slurm_cluster"]


@pytest.fixture(scope="session")
def slurm_cluster() -> Iterator[SlurmCluster]:
    """A running cluster, shared by the tests of one pytest process."""
    with SlurmCluster() as cluster:
        yield cluster
