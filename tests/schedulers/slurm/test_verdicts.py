"""What a real Slurm's word, and its silence, mean for a job."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.rigs.waiting import wait_for

# Leaves squeue's header, as if every job had aged out.
FORGOTTEN = "2,$d"
HOG = "python3 -c 'import time; hoard = b\"x\" * (150 << 20); time.sleep({})'"


def run_unwatched(hook, rig, jobs):
    stage_id = hook.submit_stage("s", jobs, FAST)
    wait_for(lambda: not rig.live_jobs())
    return stage_id


def stage_folder(rig, stage_id):
    return next(Path(rig.work_dir).glob(f"*-{stage_id[:12]}"))


def test_exit_records_decide_for_jobs_that_have_aged_out(hook, slurm):
    stage_id = run_unwatched(hook, slurm, [Job(command="true"), Job(command="exit 4"), Job(command="kill -9 $PPID")])
    slurm.faults.rewrite("squeue", FORGOTTEN, times=None)
    result = finish(hook, stage_id)
    assert endings(result) == [("completed", None), ("failed", "exit_code"), ("failed", "lost")]
    assert "no exit record" in result.job_statuses[2].message


def test_accounting_decides_for_jobs_that_have_aged_out(accounted_slurm, make_hook, trace):
    rig = accounted_slurm
    hook = make_hook(SlurmHook, rig.connection(**QUICK))
    hook_jobs = [Job(command=HOG.format(3)), Job(command="true", resources={"queue": "down"})]
    stage_id = hook.submit_stage("s", hook_jobs, FAST)
    rig.run("scancel", "--partition=down")
    wait_for(
        lambda: {"COMPLETED", "CANCELLED"} <= set(rig.run("sacct", "-nP", "-oState", "-j", ids(hook, stage_id)).split())
    )
    rig.faults.rewrite("squeue", FORGOTTEN, times=None)
    outage = rig.faults.fail("sacct", "sacct: error: Problem talking to the database: Connection refused", times=2)
    result = finish(hook, stage_id)
    assert outage.fired == 2
    assert endings(result) == [("completed", None), ("cancelled", "cancelled")]
    assert result.job_statuses[0].metrics["peak_memory_bytes"] > 150 << 20


def ids(hook, stage_id):
    ledger = json.loads((hook.state_dir / stage_id / "ledger.json").read_text())
    return ",".join(submission["native_id"] for submission in ledger["submissions"])


def test_unknown_state_is_no_success_and_harms_no_other_job(hook, slurm):
    stage_id = run_unwatched(hook, slurm, [Job(command="true")] * 2)
    slurm.faults.rewrite("squeue", r"s/\|1\|COMPLETED/|1|TRANSCENDED/", times=None)
    wait_for(lambda: hook.check_stage_status(stage_id).completed_jobs == 1)
    assert hook.check_status(stage_id, "job_0").status != "completed"
    assert hook.check_status(stage_id, "job_1").status == "completed"


def test_requeued_job_is_followed_and_keeps_both_logs(hook, slurm, trace):
    first = "trap 'exit 0' TERM; echo 1 > \"$HPC_OBJECTIVES\"; echo first; " + trace.linger
    command = f'if [ -z "${{SLURM_RESTART_COUNT:-}}" ]; then {first}; else echo second; fi'
    stage_id = hook.submit_stage("s", [Job(command=command)], FAST)
    wait_for(trace.runs)
    slurm.run("scontrol", "requeue", ids(hook, stage_id))
    wait_for(lambda: "PENDING" in slurm.run("squeue", "-h", "-o%T"))
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1})
    # Slurm fails a job that is launched again in the second in which it was killed.
    time.sleep(1)
    slurm.run("scontrol", "update", f"JobId={ids(hook, stage_id)}", "StartTime=now")
    (job,) = finish(hook, stage_id).job_statuses
    assert (job.status, job.attempts, job.stdout, job.objectives) == ("completed", 1, "first\nsecond\n", None)


def test_job_whose_launch_outlives_its_cancel_runs_nothing(hook, slurm, trace):
    stage_id = hook.submit_stage("s", [Job(command=trace.count, resources={"queue": "down"})] * 12, FAST)
    (token,) = (stage_folder(slurm, stage_id) / "tokens").iterdir()

    def launch(element):
        env = {**os.environ, "SLURM_ARRAY_JOB_ID": (token / "owner").readlink(), "SLURM_ARRAY_TASK_ID": str(element)}
        return subprocess.run(["bash", token / "launch.sh"], env=env, stdin=subprocess.DEVNULL, check=False).returncode

    assert hook.cancel_job(stage_id, "job_11")
    assert (launch(12), launch(1)) == (143, 0)
    assert hook.cancel_stage(stage_id)
    assert launch(2) == 143
    assert trace.lines("runs") == ["job_0"]


def test_memory_is_doubled_in_the_same_folder_until_it_is_enough(hook, slurm):
    command = f'echo "$SLURM_MEM_PER_NODE" >> asked; {HOG.format(4)} || true'
    job = Job(command=command, resources={"memory": "60MB"}, outputs=["asked"])
    result = hook.run_stage("s", [job], Policy(FAST, retry_max=5, max_memory="220MB"))
    assert result.artifacts == {"job_0/asked": "60\n120\n220\n"}, result.error_message
    assert result.success


def test_time_limit_outranks_exit_code_zero_and_is_doubled(hook, slurm, trace):
    command = (
        f"""trap 'exit 0' TERM; [ "$HPC_ATTEMPT" = 2 ] || {{ {trace.linger}; }}; squeue -hj "$SLURM_JOB_ID" -o%l"""
    )
    policy = Policy(FAST, retry_max=1, retry_on="timeout", max_walltime="1h")
    stage_id = hook.submit_stage("s", [Job(command=command, resources={"walltime": "10m"})], policy)
    wait_for(trace.runs)
    slurm.run("scontrol", "update", f"JobId={ids(hook, stage_id)}", "EndTime=now+1")
    (job,) = finish(hook, stage_id).job_statuses
    assert (job.status, job.attempts, job.stdout) == ("completed", 2, "20:00\n")


def test_exit_record_that_shows_late_or_empty_is_waited_for(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection(min_poll_interval=0.2))
    stage_id = run_unwatched(hook, slurm, [Job(command="true")])
    (record,) = stage_folder(slurm, stage_id).glob("tokens/*/ends/1")
    written = record.read_bytes()
    for hide in (record.unlink, record.touch):
        hide()
        seen = len(slurm.faults.calls("squeue"))
        wait_for(lambda: hook.check_stage_status(stage_id) and len(slurm.faults.calls("squeue")) > seen)  # noqa: B023
        assert hook.check_stage_status(stage_id).completed_jobs == 0
    record.write_bytes(written)
    assert finish(hook, stage_id).success


def test_log_that_cannot_be_read_leaves_the_result_alone(hook, slurm):
    stage_id = run_unwatched(hook, slurm, [Job(command='echo 5 > "$HPC_OBJECTIVES"')])
    for log in stage_folder(slurm, stage_id).glob("jobs/0/1.[oe][ur][tr]"):
        log.unlink()
        log.mkdir()
    (job,) = finish(hook, stage_id).job_statuses
    assert (job.status, job.objectives) == ("completed", 5)


def test_job_that_cannot_write_its_record_is_no_success(hook, slurm, trace):
    stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
    wait_for(trace.runs)
    (ends,) = stage_folder(slurm, stage_id).glob("tokens/*/ends")
    ends.rmdir()
    trace.go()
    (job,) = finish(hook, stage_id).job_statuses
    assert job.status == "failed"
    assert "disk" in job.message


def test_deleted_stage_folder_is_a_clear_failure_and_its_jobs_are_cancelled(hook, slurm, trace):
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
    wait_for(trace.runs)
    shutil.rmtree(stage_folder(slurm, stage_id))
    with pytest.raises(HpcError, match="has been deleted"):
        finish(hook, stage_id)
    assert not slurm.live_jobs()


def test_stage_folder_is_private(hook, slurm):
    stage_id = run_unwatched(hook, slurm, [Job(command="true")])
    assert stage_folder(slurm, stage_id).stat().st_mode & 0o777 == 0o700
