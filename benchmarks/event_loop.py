"""What triggers cost the event loop that runs them."""

import asyncio
import contextlib
import time

from tests.scale.stages import first_event

_TICK = 0.02
_SETTLING = 3


@contextlib.contextmanager
def stalls():
    """Gives a list that fills with how late each tick of a clock comes."""
    lengths = []

    async def tick():
        while True:
            began = time.perf_counter()
            await asyncio.sleep(_TICK)
            lengths.append(time.perf_counter() - began - _TICK)

    clock = asyncio.create_task(tick())
    try:
        yield lengths
    finally:
        clock.cancel()


async def measure(triggers, seconds, spacing=0):
    """The share of a core that the triggers take once started, less the clock's; and the longest stall of all."""
    tasks = []
    with stalls() as lengths:
        idle = await _share_of_a_core(1)
        for trigger in triggers:
            tasks.append(asyncio.create_task(first_event(trigger)))
            await asyncio.sleep(spacing)
        await asyncio.sleep(_SETTLING)
        busy = await _share_of_a_core(seconds)
    if ended := [task for task in tasks if task.done()]:
        raise RuntimeError(f"{len(ended)} triggers have ended early, one with {ended[0].result()}")
    return {"cpu": busy - idle, "stall": max(lengths)}


async def _share_of_a_core(seconds):
    cpu, wall = time.process_time(), time.perf_counter()
    await asyncio.sleep(seconds)
    return (time.process_time() - cpu) / (time.perf_counter() - wall)
