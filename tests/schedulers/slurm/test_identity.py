"""Jobs are known whatever users and sites do to their names, and no other job is taken for one of ours."""

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.rigs.slurm import RELEASE, SlurmRig
from tests.rigs.waiting import wait_for

JOB_SUBMIT = """
function slurm_job_submit(job, partitions, user)
    if job.array_inx and job.partition == "gpu" then
        slurm.log_user("Arrays are not allowed in this partition")
        return slurm.ERROR
    end
    job.name, job.comment = "site-renamed", "billing=42"
    slurm.log_user("Your job will be billed to project 42")
    return slurm.SUCCESS
end
function slurm_job_modify(change, job, partitions, user) return slurm.SUCCESS end
"""


@pytest.mark.skipif(RELEASE == "20.11", reason="Slurm 20.11 reads job_submit.lua only from the machine's /etc/slurm")
@pytest.mark.xdist_group("slurm_with_plugin")
class TestSiteThatRewritesJobs:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        config = ["JobSubmitPlugins=lua", "MinJobAge=2"]
        with SlurmRig(accounting=True, config=config, files={"job_submit.lua": JOB_SUBMIT}) as rig:
            yield rig

    @pytest.fixture
    def slurm(self, site):
        yield site
        site.reset()

    @pytest.mark.parametrize("kind", ["command", "script"])
    def test_queued_jobs_are_found_after_a_lost_reply_and_cancelled(self, hook, slurm, tmp_path, kind):
        (tmp_path / "job.sh").write_text("true")
        job = Job({kind: "true" if kind == "command" else tmp_path / "job.sh"}, resources={"queue": "down"})
        slurm.faults.lose_reply("sbatch")
        stage_id = hook.submit_stage("s", [job] * 2, FAST)
        wait_for(lambda: hook.check_stage_status(stage_id) and len(slurm.live_jobs()) == 2)
        assert {job.name for job in slurm.live_jobs()} == {"site-renamed"}
        assert hook.cancel_stage(stage_id)
        assert not slurm.live_jobs()

    def test_history_speaks_for_a_renamed_job_that_has_aged_out(self, hook, slurm):
        stage_id = hook.submit_stage("s", [Job(command="true", resources={"queue": "down"})], FAST)
        (job,) = slurm.live_jobs()
        slurm.run("scancel", job.id)
        wait_for(lambda: "CANCELLED" in slurm.run("sacct", "-nPoState", "-j", job.id))
        slurm.faults.rewrite("squeue", "2,$d", times=None)
        assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")]

    def test_arrays_can_be_turned_off(self, hook, slurm, make_hook):
        jobs = [Job(command="true", resources={"queue": "gpu"})] * 3
        assert "set arrays to false" in hook.run_stage("s", jobs, FAST).error_message
        assert make_hook(SlurmHook, slurm.connection(**QUICK, arrays=False)).run_stage("s", jobs, FAST).success


def test_script_keeps_its_name_and_comment_and_may_change_them(slurm, make_hook, tmp_path, trace):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK | {"grace_period": 0.5}))
    (tmp_path / "job.sh").write_text(
        '#!/bin/bash\n#SBATCH --job-name="dry -new run" --comment=mine -n 3\n'
        'squeue -hj "$SLURM_JOB_ID" -o "%j|%k"\n'
        f'scontrol update job="$SLURM_JOB_ID" comment=11:58:00 name=other\n{trace.count}\n{trace.wait}\n'
    )
    job = Job(script=tmp_path / "job.sh", resources={"tasks_per_node": 1})
    stage_id = hook.submit_stage("s", [job], {**FAST, "retry_max": 1, "retry_on": ["lost"]})
    wait_for(trace.runs)
    looks = len(slurm.faults.calls("squeue")) + 8
    wait_for(lambda: hook.check_stage_status(stage_id) and len(slurm.faults.calls("squeue")) > looks)
    trace.go()
    (status,) = finish(hook, stage_id).job_statuses
    assert (status.status, status.attempts, status.stdout) == ("completed", 1, "dry -new run|mine\n")


def test_another_job_under_our_id_is_neither_believed_nor_cancelled(make_hook, capfd):
    with SlurmRig() as slurm:
        hook = make_hook(SlurmHook, slurm.connection(**QUICK | {"grace_period": 1}))
        stage_id = hook.submit_stage("s", [Job(command="true", resources={"queue": "down"})], FAST)
        (ours,) = slurm.live_jobs()
        slurm.forget_jobs()
        assert slurm.run("sbatch", "--parsable", "--partition=down", "--wrap=true").strip() == ours.id

        assert not hook.cancel_stage(stage_id)

        assert f"No cancel was sent for {ours.id}" in "".join(capfd.readouterr())
        assert endings(finish(hook, stage_id)) == [("failed", "lost")]
        assert not slurm.faults.calls("scancel")
        assert len(slurm.live_jobs()) == 1


def test_reply_that_cannot_be_read_is_quoted_soon_and_the_jobs_are_left_alone(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK | {"grace_period": 0.2}))
    slurm.faults.rewrite("squeue", r"s/\|PENDING\|/|waiting|/", times=None)
    with pytest.raises(HpcError, match=r"cannot read.*\|waiting\|.*No job was cancelled"):
        hook.run_stage("s", [Job(command="true", resources={"queue": "down"})], FAST)
    assert len(slurm.live_jobs()) == 1
