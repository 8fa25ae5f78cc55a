"""A stand-in for Bohrium's job API and its storage host. Start with `BohriumStandIn`."""

from tests.standins.bohrium.control import BohriumStandIn
from tests.standins.bohrium.quirks import PROFILES, Quirks

__all__ = ["PROFILES", "BohriumStandIn", "Quirks"]
