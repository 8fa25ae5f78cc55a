"""What only the Local scheduler does."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from itertools import accumulate

import psutil
import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish, is_alive
from tests.rigs.waiting import wait_for


@pytest.fixture
def hook(make_hook, tmp_path):
    return make_hook(LocalHook, {"conn_type": "local", "extra": {"work_dir": str(tmp_path / "w"), "cpus": 3, **QUICK}})


def test_stages_share_the_machines_cpus(hook, trace):
    def jobs(cpus):
        command = f"echo {cpus} >> {trace.here}/load; sleep 0.5; echo -{cpus} >> {trace.here}/load"
        return [Job(command=command, resources={"cpus": cpus})] * 3

    stages = [hook.submit_stage("s", jobs(cpus), FAST) for cpus in (1, 2)]
    assert all(finish(hook, stage_id).success for stage_id in stages)
    assert 2 <= max(accumulate(map(int, trace.lines("load")))) <= 3


def test_job_wider_than_the_machine_is_refused(hook):
    result = hook.run_stage("s", [Job(command="true", resources={"cpus": 4})])
    assert "asks for 4 CPUs, and this machine has 3" in result.error_message


def test_jobs_outlive_the_process_that_submitted_them_with_no_connection(trace, tmp_path):
    program = f"""
import os, signal
from airflow_hpc_provider.hooks.local import LocalHook
stage_id = LocalHook().submit_stage("s", [{{"command": {trace.wait!r}}}])
print(stage_id, flush=True)
os.killpg(0, signal.SIGKILL)
"""
    env = {**os.environ, "HOME": str(tmp_path)}
    died = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, process_group=0)
    trace.go()
    assert finish(LocalHook(state_dir=tmp_path / ".airflow-hpc/ledgers"), died.stdout.split()[-1]).success


def test_cancel_ends_processes_that_escaped_or_ignore_term(hook, trace):
    command = f"""
        (setsid sleep 300 & echo $! >> {trace.here}/pids)
        (trap '' TERM; exec env -i sleep 300) & echo $! >> {trace.here}/pids
        {trace.linger}
    """
    stage_id = hook.submit_stage("s", [Job(command=command)], FAST)
    wait_for(trace.runs)
    assert len(trace.survivors()) == 3
    assert hook.cancel_stage(stage_id)
    assert trace.survivors() == []


def test_job_ends_under_a_stream_of_signals(hook, trace):
    stage_id = hook.submit_stage("s", [Job(command=f"echo $PPID > {trace.here}/wrapper; {trace.linger}")], FAST)
    wait_for(trace.runs)
    wrapper = int(trace.lines("wrapper")[0])
    group = os.getpgid(wrapper)

    def has_ended():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGTERM)
        return not is_alive(wrapper)

    wait_for(has_ended, 30, interval=0.05)
    assert not finish(hook, stage_id).success


def test_walltime_and_memory_are_enforced(hook):
    hog = f"{sys.executable} -c 'import time; hoard = b\"x\" * (200 << 20); time.sleep(100)'"
    jobs = [Job(command="sleep 100", resources={"walltime": "1s"}), Job(command=hog, resources={"memory": "100MB"})]
    result = hook.run_stage("s", jobs, FAST)
    assert endings(result) == [("failed", "timeout"), ("failed", "out_of_memory")]


def test_running_job_survives_its_dispatcher(hook, trace, tmp_path):
    jobs = [Job(command=f"{trace.count}; {trace.wait}")] * 2
    stage_id = hook.submit_stage("s", jobs, Policy(FAST, max_concurrent=1))
    wait_for(trace.runs)
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or ()
        if "submit" in words and str(tmp_path) in " ".join(words):
            process.kill()
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"running": 1, "failed": 1})
    trace.go()
    assert endings(finish(hook, stage_id)) == [("completed", None), ("failed", "lost")]


def test_another_host_gives_no_verdict(hook):
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    path = hook.state_dir / stage_id / "ledger.json"
    ledger = json.loads(path.read_text())
    ledger["handle"]["host"] = "worker-7"
    path.write_text(json.dumps(ledger))
    with pytest.raises(HpcError, match="started on worker-7"):
        finish(hook, stage_id)
    assert "ended" not in json.loads(path.read_text())["submissions"][0]
