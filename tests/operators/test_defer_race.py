import asyncio
import subprocess
import sys
import time

import pytest

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._airflow.task.defer_race import OUR_EXECUTOR, seconds_to_hold
from airflow_hpc_provider._core.model.ledger import Ledger, Try
from airflow_hpc_provider.triggers.slurm import SlurmTrigger
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for

WORKER = """
import os, time
from airflow_hpc_provider._airflow.task.defer_race import make_exit_seen
make_exit_seen()
os.close(1)
time.sleep(1)
os._exit(0)
"""

# Airflow works a task's links out after it has deferred, so this one keeps the first worker until the second runs.
OVERLAPPING = """
import time
from pathlib import Path

from airflow.sdk import DAG, BaseOperatorLink
from airflow_hpc_provider.operators.local import LocalOperator

FOLDER = Path({folder!r})


def wait_for(name):
    while not (FOLDER / name).exists():
        time.sleep(0.1)


class SlowLink(BaseOperatorLink):
    name = "slow"

    def get_link(self, operator, *, ti_key):
        wait_for("woken")
        return ""


class Overlapping(LocalOperator):
    operator_extra_links = (SlowLink(),)

    def execute_complete(self, context, event=None):
        (FOLDER / "woken").touch()
        wait_for("go")
        return super().execute_complete(context, event)


with DAG("overlapping"):
    Overlapping(task_id="stage", conn_id="overlapping", command="true", retries=0)
"""


def test_a_task_survives_the_exit_of_the_worker_that_deferred_it_after_it_has_woken(airflow, tmp_path):
    extra = {"work_dir": str(tmp_path / "work"), **QUICK}
    airflow.add_connection("overlapping", {"conn_type": "local", "extra": extra})
    airflow.write_dag("overlapping.py", OVERLAPPING.format(folder=str(tmp_path)))
    run = airflow.trigger("overlapping")

    def heard_of_exit():
        lines = (airflow.home / "scheduler.log").read_text().splitlines()
        return any("TaskInstance Finished" in line and run.run_id in line for line in lines)

    wait_for(heard_of_exit, 240)
    assert (tmp_path / "woken").exists()
    (tmp_path / "go").touch()

    assert airflow.wait_for_run(run) == "success", airflow.failures(run)


@pytest.mark.parametrize(
    ("executor", "held"),
    [
        ("LocalExecutor", not SINCE_3_4),
        (OUR_EXECUTOR, False),
        (f"CeleryExecutor, here:{OUR_EXECUTOR};team=KubernetesExecutor", False),
        ("CeleryExecutor,site.OwnExecutor", True),
    ],
)
def test_an_event_is_held_back_only_under_an_executor_that_may_need_it(monkeypatch, executor, held):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executor)
    assert (seconds_to_hold(Try(worked_at=time.time() + 600)) > 0) == held


def test_a_worker_that_is_slow_to_die_has_exited_when_its_output_closes():
    with subprocess.Popen([sys.executable, "-c", WORKER], stdout=subprocess.PIPE) as worker:
        worker.stdout.read()
        assert worker.poll() == 0


@pytest.mark.parametrize(
    ("ago", "startup", "seconds"), [(0, 0, 8), (3, 0, 5), (0, 10, 28), (0, 900, 38), (-600, 0, 8), (60, 10, -32)]
)
def test_the_hold_counts_from_the_turn_and_grows_with_the_load(monkeypatch, ago, startup, seconds):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", "site.OwnExecutor")
    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", "5")
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert seconds_to_hold(Try(worked_at=1000 - ago, startup=startup)) == seconds


def test_a_crash_is_held_back_like_an_event(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", "site.OwnExecutor")
    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", "0")
    monkeypatch.setenv("AIRFLOW_CONN_SITE", '{"conn_type": "slurm", "extra": {"transport": "local"}}')
    ledger = Ledger(stage_name="s", scheduler="slurm", conn_id="site", current=Try(worked_at=time.time()))

    class Broken(SlurmTrigger):
        async def _watch(self, ledger):
            raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        asyncio.run(anext(Broken(ledger=ledger.dump()).run()))
    assert seconds_to_hold(ledger.current) <= 0
