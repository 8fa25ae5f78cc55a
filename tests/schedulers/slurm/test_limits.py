"""A real Slurm's caps on submitted jobs, its limits on arrays, and what sites forbid."""

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.rigs.waiting import wait_for

FORBIDDEN = "scontrol: this command is disabled at this site"


@pytest.fixture
def rig(accounted_slurm):
    return accounted_slurm


@pytest.fixture
def hook(rig, make_hook):
    return make_hook(SlurmHook, rig.connection(**QUICK))


def park(rig, count):
    """Jobs of the user's that are none of ours, and stay queued."""
    return rig.run("sbatch", "--parsable", "-pdown", f"--array=1-{count}", "-o/dev/null", "--wrap=true").strip()


def array_script(tmp_path, indexes):
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -a {indexes}\ntrue\n")
    return Job(script=tmp_path / "job.sh")


@pytest.mark.parametrize("on", ["association", "qos", "group", "hidden"])
def test_queue_is_filled_to_the_cap_beside_the_users_other_jobs(hook, rig, trace, on):
    rig.cap_submissions(9, "association" if on == "hidden" else on)
    if on == "hidden":
        rig.faults.fail("scontrol", "Access/permission denied", matching="assoc_mgr", times=None)
    park(rig, 2)
    # Refills must not wait for this interval, which is longer than the test's patience.
    stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")] * 20, {"poll_interval": 600})
    assert len(rig.live_jobs()) == 9
    assert len(rig.faults.calls("sbatch")) <= (6 if on == "hidden" else 3)
    trace.go()
    result = finish(hook, stage_id)
    assert [(job.status, job.attempts) for job in result.job_statuses] == [("completed", 1)] * 20
    assert len(trace.runs()) == 20


def test_a_queue_filled_by_other_jobs_is_waited_for(hook, rig):
    rig.cap_submissions(1)
    other = park(rig, 1)
    stage_id = hook.submit_stage("s", [Job(command="true")], {"poll_interval": 0.2})
    wait_for(lambda: hook.check_stage_status(stage_id) and len(rig.faults.calls("sbatch")) > 3)
    assert hook.check_stage_status(stage_id).counts == {"queued": 1}
    rig.run("scancel", other)
    assert finish(hook, stage_id).success


@pytest.mark.parametrize(
    ("on", "named"), [("association", "MaxSubmitJobs of account"), ("group", "GrpSubmitJobs of account science")]
)
def test_a_cap_of_zero_fails_at_once_and_is_named(hook, rig, on, named):
    park(rig, 1)
    rig.cap_submissions(0, on)
    with pytest.raises(InvalidStage, match=f"{named}.* is 0.*cannot clear"):
        hook.submit_stage("s", [Job(command="true")] * 40)
    assert len(rig.faults.calls("sbatch")) == 2


def test_a_hidden_cap_that_an_empty_queue_meets_fails_at_once(hook, rig):
    rig.cap_submissions(0)
    rig.faults.fail("scontrol", "Access/permission denied", matching="assoc_mgr", times=None)
    with pytest.raises(InvalidStage, match=r"cannot clear.*AssocMaxSubmitJobLimit"):
        hook.submit_stage("s", [Job(command="true")] * 40)
    assert len(rig.faults.calls("sbatch")) <= 7


@pytest.mark.parametrize(("indexes", "named"), [("0-5000", "(MaxArraySize): indexes up to 1000"), ("1-20", "is 5")])
def test_scripts_array_that_can_never_fit_is_refused_at_once(hook, rig, tmp_path, indexes, named):
    park(rig, 1)
    if indexes == "1-20":
        rig.cap_submissions(5)
    result = hook.run_stage("s", [array_script(tmp_path, indexes)], FAST)
    assert endings(result) == [("failed", "rejected")]
    assert named in result.error_message


def test_full_job_table_is_waited_for(hook, rig):
    full = rig.faults.fail("sbatch", "sbatch: error: Batch job submission failed: MaxJobCount limit reached")
    assert hook.run_stage("s", [Job(command="true")], FAST).success
    assert full.fired


def test_max_submitted_counts_the_users_other_jobs_and_is_never_exceeded(rig, make_hook, trace):
    hook = make_hook(SlurmHook, rig.connection(**QUICK, max_submitted=5))
    park(rig, 2)
    stage_id = hook.submit_stage("s", [Job(command=trace.wait)] * 7, FAST)
    assert (len(rig.live_jobs()), len(rig.faults.calls("sbatch"))) == (5, 1)
    trace.go()
    assert finish(hook, stage_id).success
    sizes = [word for call in rig.faults.calls("sbatch") for word in call.args if word.startswith("--array")]
    assert set(sizes) <= {"--array=1-3", "--array=1-2"}


def test_arrays_shrink_to_a_limit_that_the_site_does_not_show(hook, rig):
    rig.faults.fail("scontrol", FORBIDDEN, times=None)
    rig.faults.fail("sbatch", "sbatch: error: Invalid job array specification", matching="--array=1-6", times=None)
    result = hook.run_stage("s", [Job(command="true")] * 6, FAST)
    assert [(job.status, job.attempts) for job in result.job_statuses] == [("completed", 1)] * 6
    assert len(rig.faults.calls("sbatch")) == 3


def test_max_concurrent_holds_where_scontrol_is_forbidden(hook, rig, trace):
    refused = rig.faults.fail("scontrol", FORBIDDEN, times=None)
    command = f"echo +1 >> {trace.here}/load; {trace.count}; sleep 0.5; echo -1 >> {trace.here}/load"
    jobs = [Job(command=command, resources={"cpus": 1 + index // 3}) for index in range(7)]
    result = hook.run_stage("s", jobs, Policy(FAST, max_concurrent=2, fail_fast=True))
    assert [(job.status, job.attempts) for job in result.job_statuses] == [("completed", 1)] * 7
    steps = list(map(int, trace.lines("load")))
    assert (len(trace.runs()), refused.fired) == (7, 2)
    assert max(sum(steps[:end]) for end in range(15)) <= 2
