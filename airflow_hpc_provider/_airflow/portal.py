"""Lets blocking code drive the engine, from any thread and whether or not that has a running event loop."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_TO_UNWIND = 10


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="airflow-hpc", daemon=True).start()
    return loop


def start(work: Coroutine[Any, Any, _Result]) -> concurrent.futures.Future[_Result]:
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def run(work: Coroutine[Any, Any, _Result]) -> _Result:
    """A signal's exception is raised here, never inside the engine, and only after the work has stopped."""
    stopped = threading.Event()

    async def watched() -> _Result:
        try:
            return await work
        finally:
            stopped.set()

    future = start(watched())
    try:
        return future.result()
    except BaseException:
        future.cancel()
        stopped.wait(_TO_UNWIND)
        raise
