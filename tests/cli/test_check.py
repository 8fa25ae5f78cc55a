"""`airflow hpc check`, through Airflow's own parser, in this process."""

import json
import os
import subprocess
import sys

import pytest

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._airflow.task.defer_race import OUR_EXECUTOR
from tests.cli.conftest import not_ok
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for


def test_healthy_cluster_shows_its_limits_and_runs_a_test_job(check, accounted_slurm):
    accounted_slurm.cap_submissions(7, "association")
    accounted_slurm.cap_submissions(9, "qos")
    before = set(accounted_slurm.work_dir.glob("*"))

    code, checks = check(accounted_slurm.connection(**QUICK), "--submit")

    assert (code, not_ok(checks)) == (0, {})
    assert {"login", "scheduler", "accounting", "limits", "work folder", "test job", "lookup", "cancel"} < set(checks)
    assert accounted_slurm.run("sbatch", "--version").strip() in checks["scheduler"]["detail"]
    for limit in ("MaxArraySize=1001", "account science: MaxSubmitJobs=7", "QOS normal: MaxSubmitJobsPU=9"):
        assert limit in checks["limits"]["detail"]
    assert "batch (default, up, 7-00:00:00)" in checks["partitions"]["detail"]
    assert len(accounted_slurm.faults.calls("sbatch")) == 5  # its version, the held job, and three test jobs
    assert accounted_slurm.logins() == 1
    assert set(accounted_slurm.work_dir.glob("*")) == before


def test_plain_ssh_connection_means_slurm_and_no_accounting_is_a_warning(check, slurm):
    code, checks = check({**slurm.connection(), "conn_type": "ssh"})

    assert (code, not_ok(checks)) == (0, {"accounting": "warning"})
    assert all({"--version", "--hold"} & set(call.args) for call in slurm.faults.calls("sbatch"))
    assert not slurm.live_jobs()


@pytest.mark.parametrize(
    ("change", "said"), [("s/PENDING/waiting/", "|waiting|"), ("s,/tmp[^|]*,-,", "path of its script")]
)
def test_rows_that_cannot_be_read_are_caught_with_an_empty_queue(check, slurm, change, said):
    slurm.faults.rewrite("squeue", rf"/airflow-hpc-check/!{{/^[0-9]/d}}; {change}", times=None)

    code, checks = check(slurm.connection())

    assert (code, checks["scheduler"]["status"]) == (1, "failed")
    assert said in checks["scheduler"]["detail"]
    assert not slurm.live_jobs()


def test_flag_names_the_scheduler_behind_an_ssh_connection(check, slurm):
    code, checks = check({**slurm.connection(**QUICK), "conn_type": "ssh"}, "--scheduler", "local", "--submit")

    assert (code, checks["test job"]["status"]) == (0, "ok")
    assert checks["scheduler"]["detail"].startswith("Local on")
    assert not slurm.faults.calls()


@pytest.mark.parametrize(
    ("extras", "name", "remedy"),
    [
        ({"commands": {"sbatch": "/nowhere/sbatch"}}, "scheduler", "login_setup"),
        ({"commands": {"scancel": "/nowhere/scancel"}}, "commands", "login_setup"),
        ({"work_dir": "/dev/null/work"}, "work folder", "work_dir"),
        ({"login_setup": "exit 3"}, "login", "login_setup"),
        ({"job_defaults": {"resources": {"memory": 16}}}, "connection", "job_defaults"),
        ({"min_poll_interval": "often"}, "connection", "Connections"),
    ],
)
def test_each_failure_has_its_remedy_and_holds_the_test_job_back(check, slurm, extras, name, remedy):
    code, checks = check(slurm.connection(**extras), "--submit")

    assert (code, checks[name]["status"], checks["test job"]["status"]) == (1, "failed", "skipped")
    assert remedy in checks[name]["remedy"]
    assert all({"--version", "--hold"} & set(call.args) for call in slurm.faults.calls("sbatch"))


@pytest.mark.parametrize(
    ("executor", "remedy"), [("LocalExecutor", None if SINCE_3_4 else OUR_EXECUTOR), ("site.OwnExecutor", "a retry")]
)
def test_executor_that_can_fail_a_task_for_waking_early_is_a_warning(check, monkeypatch, tmp_path, executor, remedy):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executor)

    code, checks = check({"conn_type": "local", "extra": {"work_dir": str(tmp_path)}})

    assert (code, not_ok(checks)) == (0, {"executor": "warning"} if remedy else {})
    assert not remedy or remedy in checks["executor"]["remedy"]


