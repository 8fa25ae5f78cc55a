import asyncio
import sys
import types

import pytest

from tests.engine.simulation import SkippingLoop


@pytest.fixture
def in_skipping_time(monkeypatch):
    """Runs a coroutine on a clock that skips ahead whenever everything waits."""

    def run(work):
        loop = SkippingLoop()
        clock = types.SimpleNamespace(time=lambda: 1e6 + loop.time(), monotonic=loop.time)
        for name, module in list(sys.modules.items()):
            if name.startswith("airflow_hpc_provider._core.engine.") and hasattr(module, "time"):
                monkeypatch.setattr(module, "time", clock)
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(work)

    return run
