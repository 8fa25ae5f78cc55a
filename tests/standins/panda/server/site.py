"""Joins the parts of the grid, and answers the test's orders."""

import logging

from . import idds_rest
from .agents import Agents
from .broker import Broker
from .faults import Faults
from .panda import Panda
from .settings import Settings


class Site:
    def __init__(self, folder, key, node, panda_server, rest_server):
        logging.getLogger().setLevel(logging.WARNING)
        self._node = node
        self._settings = Settings()
        self._faults = Faults()
        idds_rest.create_tables()
        self._broker = Broker(self._settings, idds_rest.store_broker_message)
        self._agents = Agents(self._settings, node)
        self._panda = Panda(folder / "cache", key, rest_server.url, self._settings, self._agents, self._faults)
        rest_server.start(idds_rest.create_app(on_change=self._agents.wake))
        panda_server.start(self._panda.app)

        self.requests, self.works, self.force = self._agents.requests, self._agents.works, self._agents.force
        self.fault, self.lift = self._faults.arm, self._faults.lift
        self.age_cache = self._panda.age_cache

    def calls(self):
        return list(self._panda.calls)

    def configure(self, **changes):
        with self._agents.lock:
            self._settings.change(**changes)
            idds_rest.require_unique_names(self._settings.unique_names)
            idds_rest.advertise_broker(None if self._settings.results == "rest" else self._broker)
        self._agents.wake()

    def reset(self):
        self._faults.clear()
        self._agents.clear()
        self._panda.calls.clear()
        self.configure(**vars(Settings()))

    def stop(self):
        self._agents.clear()
        self._node.stop()
