"""`airflow hpc run` and `wait`, and the dry run of every scheduler."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.registry import SCHEDULERS
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, Trace
from tests.rigs.sites import site_of


@pytest.fixture
def local(tmp_path, monkeypatch):
    """A connection, and in the current folder the scripts good.sh, bad.sh and slow.sh."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    trace = Trace(tmp_path / "trace")
    for name, text in {
        "good": trace.count,
        "bad": "printf 'no \\033[2Jgood' >&2; exit 3",
        "slow": trace.linger,
    }.items():
        Path(f"{name}.sh").write_text(f"#!/bin/bash\n{text}\n")
    yield {"conn_type": "local", "extra": {**QUICK, "cpus": 4}}, trace
    assert trace.survivors() == []


def endings(out):
    return {job["name"]: job["reason"] or job["status"] for job in json.loads(out)["jobs"]}


def test_the_exit_code_says_whether_jobs_failed(hpc, local):
    site, trace = local

    assert hpc(site, "run", "site", "g*.sh")[0] == 0
    code, out = hpc(site, "run", "site", "good.sh", "bad.sh")
    assert (code, trace.runs()) == (1, ["good", "good.sh"])
    assert re.search(r"(?m)^bad\.sh +\d+_2 +exit_code +/", out)
    assert "no \\x1b[2Jgood" in out
    assert hpc(site, "run", "site", "--ignore-errors", "bad.sh")[0] == 0


def test_fail_fast_and_the_timeout_leave_nothing_running(hpc, local):
    code, out = hpc(
        local[0], "run", "site", "bad.sh", "slow.sh", "--fail-fast", "--policy", json.dumps(FAST), "-o=json"
    )
    assert (code, endings(out)) == (1, {"bad.sh": "exit_code", "slow.sh": "cancelled"})

    code, out = hpc(local[0], "run", "site", "slow.sh", "--timeout", "1s", "-o=json")
    assert (code, endings(out)) == (1, {"slow.sh": "cancelled"})
    assert json.loads(out)["errors"] == ["The jobs had not ended after 1 s. No job is left running."]


def test_detached_jobs_can_be_waited_for(hpc, local):
    code, out = hpc(local[0], "run", "site", "--remote", "good.sh", "bad.sh", "--detach")
    words = out.splitlines()[-1].partition("airflow hpc ")[2].split()

    assert (code, words[0]) == (0, "wait")
    code, out = hpc(local[0], *words, "-o=json")
    assert (code, endings(out)) == (1, {"good.sh": "completed", "bad.sh": "exit_code"})


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "site", "good.sh", "absent.sh"], "absent.sh"),
        (["run", "site", "good.sh", "--detach", "--fail-fast"], "--fail-fast cannot be used with --detach"),
        (["run", "site", "good.sh", "--policy", "[]"], "must be a JSON object"),
        (["wait", "site", "nonsense"], "There is no stage"),
    ],
)
def test_a_mistake_submits_nothing(hpc, local, arguments, said):
    code, out = hpc(local[0], *arguments, "-o=json")
    assert (code, local[1].runs()) == (2, [])
    assert said in json.loads(out)["errors"][0]


def test_a_terminal_gets_a_bar_and_ctrl_c_cancels(local):
    ours, theirs = pty.openpty()
    env = {**os.environ, "AIRFLOW_CONN_SITE": json.dumps(local[0]), "TERM": "xterm", "COLUMNS": "120"}
    command = [
        sys.executable,
        "-m",
        "airflow",
        "hpc",
        "run",
        "site",
        "good.sh",
        "slow.sh",
        "--policy",
        json.dumps(FAST),
    ]
    with subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        while b"1 running, 1 completed" not in screen:
            screen += os.read(ours, 4096)
        assert "━".encode() in screen
        process.send_signal(signal.SIGINT)
        while b"Interrupted. No job is left running." not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert (process.returncode, local[1].runs()) == (130, ["good.sh", "slow.sh"])


def test_a_dry_run_shows_what_is_then_submitted(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK))
    jobs = [Job(name=f"a{n}", command=f"echo {n}") for n in (1, 2)]
    jobs.append(Job(name="b", command="#SBATCH --time=3\ntrue", after=["a1"]))
    folders = set(slurm.work_dir.glob("*"))

    first, second = hook.plan("s", jobs, {"max_concurrent": 2})

    assert (first.jobs, list(second.jobs)) == ({"a1": "echo 1\n", "a2": "echo 2\n"}, ["b"])
    assert (first.accepted, second.accepted) == (True, True)
    assert f"--dependency=afterok:{first.id}_1" in second.command
    assert (slurm.run("squeue", "--noheader", "--name=b"), set(slurm.work_dir.glob("*"))) == ("", folders)

    slurm.faults.reset()
    assert hook.run_stage("s", jobs, {"max_concurrent": 2, **FAST}).success

    def plain(text):
        return re.sub(r"\b[0-9a-f]{8,16}\b|(?<=afterok:)[ID0-9]+", "X", text)

    (folder,) = set(slurm.work_dir.glob("s-*")) - folders
    scripts = sorted(plain(path.read_text()) for path in folder.glob("tokens/*/launch.sh"))
    assert scripts == sorted(plain(each.script) for each in (first, second))
    for call, planned in zip(slurm.faults.calls("sbatch"), (first, second), strict=True):
        assert plain(planned.command).endswith(plain(" ".join(call.args)))


def test_a_dry_run_fails_if_the_scheduler_would_refuse(hpc, slurm, local):
    nowhere = json.dumps({"resources": {"queue": "nowhere"}})
    code, out = hpc(slurm.connection(), "run", "site", "good.sh", "--dry-run", "--job-defaults", nowhere)
    assert code == 1
    assert re.search(r"(?s)--partition=nowhere.*would refuse it:.*invalid partition.*Nothing was submitted", out)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_scheduler_has_a_dry_run(scheduler, request, make_hook):
    with site_of(scheduler, request) as (site, _):
        hook = make_hook(site.hook_class, site.connection(**QUICK))
        jobs = [Job(name="a", command="echo a", resources={"cpus": 2}), Job(name="b", command="echo b", after="a")]

        planned = hook.plan("my_stage", jobs)

        assert [each.jobs for each in planned] == [{"a": "echo a\n"}, {"b": "echo b\n"}]
        tested = scheduler in ("slurm", "gridengine", "htcondor", "clusterx")
        assert [each.accepted for each in planned] == [tested or None] * 2, planned
        assert all(re.search("hpc-[0-9a-f]{16}|tokens/", each.command) for each in planned)
        assert (list(site.live_jobs()), hook.list_stages()) == ([], [])
