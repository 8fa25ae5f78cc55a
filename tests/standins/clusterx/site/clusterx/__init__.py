"""A stand-in for the clusterx job launcher, for child processes of tests."""

from clusterx.config import CLUSTER
from clusterx.launcher import CLUSTER_MAPPING

__all__ = ["CLUSTER", "CLUSTER_MAPPING"]
