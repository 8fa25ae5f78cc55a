"""Lets blocking code drive the engine, from any thread and whether or not that has a running event loop."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_TO_UNWIND = 10

# Re-entrant, since a finalizer can start work at any moment.
_starting = threading.RLock()


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="airflow-hpc", daemon=True).start()
    return loop


def start(work: Coroutine[Any, Any, _Result]) -> concurrent.futures.Future[_Result]:
    with _starting:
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


@contextlib.contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """A SIGTERM unwinds the block as Ctrl-C does, unless the program has a handler of its own."""
    before = signal.getsignal(signal.SIGTERM)
    airflows = str(getattr(before, "__module__", "")).startswith("airflow.")
    if threading.current_thread() is not threading.main_thread() or not (before is signal.SIG_DFL or airflows):
        yield
        return

    def interrupt(number: int, frame: Any) -> None:
        if callable(before):
            before(number, frame)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
