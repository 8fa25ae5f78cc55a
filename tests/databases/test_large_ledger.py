"""Airflow on the databases that it has in production, whose columns are narrower than SQLite's."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.conftest import QUICK
from tests.rigs import databases
from tests.rigs.airflow import AirflowRig

pytestmark = pytest.mark.xdist_group("own_airflow")

DAG = """
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("scripts"):
    SlurmOperator(task_id="t", conn_id="cluster", jobs=[{{"script": "{folder}/*.sh"}}], policy={{"poll_interval": 2}})
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("server", "count"), [(databases.mysql, 1000), (databases.postgresql, 200)])
def test_a_stage_of_many_scripts_is_watched_by_a_trigger_and_gives_its_values(slurm, tmp_path, trace, server, count):
    for number in range(count):
        wait = trace.wait if number == 0 else ""
        (tmp_path / f"s{number}.sh").write_text(f'#!/bin/bash\n{wait}\necho {number**2} > "$HPC_OBJECTIVES"\n')
    with contextlib.ExitStack() as stack:
        address = server(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        airflow = AirflowRig(
            connections={"cluster": slurm.connection(**QUICK)},
            config={"database.sql_alchemy_conn": address},
            env={"PYTHONPATH": str(databases.DRIVERS)},
            busy=False,
        )
        stack.enter_context(airflow).write_dag("scripts.py", DAG.format(folder=tmp_path))
        run = airflow.trigger("scripts")
        airflow.wait_until_watched(run, "t")
        (live,) = airflow.http.get("/hpc-tab/api/fleet").json()["live"]["rows"]
        assert sum(live["counts"].values()) == count
        trace.go()

        assert airflow.wait_for_run(run) == "success", airflow.failures(run)
        assert airflow.xcom(run, "t", "objectives") == {f"s{number}": number**2 for number in range(count)}
        assert "The trigger stopped" not in airflow.log(run, "t")
        page = airflow.http.get("/hpc-tab/api/fleet").json()
        assert (page["live"]["total"], [each["name"] for each in page["connections"]]) == (0, ["cluster"])
    assert len(slurm.faults.calls("sbatch")) == count
