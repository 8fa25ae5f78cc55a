"""What else a stage does, with its jobs packed. The Local scheduler runs the allocations."""

import itertools
import time
from datetime import datetime
from pathlib import Path

import pytest

from airflow_hpc_provider import Job, Resources, StopStage
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.contract.campaigns import TELL, by_name
from tests.contract.suite import finish
from tests.packing.conftest import connection
from tests.rigs.waiting import wait_for
from tests.scale.stages import ledger_of


def packed(cpus=4, **policy):
    return {"poll_interval": 0.3, "pack": Resources(cpus=cpus), **policy}


def test_chains_run_in_one_allocation_and_a_failure_stops_its_own(hook, trace, tmp_path):
    jobs = [Job(name="a0", command="echo 0 >n", working_dir=str(tmp_path / "elsewhere"))]
    for at in range(1, 6):
        source = {"job": f"a{at - 1}", "source": "n", "path": "before"}
        jobs.append(Job(name=f"a{at}", command="echo $(($(cat before) + 1)) | tee n", inputs=source))
    jobs += [Job(name="bad", command="true", outputs="never"), Job(name="orphan", command=trace.count, after="bad")]

    result = hook.run_stage("s", jobs, packed())

    assert list(by_name(result).values()) == [*["completed"] * 6, "missing_output", "upstream_failed"]
    assert (result.job_statuses[5].stdout, trace.runs()) == ("5\n", [])
    assert len({each.native_id for each in result.job_statuses[:7]}) == 1


def test_a_chain_is_queued_at_once_and_goes_on_in_order_after_a_retry(hook, tmp_path):
    log, mark = tmp_path / "log", tmp_path / "mark"
    jobs = [Job(name=f"j{n}", command=f"echo {n} >> {log}", after=[f"j{n - 1}"] if n else []) for n in range(60)]
    jobs[30] = Job(name="j30", command=f"[ -e {mark} ] || ! touch {mark} && echo 30 >> {log}", after=["j3", "j29"])

    stage_id = hook.submit_stage("s", jobs[::-1], packed(retry_max=1, retry_on=["exit_code"]))
    assert [len(each.slots) for each in ledger_of(hook, stage_id).submissions if each.queue] == [1, 59]

    result = finish(hook, stage_id)
    assert (result.success, log.read_text().split()) == (True, list(map(str, range(60))))
    assert {job.name: job.attempts for job in result.job_statuses if job.attempts != 1} == {"j30": 2}


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_no_job_starts_while_a_signal_may_mean_that_the_allocation_is_ending(hook, signal):
    jobs = [Job(name="hit", command=f"kill -{signal} $$"), Job(name="next", command="true")]

    hit, following = hook.run_stage("s", jobs, packed(1, max_allocations=1)).job_statuses

    pause = datetime.fromisoformat(following.metrics["start_time"]) - datetime.fromisoformat(hit.metrics["end_time"])
    assert (hit.status, following.status, following.native_id) == ("failed", "completed", hit.native_id)
    assert pause.total_seconds() > 0.9


def test_a_job_that_exits_with_0_just_before_its_allocation_is_told_to_end_has_not_completed(hook):
    """Slurm can signal the program of `program & wait` first, and the runner last."""
    tell_runner = 'setsid bash -c "while kill -0 $$; do sleep 0.01; done; sleep 0.01; kill -TERM $PPID" &>/dev/null &'

    (job,) = hook.run_stage("s", [Job(command=f"{tell_runner} sleep 1")], packed(1)).job_statuses

    assert (job.status, job.return_code) == ("failed", 0)
    assert "was cut off" in job.message


def test_a_job_that_exits_with_0_as_it_is_cancelled_has_not_completed(hook, trace):
    """The scheduler's signal can reach the job's program long before the runner, but never before our note."""
    until_noted = "until [ -s ../../../packs/queues/*/cancelled ]; do sleep 0.01; done"
    stage_id = hook.submit_stage("s", [Job(name="job", command=f"{trace.count}; {until_noted}")], packed(1))
    wait_for(trace.runs)

    assert hook.cancel_job(stage_id, "job")
    assert by_name(finish(hook, stage_id)) == {"job": "cancelled"}


