"""`output_file` and `output_files`, under a real Airflow."""

import json
from pathlib import Path

import pytest
from airflow.sdk import DAG, BaseOperator

from airflow_hpc_provider import output_file
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.operators.local import LocalOperator
from tests.conftest import QUICK

SOURCE = """
from airflow.sdk import DAG, task, task_group

from airflow_hpc_provider import Job, Policy, output_file, output_files
from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("upstream", default_args={"conn_id": "up_slurm", "deferrable": False}):
    jobs = [Job(name=s, command=f"echo {s} > a.bam", outputs="a.bam") for s in "xy"]
    align = SlurmOperator(task_id="align", jobs=jobs, policy=Policy(cleanup="on_success"), reuse_completed="any_run")
    SlurmOperator(
        task_id="call",
        job=Job(command="cat */a.bam", inputs=output_files(align, "*.bam")),
        reuse_completed="any_run",
        deferrable=True,
    )

with DAG("upstream_mapped", params={"which": "out"}, default_args={"conn_id": "up_slurm", "deferrable": False}):

    @task.slurm(job_defaults=Job(outputs="out"), conn_id="up_slurm", deferrable=False)
    def make(n):
        with open("out", "w") as file:
            file.write(f"{n} ")
        assert n != 5

    @task_group
    def chain(n):
        made = make(n)
        SlurmOperator(task_id="beside", job=Job(command="cat out", inputs=output_file(made, "{{ params.which }}")))
        return made

    chain.expand(n=[5, 6])
    every = output_files(make.override(task_id="alone").expand(n=[5, 7]))
    LocalOperator.partial(task_id="elsewhere", conn_id="up_local", trigger_rule="all_done").expand(
        job=[Job(command="grep -r . | sort", inputs=every)]
    )
"""


@pytest.mark.timeout(900)
def test_files_pass_between_tasks_and_count_in_reuse(airflow, slurm, tmp_path):
    airflow.add_connection("up_slurm", slurm.connection(**QUICK))
    airflow.add_connection("up_local", {"conn_type": "local", "extra": {**QUICK, "work_dir": str(tmp_path)}})
    airflow.write_dag("upstream.py", SOURCE)
    mapped, runs = airflow.trigger("upstream_mapped"), []

    def called():
        runs.append(run := airflow.trigger("upstream"))
        assert airflow.wait_for_run(run, 400) == "success", airflow.failures(run)
        (job,) = airflow.xcom(run, "call")["job_statuses"]
        assert job["stdout"] == "x\ny\n"
        return job["stage_id"], airflow.xcom(run, "align")["job_statuses"][0]["files"]["a.bam"]["location"]

    first, location = called()
    assert Path(location).read_text() == "x\n"
    assert called() == (first, location)
    Path(location).unlink()
    assert called()[0] != first

    airflow.wait_for_run(mapped, 400)
    listed = airflow.cli("hpc", "results", "up_slurm", "-d", "upstream", "-t", "call", "-o", "json")
    jobs = json.loads(listed.stdout)["jobs"]
    assert [(job["task_id"], job["status"]) for job in jobs] == [("call", "completed")] * 3
    (reused,) = {job["run_id"] for job in jobs if job["stage_id"] == first} - {runs[0].run_id}
    assert airflow.cli("hpc", "logs", "up_slurm", "job_0", "-t", "call", "-r", reused).stdout == "x\ny\n"
    for task, index, printed in (("chain.beside", 1, "6 "), ("elsewhere", 0, "1/job_0/out:7 \n")):
        assert airflow.task_state(mapped, task, index) == "success", airflow.log(mapped, task, index)
        assert airflow.xcom(mapped, task, "return_value", index)["job_statuses"][0]["stdout"] == printed


def test_a_task_that_cannot_tell_of_files_is_refused_when_the_dag_is_parsed():
    with DAG("refused"):
        for upstream in (BaseOperator(task_id="plain"), "align"):
            with pytest.raises(InvalidStage, match="take a task of this provider"):
                output_file(upstream, "a")
        with pytest.raises(InvalidStage, match="Remove do_xcom_push"):
            output_file(LocalOperator(task_id="silent", command="true", do_xcom_push=False), "a")
