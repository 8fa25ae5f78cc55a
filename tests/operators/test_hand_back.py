"""A trigger that cannot reach the cluster asks a worker to try. Here the test plays Airflow's part."""

import asyncio
import json

import pytest
from airflow.sdk.exceptions import TaskDeferred

from airflow_hpc_provider._airflow.task import hand_back
from airflow_hpc_provider.operators.local import LocalOperator
from tests.compatibility.task import StateStore, context
from tests.conftest import QUICK


class Task:
    """Where the scheduler's command fails, the cluster counts as out of reach."""

    def __init__(self, monkeypatch, folder, command, task_id="stage"):
        self._monkeypatch, self._folder, self.store = monkeypatch, folder, StateStore()
        self._operator = LocalOperator(task_id=task_id, conn_id="here", command=command, policy={"poll_interval": 0.2})
        self.connect(reaches=True)
        with pytest.raises(TaskDeferred) as raised:
            self._operator.execute(context(self._operator, self.store))
        self.trigger = raised.value.trigger

    def connect(self, *, reaches):
        extra = {"work_dir": str(self._folder / "work"), **QUICK, "commands": {} if reaches else {"python3": "false"}}
        self._monkeypatch.setenv("AIRFLOW_CONN_HERE", json.dumps({"conn_type": "local", "extra": extra}))

    async def event(self):
        return (await anext(self.trigger.run())).payload

    def turn(self, *, worker_reaches):
        """The trigger fails, and a worker follows. None if that defers."""
        self.connect(reaches=False)
        event = asyncio.run(self.event())
        self.connect(reaches=worker_reaches)
        try:
            return self._operator.execute_complete(context(self._operator, self.store), event)
        except TaskDeferred as deferred:
            self.trigger = deferred.trigger
            return None


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(hand_back, "_PATIENCE_AFTER_WORKER", 0)
    monkeypatch.setattr(hand_back, "_PATIENCE", 0.5)


def test_the_worker_watches_once_the_triggerer_has_failed_twice_where_it_has_not(monkeypatch, tmp_path):
    task = Task(monkeypatch, tmp_path, f"until [ -e {tmp_path}/go ]; do sleep 0.1; done; sleep 5; echo 7")

    assert task.turn(worker_reaches=True) is None
    (tmp_path / "go").touch()
    assert task.turn(worker_reaches=True)["job_statuses"][0]["stdout"] == "7\n"


def test_a_true_outage_is_waited_out_deferred_and_wakes_one_worker_at_a_time(monkeypatch, tmp_path, trace):
    tasks = [Task(monkeypatch, tmp_path, trace.wait, name) for name in "abc"]
    for task in tasks:
        assert task.turn(worker_reaches=False) is None
        assert task.store["hpc.ledger"]["current"]["stalled_since"]

    async def woken():
        waits = [asyncio.create_task(task.event()) for task in tasks]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return len((await asyncio.wait(waits, timeout=3))[0])

    assert asyncio.run(woken()) == 1
