"""Environments under a real Airflow and a real Slurm."""

import json
import os
import time

import pytest

from tests.conftest import QUICK
from tests.rigs.waiting import wait_for

DAG = """
from airflow.sdk import DAG, task

from airflow_hpc_provider import Job

with DAG("with_packages"):
    defaults = Job(python={python!r}, env={env!r})

    def version():
        import alpha

        return alpha.VERSION

    task.slurm(task_id="login", conn_id="on_login", requirements="packages.txt", job_defaults=defaults)(version)()
    task.slurm(task_id="node", conn_id="on_node", requirements=["alpha==2.0"], job_defaults=defaults)(version)()
"""


@pytest.mark.timeout(600)
def test_a_build_holds_no_worker_and_sweep_removes_it_once_unused(airflow, slurm, index, programs, tmp_path):
    for place in ("login", "node"):
        airflow.add_connection(f"on_{place}", slurm.connection(**QUICK, work_dir=str(tmp_path), build_on=place))
    (airflow.dags_folder / "packages.txt").write_text("alpha==1.0\n")
    env = {"PIP_INDEX_URL": index.url, "PIP_CONFIG_FILE": os.devnull, "PIP_TIMEOUT": "300"}
    airflow.write_dag("with_packages.py", DAG.format(python=str(programs / "old/bin/python"), env=env))
    index.flowing.clear()
    run = airflow.trigger("with_packages")

    def sweep(*arguments):
        done = airflow.cli("hpc", "sweep", "on_login", "--yes", "--output", "json", *arguments)
        return [(each["path"], each["action"]) for each in json.loads(done.stdout)["environments"]]

    wait_for(lambda: [each["state"] for each in airflow.tasks(run)] == ["deferred"] * 2, 180)
    wait_for(lambda: len(list(tmp_path.glob(".environments-*/*/1/env"))) == 2, 120)
    assert len(slurm.live_jobs()) == 1
    assert sweep("--older-than", "0s") == []
    index.flowing.set()

    assert airflow.wait_for_run(run) == "success", airflow.failures(run)
    assert [airflow.xcom(run, each) for each in ("login", "node")] == ["1.0", "2.0"]
    (job,) = airflow.xcom(run, "login", key="stage_result")["job_statuses"]
    assert (job["packages"]["alpha"], job["packages"]["python"][:3]) == ("1.0", "3.6")

    old, recent = sorted(path.parent for path in tmp_path.glob(".environments-*/*/1/used"))
    os.utime(old / "used", (0, time.time() - 31 * 86400))
    assert sweep() == [(str(old), "removed")]
    assert (old.parent.exists(), recent.exists()) == (False, True)
