"""A quick share of the simulation's stories. `make chaos` plays thousands."""

import os
import subprocess
import sys

import pytest

from tests.chaos.tally import Tally
from tests.engine.simulation import guards
from tests.engine.simulation.story import FEATURES, play


def test_promises_hold_through_random_faults():
    total = Tally()
    for tally, _ in play(range(40)):
        total.add(tally)
    assert total.findings == []
    assert set(total.stages) == set(FEATURES)
    assert {"worker killed", "worker evicted", "late twin", "task cleared", "node lost"} <= set(total.faults)


@pytest.mark.parametrize("guard", guards.GUARDS)
def test_a_missing_guard_is_found(guard):
    with guards.without(guard):
        assert any(tally.findings for tally, _ in play(range(200)))


def test_a_seed_replays_exactly_in_another_process():
    ((_, lines),) = play([6])
    command = [sys.executable, "-m", "tests.engine.simulation", "--replay", "6"]
    again = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "1"}, capture_output=True, text=True)
    assert len(lines) > 100
    assert again.stdout.startswith("\n".join(lines))
