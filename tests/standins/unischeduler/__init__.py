"""A stand-in for JH UniScheduler's commands. Start with `UniSchedulerStandIn`."""

from tests.standins.unischeduler.control import UniSchedulerStandIn
from tests.standins.unischeduler.quirks import PROFILES, Quirks

__all__ = ["PROFILES", "Quirks", "UniSchedulerStandIn"]
