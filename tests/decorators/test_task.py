"""``@task.slurm``, under a real Airflow."""

import os
import subprocess
import sys

import pytest

from tests.conftest import QUICK

DAG = """
from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator


def double(x):
    return 2 * x


with DAG("decorated") as dag:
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
    run = airflow.trigger("decorated")
    airflow.wait_for_run(run, timeout=600)

    failed = {task["task_id"]: task["map_index"] for task in airflow.tasks(run) if task["state"] == "failed"}
    assert list(failed) == ["fail"], [airflow.log(run, *each)[-2000:] for each in failed.items()]
    spread = airflow.xcoms(run, "spread")
    assert spread["got"] == spread["return_value"]["got"] == [1, "decorated", [None, 5], 3, {"extra": {"a": []}}]
    assert (spread["objectives"], spread["stage_result"]["success"]) == ("mine", True)
    assert airflow.xcom(run, "total") == 32
    assert [airflow.xcom(run, task, "objectives", 0) for task in ("partial", "expand")] == [8, 10]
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