def test_a_child_waits_for_parents_in_other_allocations_and_for_their_retries(hook, trace):
    parents = [Job(name=f"p{at}", command=f'sleep 0.3; [ "$HPC_ATTEMPT"{at} != 12 ]; {trace.count}') for at in range(6)]
    child = Job(name="child", command=f"wc -l <{trace.here}/runs", after=[each["name"] for each in parents])

    result = hook.run_stage("s", [*parents, child], packed(2, max_allocations=3, retry_max=1))

    *_, child = result.job_statuses
    assert (result.success, child.stdout, child.attempts) == (True, "6\n", 1)
    assert [each["return_code"] for each in result.job_statuses[2].history] == [1]


def test_propose_feeds_the_allocation_that_is_running(hook, trace):
    def propose(progress):
        if len(progress.ended) == 3:
            raise StopStage
        return [Job(command=TELL, params={"x": len(progress.ended)})]

    result = hook.run_stage("s", [Job(name="slow", command=trace.wait)], packed(), propose=propose)

    assert [each.objectives for each in result.job_statuses] == [None, {"x": 0}, {"x": 1}, {"x": 2}]
    assert len({each.native_id for each in result.job_statuses}) == 1


def test_slices_are_warned_and_go_on_in_their_folder(hook):
    command = 'trap "echo $HPC_SLICE >>state; exit 85" USR1; [ $HPC_SLICE = 2 ] || { sleep 60 & wait; }'
    job = Job(command=command, outputs="state", resources=Resources(walltime="31s"))

    (status,) = hook.run_stage("s", [job], packed(continue_on=85, warn_before="30s")).job_statuses

    assert (status.status, status.outputs, len(status.history)) == ("completed", {"state": "1\n"}, 1)


def test_max_concurrent_holds_across_allocations(hook, tmp_path):
    count = f'cd {tmp_path}; mkdir -p on; : >on/$$; ls on | wc -l >"$HPC_OBJECTIVES"; sleep 0.2; rm on/$$'

    result = hook.run_stage("s", [Job(command=count)] * 16, packed(max_allocations=2, max_concurrent=4))

    assert 2 <= max(each.objectives for each in result.job_statuses) <= 4


def test_fail_fast_and_timeout_sec_are_for_each_job(hook, trace):
    jobs = [Job(command="sleep 60"), *[Job(command=f"{trace.count}; sleep 0.5")] * 200]

    result = hook.run_stage("s", jobs, packed(2, timeout_sec=1, fail_fast=True))

    assert result.job_statuses[0].message == "ran for longer than policy.timeout_sec"
    assert result.job_statuses[-1].status == "cancelled"
    assert 0 < len(trace.runs()) < 100


def test_jobs_that_write_nothing_leave_no_files_and_logs_share_one(hook):
    result = hook.run_stage("s", [Job(command='echo "line $HPC_JOB_INDEX"')] * 600, packed(8))

    root = Path(result.results_location).parents[1]
    assert [each.stdout for each in result.job_statuses] == [f"line {at}\n" for at in range(600)]
    assert len(list(root.rglob("*"))) < 100
    (log,) = root.glob("packs/runs/*/0.log")
    assert "==> job_599, attempt 1, stdout <==\nline 599\n" in log.read_text()


def test_a_job_that_misbehaves_harms_no_other(hook):
    troubles = [
        "kill 0",
        'rm -rf "${PWD%/*}"; head -c 1000000 /dev/zero',
        'mkfifo "$HPC_OBJECTIVES"',
        "yes >&2 & echo left",
        "echo first; echo second >/dev/stdout",
    ]
    result = hook.run_stage(
        "s", [*(Job(command=each) for each in troubles), Job(command="sleep 1; echo fine")], packed(8)
    )

    assert [each.return_code for each in result.job_statuses] == [143, 0, 0, 0, 0, 0]
    assert [each.stdout for each in result.job_statuses[-2:]] == ["first\nsecond\n", "fine\n"]