def test_login_node_that_is_down(check, slurm):
    slurm.sshd.stop()

    code, checks = check(slurm.connection())

    assert (code, not_ok(checks)) == (1, {"login": "failed"})
    assert "host and port" in checks["login"]["remedy"]


@pytest.mark.parametrize(("command", "name"), [("squeue", "scheduler"), ("sacct", "accounting")])
def test_daemon_that_is_down_is_not_blamed_on_the_path(check, slurm, command, name):
    slurm.faults.fail(command)

    code, checks = check(slurm.connection())

    assert (code, checks[name]["status"], checks["work folder"]["status"]) == (1, "failed", "ok")
    assert "the site" in checks[name]["remedy"]


@pytest.mark.parametrize(
    ("defaults", "timeout", "said"),
    [
        ({"resources": {"queue": "gpuu"}}, "2m", "one of: batch"),
        ({"setup": ["echo no such module >&2; false"]}, "2m", "no such module"),
        ({"resources": {"queue": "down"}}, "3s", "had not ended after 3 s"),
    ],
)
def test_failed_test_job_says_why_and_leaves_nothing(check, slurm, defaults, timeout, said):
    arguments = ["--submit", "--timeout", timeout, "--job-defaults", json.dumps(defaults)]

    code, checks = check(slurm.connection(**QUICK), *arguments)

    assert (code, checks["test job"]["status"]) == (1, "failed")
    assert said in checks["test job"]["detail"]
    assert not slurm.live_jobs()
    assert not list(slurm.work_dir.glob("airflow-hpc-check-*"))


def test_sigterm_cancels_the_test_job(slurm):
    connection = slurm.connection(job_defaults={"resources": {"queue": "down"}}, **QUICK)
    command = [sys.executable, "-m", "airflow", "hpc", "check", "site", "--submit", "-o", "json"]
    env = {**os.environ, "AIRFLOW_CONN_SITE": json.dumps(connection)}

    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        try:
            wait_for(slurm.live_jobs)
        finally:
            process.terminate()
        report = json.loads(process.communicate()[0])

    assert (process.returncode, report["errors"]) == (130, ["Interrupted."])
    assert not slurm.live_jobs()


def test_table_shows_the_clusters_words_as_text(hpc, slurm):
    slurm.faults.fail("squeue", "\x1b[2Jwiped")

    code, out = hpc(slurm.connection(), "check", "site")

    assert code == 1
    assert "\x1b" not in out
    assert r"\x1b[2Jwiped" in out
    assert "Remedy: " in out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["check", "absent"], "There is no connection 'absent'"),
        (["jobs", "site"], "is of type 'postgres'"),
        (["sweep", "site", "--scheduler", "slrum"], "There is no scheduler 'slrum'"),
        (["check", "--scheduler", "local", "--save", "/dev/null/file"], "--save cannot write"),
        (["jobs"], "Name a connection"),
        (["check", "--scheduler", "local", "--submit", "--job-defaults", "{"], "is not JSON"),
    ],
)
def test_wrong_argument_exits_with_2_and_is_json_too(hpc, arguments, said):
    code, out = hpc({"conn_type": "postgres"}, *arguments, "-o", "json")

    assert code == 2
    assert said in json.loads(out)["errors"][0]


def test_age_without_a_unit_is_refused(hpc):
    assert hpc({"conn_type": "local"}, "sweep", "site", "--older-than", "30", "--yes")[0] == 2


def test_sweep_without_a_database_fails_instead_of_finding_nothing(hpc, tmp_path):
    code, out = hpc({"conn_type": "local", "extra": {"work_dir": str(tmp_path)}}, "sweep", "site", "-o", "json")

    assert code == 1
    assert "database cannot be read" in json.loads(out)["errors"][0]


def test_other_airflow_commands_do_not_pay_for_ours():
    script = "import sys, airflow.cli.cli_parser; print('loaded', *sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "airflow_hpc_provider._airflow.cli.definition" in loaded
    assert not {"airflow_hpc_provider._airflow.cli.commands", "airflow_hpc_provider._core.engine", "asyncssh"} & set(
        loaded
    )
