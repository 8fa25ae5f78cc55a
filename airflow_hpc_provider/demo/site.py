"""The cluster that the demo runs on: a throwaway Slurm where Slurm is installed, and otherwise this machine."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from airflow_hpc_provider.testing import SlurmCluster


@dataclass(frozen=True)
class DemoSite:
    connection: dict[str, Any]
    description: str

    def adapt(self, dag_source: str) -> str:
        """Move a DAG from Slurm to this site, as a user would: by its operator class."""
        if self.connection["conn_type"] == "slurm":
            return dag_source
        return dag_source.replace("Slurm", "Local").replace("slurm", "local")


@contextlib.contextmanager
def demo_site() -> Iterator[DemoSite]:
    with contextlib.ExitStack() as stack:
        try:
            cluster = stack.enter_context(SlurmCluster())
        except FileNotFoundError as missing:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="airflow-hpc-demo-"))
            connection = {"conn_type": "local", "extra": {"work_dir": folder}}
            site = DemoSite(connection, f"Local, as there is no Slurm to start here. {missing}")
        else:
            site = DemoSite(cluster.connection(), "a throwaway Slurm cluster, over SSH on loopback")
        yield site
