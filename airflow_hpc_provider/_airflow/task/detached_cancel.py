"""A process that finishes a cancel for a worker that is about to be killed.

Airflow allows five seconds between its SIGTERM and its SIGKILL, which a slow login node can use up.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import pkgutil
import subprocess
import sys
from collections.abc import Iterator

from airflow_hpc_provider._core.engine.decide.progress import live_slots
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Scheduler


@contextlib.contextmanager
def as_backup(scheduler: type[Scheduler], endpoint: Endpoint, ledger: Ledger) -> Iterator[None]:
    """If we die in the block, or leave it with jobs still live, another process cancels them."""
    helper = None
    order = {
        "scheduler": f"{scheduler.__module__}:{scheduler.__qualname__}",
        "endpoint": dataclasses.asdict(endpoint),
        "ledger": ledger.dump(),
    }
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert helper.stdin is not None
            # On a pipe, as it holds credentials. The helper begins when the pipe closes.
            stack.enter_context(helper.stdin).write(json.dumps(order).encode())
            helper.stdin.flush()
        yield
        if helper and not live_slots(ledger):
            helper.kill()
            helper.wait()


async def _cancel(text: str) -> None:
    order = json.loads(text)
    watcher = Watcher(pkgutil.resolve_name(order["scheduler"])(Endpoint(**order["endpoint"])))
    try:
        await Tracker(watcher, Ledger.load(order["ledger"]), logging.getLogger(__name__)).cancel()
    finally:
        await watcher.close()


if __name__ == "__main__":
    asyncio.run(_cancel(sys.stdin.read()))
