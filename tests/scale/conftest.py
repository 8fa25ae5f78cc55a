import asyncio
import time

import pytest

from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.transports.base import Transport


@pytest.fixture
def round_trips(monkeypatch):
    """The reply to each script that has been run on a cluster, or None while it is awaited."""
    replies, real = [], Transport.run

    async def run(self, *arguments, **options):
        at = len(replies)
        replies.append(None)
        reply = await real(self, *arguments, **options)
        replies[at : at + 1] = [reply]
        return reply

    monkeypatch.setattr(Transport, "run", run)
    return replies


def in_a_triggerer(work):
    """Run `work` in an event loop of its own, and close the connections that its triggers shared."""

    async def run():
        try:
            return await work
        finally:
            for watcher in list(Watcher._shared.get(asyncio.get_running_loop(), {}).values()):
                await watcher.close()

    return asyncio.run(run())


async def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"Still waiting for {condition}"
        await asyncio.sleep(0.1)
