import pytest

from tests.engine.simulation.clock import skipping_time


@pytest.fixture
def in_skipping_time():
    """Runs a coroutine on a clock that skips ahead whenever everything waits."""
    with skipping_time() as run:
        yield run
