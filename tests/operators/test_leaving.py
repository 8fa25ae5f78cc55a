import asyncio
import subprocess
import sys
import time

import pytest

from airflow_hpc_provider._airflow.leaving import seconds_to_hold
from airflow_hpc_provider.models.ledger import Ledger, Try
from airflow_hpc_provider.triggers.slurm import SlurmTrigger

WORKER = """
import os, time
from airflow_hpc_provider._airflow.leaving import make_exit_seen
make_exit_seen()
os.close(1)
time.sleep(1)
os._exit(0)
"""


def test_a_worker_that_is_slow_to_die_has_exited_when_its_output_closes():
    with subprocess.Popen([sys.executable, "-c", WORKER], stdout=subprocess.PIPE) as worker:
        worker.stdout.read()
        assert worker.poll() == 0


@pytest.mark.parametrize(
    ("ago", "startup", "seconds"), [(0, 0, 8), (3, 0, 5), (0, 10, 28), (0, 900, 38), (-600, 0, 8), (60, 10, -32)]
)
def test_the_hold_counts_from_the_turn_and_grows_with_the_load(monkeypatch, ago, startup, seconds):
    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", "5")
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert seconds_to_hold(Try(worked_at=1000 - ago, startup=startup)) == seconds


def test_a_crash_is_held_back_like_an_event(monkeypatch):
    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", "0")
    monkeypatch.setenv("AIRFLOW_CONN_SITE", '{"conn_type": "slurm", "extra": {"transport": "local"}}')
    ledger = Ledger(stage_name="s", scheduler="slurm", conn_id="site", current=Try(worked_at=time.time()))

    class Broken(SlurmTrigger):
        async def _watch(self, ledger):
            raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        asyncio.run(anext(Broken(ledger=ledger.dump()).run()))
    assert seconds_to_hold(ledger.current) <= 0