def test_three_allocations_that_finish_nothing_fail_the_stage(make_hook, tmp_path, trace):
    hook = make_hook(LocalHook, connection(tmp_path, grace_period=0.5))
    jobs = [Job(command=f"{trace.count}; kill -KILL $PPID; sleep 60")] * 10

    result = hook.run_stage("s", jobs, packed(1))

    assert trace.runs() == ["job_0", "job_1", "job_2"]
    assert {each.reason for each in result.job_statuses} == {"node_failure"}
    assert "3 allocations in a row finished no job" in result.job_statuses[-1].message


@pytest.mark.parametrize(
    ("job", "policy", "words"),
    [
        ({"resources": {"cpus": 5}}, {}, "more cpus than policy.pack"),
        ({"resources": {"memory": "1G"}}, {}, "more memory than policy.pack"),
        ({"resources": {"gpus": 1}}, {}, "more gpus than policy.pack"),
        ({"resources": {"walltime": "2h"}}, {"pack": {"cpus": 1, "walltime": "1h"}}, "more walltime"),
        ({"resources": {"nodes": 2}}, {}, "more nodes than policy.pack"),
        ({"resources": {"tasks_per_node": 3, "cpus": 2}}, {}, "need 6 cpus on a node"),
        ({"resources": {"queue": "gpu"}}, {}, "resources.queue differs"),
        ({}, {"pack": {"memory": "1G"}}, "needs cpus"),
        ({}, {"pack": {"cpus": 1, "nodes": 2}}, "Raise max_allocations"),
        ({}, {"pack": {"cpus": 1, "gpus": 1}}, "policy.pack is invalid"),
        ({}, {"max_memory": "1G"}, "max_memory is more"),
        ({}, {"pack": None, "max_allocations": 2}, "is for packed jobs"),
    ],
)
def test_what_cannot_be_packed_is_refused_before_anything_is_sent(hook, tmp_path, job, policy, words):
    with pytest.raises(InvalidStage, match=words):
        hook.run_stage("s", [Job(command="true", **job)], packed(**policy))
    assert not (tmp_path / "work").exists()


def test_no_more_jobs_are_told_as_running_than_there_are_cores(hook):
    result = hook.run_stage("s", [Job(command="sleep 0.5")] * 12, {"poll_interval": 0.3, "pack": {"cpus": 4}})

    (events,) = Path(result.results_location).parents[1].glob("packs/runs/*/*.events")
    steps = ({"start": 1, "end": -1}.get(line.split()[0], 0) for line in events.read_text().splitlines())
    assert max(itertools.accumulate(steps)) == 4


def test_a_folder_is_named_only_if_it_is_there(hook):
    jobs = [Job(command="true"), Job(command="exit 3"), Job(command="echo 1 > left")]

    empty, failed, used = hook.run_stage("s", jobs, {"poll_interval": 0.3, "pack": {"cpus": 4}}).job_statuses

    assert (empty.work_dir, failed.work_dir, Path(used.work_dir, "left").read_text()) == (None, None, "1\n")


@pytest.mark.parametrize(("cpus", "allocations"), [(1, 1), (2, 2), (4, 4)])
def test_no_more_allocations_are_booked_than_max_concurrent_fills(hook, cpus, allocations):
    jobs = [Job(command="true", resources={"cpus": cpus})] * 40

    assert len(hook.plan("s", jobs, packed(max_allocations=4, max_concurrent=4))) == allocations


@pytest.mark.parametrize(("idle_timeout", "allocations"), [(3600, 1), (0, 3)])
def test_a_search_keeps_its_allocation_until_it_ends(hook, idle_timeout, allocations):
    def propose(progress):
        time.sleep(1)
        return [Job(command="true")] * (not progress.live and len(progress.ended) < 3)

    result = hook.run_stage("s", propose=propose, policy=packed(idle_timeout=idle_timeout), timeout=60)

    assert len({job.native_id for job in result.job_statuses}) == allocations
    assert not any(each.cancelling for each in ledger_of(hook, result.job_statuses[0].stage_id).submissions)


def test_an_allocation_waits_no_longer_than_idle_timeout(hook):
    def propose(progress):
        time.sleep(3 * (len(progress.ended) == 1))
        return [Job(command="true")] * (not progress.live and len(progress.ended) < 2)

    first, second = hook.run_stage("s", propose=propose, policy=packed(idle_timeout=1), timeout=60).job_statuses

    assert first.native_id != second.native_id
