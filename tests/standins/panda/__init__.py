"""A grid on loopback: the real iDDS REST layer and job runner behind a stand-in for PanDA and the agents."""

from .grid import PandaGrid

__all__ = ["PandaGrid"]
