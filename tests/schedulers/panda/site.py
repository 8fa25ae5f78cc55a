"""The loopback grid as a site for the contract. A process's tests share one grid."""

import atexit
import contextlib
import functools
import ssl

import httpx

from airflow_hpc_provider.hooks.panda import PandaHook
from tests.contract.suite import Site
from tests.standins.panda import PandaGrid


@functools.cache
def _shared_grid():
    grid = PandaGrid().__enter__()
    atexit.register(grid.__exit__)
    return grid


@contextlib.contextmanager
def panda_site():
    """With no works, faults or counts from earlier tests."""
    grid = _shared_grid()
    try:
        yield PandaSite(grid)
    finally:
        grid.reset()


class PandaSite(Site):
    hook_class = PandaHook
    impossible = {"gpus": 1}

    def __init__(self, grid):
        self.grid = grid

    def connection(self, user="alice", **extras):
        grid = self.grid
        by_file = {"oidc_file", "x509_file"} & extras.keys()
        return {
            "conn_type": "panda",
            "host": grid.url,
            "login": user,
            "password": None if by_file else grid.token(user),
            "extra": {"vo": grid.vo, "ca_path": str(grid.ca_file), **extras},
        }

    def live_jobs(self):
        return self.grid.live_jobs()

    def lose_next_reply(self):
        self.grid.fault("submit_work", "lost")

    def refuse_next(self):
        self.grid.fault("submit_work", "refused")

    def break_status(self, garbage):
        self.grid.fault("*", "garbage" if garbage else "fails", times=None)

    def mend(self):
        self.grid.lift()

    def kill_from_outside(self):
        """As PanDA's own kill does: the task is aborted, and iDDS shows its work as Transforming for ever."""
        grid = self.grid
        for work in grid.works():
            if work["live"]:
                httpx.post(
                    f"{grid.origin}/api/v1/task/kill",
                    json={"task_id": work["workload_id"]},
                    headers={"Authorization": f"Bearer {grid.token(work['user'])}", "Origin": grid.vo},
                    verify=ssl.create_default_context(cafile=grid.ca_file),
                    timeout=60,
                ).raise_for_status()
