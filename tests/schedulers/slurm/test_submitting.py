"""What can go wrong on the way into a real Slurm."""

import getpass

import pytest

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage, OutcomeUnknown
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.rigs.waiting import wait_for


@pytest.mark.parametrize("fault", ["lose_reply", "no_id", "drop_session", "noise"])
@pytest.mark.parametrize("kind", ["command", "script"])
def test_accepted_job_is_adopted_whatever_became_of_the_reply(hook, slurm, trace, tmp_path, fault, kind):
    (tmp_path / "job.sh").write_text(trace.count)
    job = Job(command=trace.count) if kind == "command" else Job(script=tmp_path / "job.sh")
    getattr(slurm.faults, fault)("sbatch", times=1)
    assert hook.run_stage("s", [job], FAST).success
    assert trace.runs() == ["job_0"]
    assert len(slurm.faults.calls("sbatch")) == 1


def test_job_whose_submit_command_hangs_is_adopted(slurm, make_hook, trace):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK, command_timeout=4))
    slurm.faults.hang("sbatch", run_first=True, times=1)
    assert hook.run_stage("s", [Job(command=trace.count)], FAST).success
    assert trace.runs() == ["job_0"]
    assert len(slurm.faults.calls("sbatch")) == 1


def test_twin_that_arrives_late_does_not_run(hook, slurm, trace):
    twin = slurm.faults.late_twin("sbatch", times=1)
    stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")] * 2, FAST)
    wait_for(lambda: len(trace.runs()) == 2)
    twin.lift()
    wait_for(lambda: twin.ran and len(slurm.live_jobs()) == 2)
    assert hook.check_stage_status(stage_id).completed_jobs == 0
    trace.go()
    assert finish(hook, stage_id).success
    assert trace.runs() == ["job_0", "job_1"]


def test_twin_that_waits_in_the_queue_is_cancelled(hook, slurm):
    twin = slurm.faults.late_twin("sbatch", times=1)
    stage_id = hook.submit_stage("s", [Job(command="true", resources={"queue": "down"})], FAST)
    twin.lift()
    wait_for(lambda: twin.ran)
    wait_for(lambda: hook.check_stage_status(stage_id) and len(slurm.live_jobs()) == 1)
    assert hook.check_status(stage_id, "job_0").status == "queued"


def test_endless_unclear_answers_stop_the_stage(hook, slurm, trace):
    slurm.faults.garbage("sbatch", times=None)
    with pytest.raises(OutcomeUnknown, match="502 Bad Gateway"):
        hook.run_stage("s", [Job(command=trace.count)], {"poll_interval": 0.2})
    assert len(slurm.faults.calls("sbatch")) == 8


def test_controller_that_is_down_is_waited_for(hook, slurm, trace):
    for command in ("scontrol", "sbatch", "squeue"):
        slurm.faults.fail(command, times=2)
    assert hook.run_stage("s", [Job(command=trace.count)] * 2, FAST).success
    assert trace.runs() == ["job_0", "job_1"]


def test_unknown_partition_is_refused_with_those_that_exist(hook):
    result = hook.run_stage("s", [Job(name="t17", command="true", resources={"queue": "gpuu"})], Policy(retry_max=3))
    assert endings(result) == [("failed", "rejected")]
    for expected in ("t17", "gpuu", "Set resources.queue to one of: batch, gpu"):
        assert expected in result.error_message


def test_unknown_partition_among_others_stops_the_stage_before_anything_is_sent(hook, slurm):
    with pytest.raises(InvalidStage, match="no queue 'gpuu'"):
        hook.run_stage("s", [Job(command="true"), Job(command="true", resources={"queue": "gpuu"})])
    assert not slurm.faults.calls("sbatch")


def test_fail_fast_takes_back_what_was_sent_before_a_refusal(hook, slurm):
    asked = [{"cpus": 1}, {"options": {"constraint": "absent"}}, {"cpus": 2}]
    jobs = [Job(command="true", resources={"queue": "down", **each}) for each in asked]
    result = hook.run_stage("s", jobs, Policy(FAST, fail_fast=True))
    assert [job.reason for job in result.job_statuses] == ["cancelled", "rejected", "cancelled"]
    assert len(slurm.faults.calls("sbatch")) == 2
    assert not slurm.live_jobs()


def test_resources_reach_slurm(hook, slurm):
    options = {"comment": "it's $(mine)", "exclusive": True, "requeue": False}
    resources = Resources(cpus="2", tasks_per_node=3, gpus=1, memory="1.5GB", walltime="1h30m", options=options)
    job = Job(command='scontrol show job "$SLURM_JOB_ID"', resources=Resources(resources, queue="gpu"))
    shown = hook.run_stage("s", [job], FAST).job_statuses[0].stdout
    for expected in ("CPUs/Task=2", "NtasksPerN:B:S:C=3", "gpu:1", "MinMemoryNode=1.50G", "TimeLimit=01:30:00"):
        assert expected in shown
    assert "Comment=it's $(mine)" in shown
    assert "OverSubscribe=NO" in shown


def test_other_paths_for_commands_and_login_setup_are_used(slurm, make_hook, tmp_path):
    (tmp_path / "my sbatch").write_text('#!/bin/sh\nexec sbatch --comment="$SITE" "$@"\n')
    (tmp_path / "my sbatch").chmod(0o755)
    extras = {"commands": {"sbatch": str(tmp_path / "my sbatch")}, "login_setup": "echo 12345; export SITE=é"}
    hook = make_hook(SlurmHook, slurm.connection(**QUICK, **extras))
    result = hook.run_stage("s", [Job(command='squeue -h -j "$SLURM_JOB_ID" -o %k')], FAST)
    assert result.job_statuses[0].stdout == "é\n"


def test_missing_sbatch_names_the_remedy(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection(commands={"sbatch": "sbatch-elsewhere"}))
    assert "login_setup" in hook.run_stage("s", [Job(command="true")]).error_message
    ok, message = hook.test_connection()
    assert not ok
    assert "sbatch-elsewhere" in message


def test_work_folder_that_cannot_be_written_is_a_clear_failure(slurm, make_hook, tmp_path):
    (tmp_path / "file").touch()
    hook = make_hook(SlurmHook, slurm.connection(work_dir=str(tmp_path / "file/work")))
    with pytest.raises(HpcError, match=r"Could not write to .*file/work.*work_dir"):
        hook.run_stage("s", [Job(command="true")])
    assert not slurm.faults.calls("sbatch")


def test_bad_input_costs_no_login(hook, slurm):
    with pytest.raises(InvalidStage, match="'a' is used 2 times"):
        hook.run_stage("s", [Job(name="a", command="true")] * 2)
    assert slurm.logins() == 0
    assert not list(hook.state_dir.iterdir())


def test_rejected_login_fails_at_once(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection() | {"login": f"not-{getpass.getuser()}"})
    with pytest.raises(ClusterUnreachable, match="rejected the login"):
        hook.run_stage("s", [Job(command="true")])
