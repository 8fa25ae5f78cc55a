"""Time that skips ahead whenever everything waits, and randomness that a seed decides."""

import asyncio
import contextlib
import random
import selectors
import sys
import types
import uuid
from unittest import mock

_EPOCH = 1e6


class _SkippingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits, and nothing will wake it"
                loop.now += max(timeout, 1e-4)
                return []

        super().__init__(Selector())

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *args):
        future = self.create_future()
        future.set_result(function(*args))
        return future


def now():
    return asyncio.get_running_loop().time()


@contextlib.contextmanager
def skipping_time():
    """Gives a function that runs a coroutine, each time from the same moment."""
    clock = types.SimpleNamespace(time=lambda: _EPOCH + now(), monotonic=now)

    def run(work):
        with asyncio.Runner(loop_factory=_SkippingLoop) as runner:
            return runner.run(work)

    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("airflow_hpc_provider._core.engine.") and hasattr(module, "time"):
                stack.enter_context(mock.patch.object(module, "time", clock))
        yield run


@contextlib.contextmanager
def seeded(seed):
    """The engine's tokens, ids and jitter."""
    source, jitter = random.Random(f"tokens {seed}"), random.Random(f"jitter {seed}")
    with (
        mock.patch("secrets.token_bytes", source.randbytes),
        mock.patch("uuid.uuid4", side_effect=lambda: uuid.UUID(bytes=source.randbytes(16))),
        mock.patch.multiple(random, uniform=jitter.uniform, sample=jitter.sample),
    ):
        yield
