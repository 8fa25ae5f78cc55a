"""A worker's or a triggerer's process, which may die at any await and on either side of any write."""

import asyncio
import contextlib

from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider.exceptions import ClusterUnreachable
from tests.engine.simulation.clock import now
from tests.engine.simulation.scheduler import SimulatedScheduler


class Killed(Exception):
    pass


class Evicted(Exception):
    """SIGTERM: the work is cut short, and the process lives to store its ledger."""


class Process:
    """It is also the task's state store, as this process has it."""

    def __init__(self, task, role, ledger):
        self.cluster, self.disk, self.dice = task.cluster, task.disk, task.dice
        self._stored, self._role = task.stored, role
        self._work = self._ending = None
        self.tracker = Tracker(Watcher(SimulatedScheduler(self, **task.site)), ledger, self.dice)

    async def run(self, work):
        """Raises `Killed` or `Evicted` if that comes first."""
        self._work = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([self._work], timeout=self.dice.uniform(0, 30)))[0]:
                self._perhaps_end()
        finally:
            self._work.cancel()
            await self.tracker.watcher.close()
        work, self._work = self._work, None
        if self._ending:
            work.cancelled() or work.exception()
            raise self._ending
        return work.result()

    @contextlib.asynccontextmanager
    async def reaching(self):
        """One command on the cluster. What it does may be done and the reply never come."""
        await self._travel()
        if now() < self.cluster.down_until:
            raise ClusterUnreachable("It is down")
        yield
        await self._travel()
        if self.dice.strikes("link cut", 0.005):
            raise ClusterUnreachable("The link was cut")

    def read(self, key):
        return self._stored.get(key)

    def write(self, key, text):
        self._perhaps_die()
        self._stored[key] = text
        self._perhaps_die()

    def delete(self, key):
        self._perhaps_die()
        self._stored.pop(key, None)

    async def _travel(self):
        self._perhaps_end()
        await asyncio.sleep(self.dice.choice([0.05, 0.05, 1.5]) * self.dice.random())
        self._perhaps_die()

    def _perhaps_end(self):
        if self._work and not self._ending and self._role == "worker" and self.dice.strikes("worker evicted", 0.006):
            self._ending = Evicted
            self._work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            self._perhaps_die()

    def _perhaps_die(self):
        if self._work and not self._ending and self.dice.strikes(f"{self._role} killed", 0.004):
            self._ending = Killed
            self._work.cancel()
        if self._ending is Killed:
            raise asyncio.CancelledError
