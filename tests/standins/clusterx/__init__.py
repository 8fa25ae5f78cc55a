"""A stand-in for the clusterx package and the platforms behind it. Start with `ClusterxStandIn`."""

from tests.standins.clusterx.control import PROFILES, ClusterxStandIn, Quirks

__all__ = ["PROFILES", "ClusterxStandIn", "Quirks"]
