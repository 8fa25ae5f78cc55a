"""What a DAG's author sees of the operator, under a real Airflow on a real Slurm."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.operators.scenes import MARKS, TASK, side_by_side

pytestmark = MARKS

KEYS = {"return_value", "objectives", "results_details", "stage_status"}
GOOD = {"name": "good", "command": 'echo \'{"loss": 0.5}\' >"$HPC_OBJECTIVES"'}
SILENT = {"name": "silent", "command": "echo said"}
BAD = {"name": "bad", "command": "echo no such basis set >&2; exit 3"}

_DAG_TEST = """
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("alone") as dag:
    SlurmOperator(task_id="stage", conn_id="cluster", jobs={jobs!r}, policy=dict(retry_max=1, poll_interval=2))

if __name__ == "__main__":
    assert dag.test().state == "success"
"""


def public_xcoms(scene):
    return {key: value for key, value in scene.xcoms().items() if not key.startswith("_")}


@side_by_side
def test_one_job_gives_its_own_values(scene):
    scene.start(command=GOOD["command"])
    scene.ends("success")
    xcoms = public_xcoms(scene)
    assert set(xcoms) == KEYS
    assert xcoms["objectives"] == {"loss": 0.5}
    assert (xcoms["results_details"]["status"], xcoms["results_details"]["error"]) == (True, None)
    assert xcoms["return_value"]["job_statuses"][0]["job_id"] == f"{scene.name}_job_0_0"
    assert (xcoms["stage_status"]["status"], xcoms["stage_status"]["progress"]) == ("completed", 1)


@side_by_side
def test_failed_stage_pushes_every_key_and_its_error_says_which_job_why_and_where(scene):
    scene.start(jobs=[GOOD, SILENT, BAD])
    scene.ends("failed")
    xcoms = public_xcoms(scene)
    assert set(xcoms) == KEYS
    assert xcoms["objectives"] == {"good": {"loss": 0.5}}
    details = {name: (each["status"], each["error"]) for name, each in xcoms["results_details"].items()}
    assert details == {"good": (True, None), "silent": (True, None), "bad": (False, "exited with code 3")}
    assert xcoms["stage_status"]["status"] == "failed"
    assert xcoms["stage_status"]["counts"] == {"completed": 2, "failed": 1}
    assert not xcoms["return_value"]["success"]
    folder = xcoms["return_value"]["job_statuses"][2]["work_dir"]
    assert Path(folder).is_dir()
    error = scene.log().partition("StageFailed: ")[2]
    assert all(part in error for part in ("1 of 3", "- bad", "exited with code 3", "no such basis set", folder))


@side_by_side
def test_min_success_ratio_passes_the_task_but_not_the_result(scene):
    scene.start(jobs=[GOOD, BAD], policy={"min_success_ratio": 0.5}, deferrable=False)
    scene.ends("success")
    assert scene.statuses() == {"good": "completed", "bad": "failed"}
    assert not scene.xcoms()["return_value"]["success"]
    assert "DEFERRED" not in scene.log()


@side_by_side
def test_stage_status_is_live_while_deferred(scene):
    scene.start()
    scene.release("a")
    scene.wait(lambda: (scene.xcoms().get("stage_status") or {}).get("counts") == {"completed": 1, "running": 1})
    assert scene.airflow.task_state(scene.run, TASK) == "deferred"
    scene.succeeds(a=1, b=1)


@side_by_side
def test_do_xcom_push_false_pushes_none_of_the_keys(scene):
    scene.start(jobs=[GOOD], do_xcom_push=False)
    scene.ends("success")
    assert public_xcoms(scene) == {}


@side_by_side
def test_empty_stage_succeeds_without_a_login(scene):
    scene.start(jobs=[])
    scene.ends("success")
    xcoms = public_xcoms(scene)
    assert (xcoms["return_value"]["success"], xcoms["objectives"], xcoms["results_details"]) == (True, {}, {})
    assert scene.link.connections == 0


@pytest.mark.parametrize(
    ("resources", "error"), [({"memory": 16}, "InvalidStage: "), ({"queue": "gpuu"}, "StageFailed: ")]
)
@side_by_side
def test_bad_input_is_not_retried(scene, resources, error):
    scene.start(job={"command": "true", "resources": resources}, retries=3)
    scene.ends("failed", tries=1)
    assert f"\n{error}" in scene.log()


@side_by_side
def test_templates_and_upstream_outputs_reach_the_job_and_airflows_environment_does_not(scene):
    scene.connect()
    scene.write(
        r'''
        @task(multiple_outputs=True)
        def plan():
            return {"cpus": 3, "text": "{{ not rendered }} $(id) 'x'"}

        wanted = plan()
        command = """a=(x y); printf '%s\\n' ${#a[@]} {{ params.n }} "$TEXT" $SLURM_CPUS_PER_TASK \
            $SLURM_MEM_PER_NODE "${ONLY_IN_AIRFLOW-}${AIRFLOW_HOME-}" """
        resources = Resources(cpus=wanted["cpus"], memory="{{ params.n }} GiB", nodes="{{ params.n - 1 }}")
        SlurmOperator(
            task_id="stage",
            conn_id="{{ dag.dag_id }}",
            job=Job(command=command, env={"TEXT": wanted["text"]}, resources=resources),
            policy=Policy(poll_interval="{{ params.n }}"),
        )
        ''',
        dag="params={'n': 2}",
    )
    scene.trigger()
    scene.wait_for_state("success")
    said = scene.xcoms()["return_value"]["job_statuses"][0]["stdout"]
    assert said.splitlines() == ["2", "2", "{{ not rendered }} $(id) 'x'", "3", "2048", ""]


@side_by_side
def test_expand_and_jobs_from_a_mapped_upstream(scene):
    scene.connect()
    scene.write(
        """
        @task
        def job(n):
            return Job(name=f"n{n}", command=f'echo $(({n} * FACTOR)) >"$HPC_OBJECTIVES"')

        jobs = job.expand(n=[1, 2])
        shared = dict(conn_id=NAME, job_defaults=Job(env={"FACTOR": "{{ 5 * 2 }}"}), policy=Policy(poll_interval=2))
        SlurmOperator.partial(task_id="each", **shared).expand(job=jobs)
        SlurmOperator(task_id="stage", jobs=jobs, **shared)
        """
    )
    scene.trigger()
    scene.wait_for_state("success")
    assert scene.airflow.wait_for_run(scene.run) == "success"
    assert scene.xcoms()["objectives"] == {"n1": 10, "n2": 20}
    assert [scene.airflow.xcom(scene.run, "each", "objectives", index) for index in (0, 1)] == [10, 20]


@side_by_side
def test_local_operator_needs_no_connection_and_passes_none_of_airflows_environment_on(scene):
    scene.define(operator="LocalOperator", conn_id=None, command="env")
    scene.trigger()
    scene.wait_for_state("success")
    said = scene.xcoms()["return_value"]["job_statuses"][0]["stdout"]
    assert "HPC_JOB_NAME=job_0" in said
    assert "AIRFLOW" not in said


@side_by_side
def test_dag_test_runs_the_trigger_inline_through_a_retry(scene):
    """In a home of its own, where no real triggerer would take the trigger."""
    scene.release()
    jobs = [scene.job("a"), scene.job("b", '[ "$HPC_ATTEMPT" = 2 ]')]
    file = scene.folder / "dags" / "alone.py"
    file.parent.mkdir()
    file.write_text(_DAG_TEST.format(jobs=jobs))
    env = {**os.environ, "AIRFLOW_HOME": str(scene.folder)}
    add = ["-m", "airflow", "connections", "add", "cluster", "--conn-json", json.dumps(scene.connection())]
    for arguments in (["-m", "airflow", "db", "migrate"], add, [file]):
        done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    assert [line for line in (done.stdout + done.stderr).splitlines() if re.search("error.* not found", line)] == []
    assert scene.runs() == {"a": 1, "b": 2}


@side_by_side
def test_connection_is_tested_through_airflows_api(scene):
    def tested(**extras):
        connection = scene.connection(**extras)
        unset = dict.fromkeys(("host", "port", "login", "password", "schema"))
        body = {**unset, **connection, "connection_id": scene.name, "extra": json.dumps(connection["extra"])}
        return scene.airflow.api("POST", "/connections/test", body)

    good, bad = tested(), tested(commands=dict.fromkeys(("sbatch", "squeue", "sinfo", "scontrol"), "/nowhere"))
    assert good["status"]
    assert good["message"].startswith("Slurm on 127.0.0.1")
    assert not bad["status"]
    assert "login_setup" in bad["message"]


@side_by_side
def test_connection_forms_are_offered(scene):
    forms = {each["connection_type"]: each for each in scene.airflow.http.get("/ui/connections/hook_meta").json()}
    for kind in ("slurm", "local"):
        assert {"work_dir", "login_setup", "outage_limit"} <= forms[kind]["extra_fields"].keys()
        assert forms[kind]["standard_fields"]["host"]["title"] == "Login node"


@side_by_side
def test_the_worker_that_ends_a_simple_stage_does_not_log_in(scene):
    sshd = scene.own_sshd()
    scene.start(jobs=[scene.job("a", 'echo said; echo 7 >"$HPC_OBJECTIVES"')])
    scene.wait_until_watched()
    scene.succeeds(a=1)
    (job,) = scene.xcoms()["return_value"]["job_statuses"]
    assert (job["stdout"], job["stderr"], job["objectives"], job["return_code"]) == ("said\n", "", 7, 0)
    assert sshd.logins() == 2, "the first worker's and the triggerer's"
    assert "_hpc_results_1" not in scene.xcoms()
