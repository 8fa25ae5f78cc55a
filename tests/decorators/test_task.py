"""``@task.slurm``, under a real Airflow."""

import os
import subprocess
import sys

import pytest

from airflow_hpc_provider.testing._airflow_client import Run
from tests.conftest import QUICK

DAG = """
from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator


def double(x):
    return 2 * x


with DAG("decorated", params={"n": 3}) as dag:
    slurm = task.slurm(conn_id="decorated", job_defaults=Job(resources=Resources(walltime=timedelta(minutes=5))))

    @slurm
    def spread(first, /, second, *more, third=3, **others) -> dict:
        return {"got": [first, second, more, third, others], "objectives": "mine"}

    @slurm
    def add(x, y):
        return x + y[0]

    @slurm
    def total(values):
        return sum(values)

    @slurm
    def fail():
        raise KeyError("on the node")

    @slurm
    def filled(x, map_index, params, run_id=None, logical_date=None, ds=None, prev_end_date_success=None):
        return [map_index, params, run_id, logical_date.timestamp(), ds, prev_end_date_success]

    @task.slurm(conn_id="decorated", per_task=True, job_defaults=Job(resources=Resources(nodes=2)))
    def ranked():
        import os

        return [os.environ["RANK"], os.environ["WORLD_SIZE"]]

    ranked()

    @slurm
    def needy(ti=None):
        return ti

    filled.expand(x=[0])
    needy()
    needy.override(task_id="given")(ti="mine")
    total(add.partial(y=spread(1, "{{ dag.dag_id }}", None, 5, extra={"a": []})["got"]).expand(x=[10, 20]))
    fail()
    SlurmOperator.partial(task_id="partial", conn_id="decorated", job_defaults=Job(function=double)).expand(
        job=[Job(params={"x": 4})]
    )
    SlurmOperator.partial(task_id="expand", conn_id="decorated").expand(job=[Job(function=double, params={"x": 5})])
"""
SERIALIZE = """
import json

from airflow.serialization.serialized_objects import DagSerialization

with dag:
    SlurmOperator(task_id="plain", job=Job(function=double), job_defaults=Job(function=double))
    SlurmOperator(task_id="stage", jobs=[Job(function=double, params={"x": x}) for x in range(500)])
    SlurmOperator.partial(task_id="kwargs").expand_kwargs([{"jobs": [Job(function=double)]}])
print(json.dumps(DagSerialization.to_dict(dag), sort_keys=True))
"""


@pytest.mark.timeout(900)
def test_arguments_and_results_pass_as_for_any_task(airflow, slurm):
    airflow.add_connection("decorated", slurm.connection(**QUICK))
    airflow.write_dag("decorated.py", DAG)
    airflow.wait_for_dag("decorated")
    run = Run("decorated", "dated")
    airflow.api("POST", "/dags/decorated/dagRuns", {"dag_run_id": "dated", "logical_date": "2024-02-01T03:04:05Z"})
    airflow.wait_for_run(run, timeout=600)

    failed = {task["task_id"]: task["map_index"] for task in airflow.tasks(run) if task["state"] == "failed"}
    assert sorted(failed) == ["fail", "needy"], [airflow.log(run, *each)[-2000:] for each in failed.items()]
    spread = airflow.xcoms(run, "spread")
    assert spread["got"] == spread["return_value"]["got"] == [1, "decorated", [None, 5], 3, {"extra": {"a": []}}]
    assert (spread["objectives"], spread["stage_result"]["success"]) == ("mine", True)
    assert airflow.xcom(run, "total") == 32
    assert [airflow.xcom(run, task, "objectives", 0) for task in ("partial", "expand")] == [8, 10]
    assert airflow.xcom(run, "filled", "return_value", 0) == [0, {"n": 3}, "dated", 1706756645, "2024-02-01", None]
    assert airflow.xcom(run, "ranked") == ["0", "2"]
    assert airflow.xcom(run, "given") == "mine"
    assert "needy() takes ti, a part of Airflow's context" in airflow.log(run, "needy")
    assert "raise KeyError" in airflow.log(run, "fail")
    assert "KeyError: 'on the node'" in airflow.xcom(run, "fail", "stage_result")["error_message"]


def test_a_dag_with_functions_is_serialized_the_same_on_every_parse(tmp_path):
    (tmp_path / "dag.py").write_text(DAG + SERIALIZE)

    first, second = (
        subprocess.check_output([sys.executable, tmp_path / "dag.py"], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )

    assert first.splitlines()[-1] == second.splitlines()[-1]
    assert b"double" in first
    assert b" at 0x" not in first
