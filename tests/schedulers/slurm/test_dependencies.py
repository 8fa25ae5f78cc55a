"""Jobs that wait for each other in Slurm's own queue."""

import itertools

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.rigs.waiting import wait_for


@pytest.fixture
def hook(make_hook, slurm):
    return make_hook(SlurmHook, slurm.connection(**QUICK))


def chains(trace, count, first="true"):
    return [
        Job(
            name=f"{step}{n}",
            command=f"{trace.count}; {first if step == 'a' else 'true'}",
            after=after and f"{after}{n}",
        )
        for n in range(count)
        for step, after in (("a", None), ("b", "a"), ("c", "b"))
    ]


def test_chains_are_three_arrays_that_finish_with_nobody_watching_though_a_reply_is_lost(hook, slurm, trace):
    slurm.faults.lose_reply("sbatch", times=2)
    stage_id = hook.submit_stage("s", chains(trace, 3), FAST)
    hook._close()
    wait_for(lambda: not slurm.live_jobs())
    assert len(slurm.faults.calls("sbatch")) == 3
    runs = trace.lines("runs")
    assert [[name[0] for name in runs if name[1] == str(n)] for n in range(3)] == [["a", "b", "c"]] * 3
    assert finish(hook, stage_id).success


def test_a_parent_is_retried_while_its_children_are_queued(hook, slurm, trace):
    flaky = '[ "$HPC_JOB_NAME$HPC_ATTEMPT" != a11 ]'
    result = hook.run_stage("s", chains(trace, 2, flaky), {**FAST, "retry_max": 1})
    assert (result.success, [job.attempts for job in result.job_statuses]) == (True, [1, 1, 1, 2, 1, 1])
    assert trace.runs() == ["a0", "a1", "a1", "b0", "b1", "c0", "c1"]


def test_nothing_is_left_waiting_when_a_parent_fails_and_nobody_watches(hook, slurm, trace):
    stage_id = hook.submit_stage("s", chains(trace, 2, "exit 1"), FAST)
    hook._close()
    wait_for(lambda: not slurm.live_jobs())
    assert [job.reason for job in finish(hook, stage_id).job_statuses] == ["exit_code", *["upstream_failed"] * 2] * 2


def test_a_child_that_slurm_gives_up_wrongly_is_sent_again(hook, slurm, trace):
    stage_id = hook.submit_stage("s", [Job(name="a", command=trace.wait), Job(command=trace.count, after="a")], FAST)
    child = hook.check_status(stage_id, "job_1").native_id
    other = slurm.run("sbatch", "--parsable", "--hold", "--wrap=true").strip()
    slurm.run("scontrol", "update", f"JobId={child}", f"Dependency=afterok:{other}")
    slurm.run("scancel", other)
    wait_for(lambda: len(slurm.live_jobs()) == 1)
    trace.go()
    result = finish(hook, stage_id)
    assert (result.success, result.job_statuses[1].attempts, trace.runs()) == (True, 1, ["job_1"])


def test_max_concurrent_holds_across_the_steps(hook, trace):
    command = f"echo + >> {trace.here}/load; sleep 0.3; echo - >> {trace.here}/load"
    jobs = [{**job, "command": command} for job in chains(trace, 3)]
    assert hook.run_stage("s", jobs, {**FAST, "max_concurrent": 2}).success
    assert max(itertools.accumulate(1 if line == "+" else -1 for line in trace.lines("load"))) <= 2


def test_scripts_keep_their_own_arrays_and_dependencies(hook, slurm, trace):
    jobs = [
        Job(name="a", command=f"#SBATCH --array=1-2\n{trace.count}"),
        Job(name="b", command=trace.count, after="a"),
        Job(name="c", command=f"#SBATCH --dependency=singleton\n{trace.count}", after="b"),
    ]
    assert hook.run_stage("s", jobs, FAST).success
    assert trace.lines("runs") == ["a", "a", "b", "c"]
    assert ["afterok" in str(call) for call in slurm.faults.calls("sbatch")] == [False, True, False]
