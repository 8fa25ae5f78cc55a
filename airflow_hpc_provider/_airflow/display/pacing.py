"""Runs a write in the background after a change, but not too often."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

_SHORTEST_GAP = 2
_BYTES_A_SECOND = 20_000

_turnstiles: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
# The event loop holds its tasks only weakly.
_pending: set[asyncio.Task[None]] = set()


class Pacer:
    """``write`` returns its size, and must not raise. Changes that come while it waits share one write."""

    def __init__(self, write: Callable[[], Awaitable[int]]) -> None:
        self._write = write
        self._task: asyncio.Task[None] | None = None
        self._not_before = 0.0
        self.behind = False

    def touch(self) -> None:
        self.behind = True
        if self._task is None or self._task.done():
            # With a context of its own, since it may outlive the task's log.
            self._task = asyncio.create_task(self._catch_up(), context=contextvars.Context())
            _pending.add(self._task)
            self._task.add_done_callback(_pending.discard)

    async def _catch_up(self) -> None:
        turnstile = _turnstiles.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        while self.behind:
            await asyncio.sleep(self._not_before - time.monotonic())
            # All stages together keep the triggerer's supervisor busy for half of the time at most.
            async with turnstile:
                if self.behind:
                    began, self.behind = time.monotonic(), False
                    size = await self._write()
                    self._not_before = time.monotonic() + max(_SHORTEST_GAP, size / _BYTES_A_SECOND)
                    await asyncio.sleep(min(time.monotonic() - began, 1))
