"""Stages that are too large for Airflow. Most tests lower the size at which a stage counts as that."""

import itertools
from collections import Counter

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.engine.state import pages
from airflow_hpc_provider._core.engine.steps import settling, try_setup
from airflow_hpc_provider._core.engine.views import export
from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.contract.campaigns import TELL
from tests.contract.suite import finish
from tests.rigs.waiting import wait_for

PACKED = {"poll_interval": 0.3, "pack": {"cpus": 4}, "max_allocations": 2}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(sizes, "MOST_LISTED", 20)
    monkeypatch.setattr(sizes, "MOST_PACKED", 400)
    monkeypatch.setattr(try_setup, "_AT_ONCE", 70)
    monkeypatch.setattr(settling, "_AT_ONCE", 60)
    monkeypatch.setattr(pages, "_FULL", 80)
    monkeypatch.setattr(export, "_SORTED_AT_ONCE", 50)


@pytest.mark.usefixtures("small_limits")
def test_the_result_has_counts_and_first_failures_and_a_file_has_the_rest(hook, trace):
    def jobs():
        for x in range(300):
            yield Job(command=f"{trace.count}; {TELL}; echo {x}; exit {x % 2 * 3}", params={"x": x})
        yield Job(name="garbled", command='[ $HPC_ATTEMPT = 2 ] || echo "{" >"$HPC_OBJECTIVES"; : >out', outputs="out")
        yield Job(name="rare", command="true", outputs="never")

    result = hook.run_stage("s", jobs_from=jobs, policy={**PACKED, "retry_max": 1, "retry_on": "bad_output"})

    assert (result.success, result.counts, result.job_statuses) == (False, {"completed": 151, "failed": 151}, None)
    assert Counter(each.reason for each in result.failures) == {"exit_code": 99, "missing_output": 1}
    assert "151 of 302 (150 exit_code, 1 missing_output)" in result.error_message
    assert result.error_message.endswith("and 96 more")
    *numbered, garbled, rare = hook.iter_results(result.results_location)
    assert [(each.objectives, each.stdout) for each in numbered] == [({"x": x}, f"{x}\n") for x in range(300)]
    assert (garbled.status, garbled.attempts, garbled.outputs, rare.name) == ("completed", 2, {"out": ""}, "rare")
    assert len(trace.runs()) == len(set(trace.runs())) == 300
    assert not [file for file in hook.state_dir.rglob("*.json") if "job_299" in file.read_text()]


def test_another_hook_takes_up_a_stage_of_over_50_000(hook, trace):
    jobs = [Job(name="quick", command="echo hi"), *[Job(command=trace.linger)] * 50_000]
    stage_id = hook.submit_stage("s", jobs, PACKED)
    other = LocalHook(hook.conn_id, hook.state_dir)

    wait_for(lambda: other.check_stage_status(stage_id).counts == {"completed": 1, "running": 8, "queued": 49_992})
    status = other.check_stage_status(stage_id)
    assert (status.total_jobs, status.completed_jobs, status.job_statuses) == (50_001, 1, None)
    assert other.check_status(stage_id, "quick").stdout == "hi\n"
    other.add_jobs(stage_id, [Job(command="true", after="job_50000")])
    assert other.cancel_stage(stage_id)
    assert finish(other, stage_id).counts == {"completed": 1, "cancelled": 50_001}
    assert (len(trace.runs()), trace.survivors()) == (8, [])
    assert sum(file.stat().st_size for file in hook.state_dir.rglob("ledger.json")) < 5000


@pytest.mark.usefixtures("small_limits")
def test_dependencies_reach_across_the_whole_stage_and_cleanup_keeps_its_results(hook, tmp_path, trace):
    def jobs():
        yield Job(
            name="first", command=f"{trace.count}; cat n > $HPC_OBJECTIVES", inputs={"job": "last", "source": "n"}
        )
        yield from (Job(command="true") for _ in range(150))
        # Only reading its objectives shows that it must run again, and its child with it.
        yield Job(name="last", command='echo $HPC_ATTEMPT > n; [ $HPC_ATTEMPT = 2 ] || echo "{" > $HPC_OBJECTIVES')

    result = hook.run_stage("s", jobs_from=jobs, policy={**PACKED, "retry_max": 1, "cleanup": "on_success"})

    assert (result.success, result.counts, result.failures) == (True, {"completed": 152}, [])
    first, *_, last = hook.iter_results(result.results_location)
    assert (first.name, first.objectives, last.name, last.attempts) == ("first", 2, "last", 2)
    assert not list(tmp_path.glob("work/*/jobs"))


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("first", [10, 100])
def test_a_stage_of_any_size_gives_jobs_as_they_end_and_takes_more(hook, first):
    def told(numbers):
        return [Job(name=f"x{x}", command=TELL, params={"x": x}) for x in numbers]

    stage_id, seen = hook.submit_stage("s", told(range(first)), PACKED), []
    for job in hook.as_completed(stage_id):
        seen.append(job.objectives["x"])
        if job.name == "x3":
            hook.add_jobs(stage_id, told(range(first, 200)))

    other = LocalHook(hook.conn_id, hook.state_dir)
    result = finish(other, stage_id)
    assert sorted(seen) == [job.objectives["x"] for job in other.iter_results(result.results_location)] == [*range(200)]
    assert [job.objectives["x"] for job in other.as_completed(stage_id)] == seen


def test_a_small_stage_from_a_function_has_the_usual_result(hook):
    result = hook.run_stage("s", jobs_from=lambda: (Job(command="true") for _ in range(3)), policy=PACKED)

    assert len(result.job_statuses) == 3
    assert result.model_dump().keys().isdisjoint(["failures", "counts"])
    assert list(hook.iter_results(result.results_location)) == result.job_statuses


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("jobs", "policy", "words"),
    [
        (lambda: itertools.repeat(Job(command="true")), {}, "at most 400 jobs"),
        (lambda: (Job(name=f"j{x % 100}", command="true") for x in range(101)), {}, "'j0' is used 2 times"),
        (lambda: [*[Job(command="true")] * 30, Job(command="true", after="job_99")], {}, "no job of that name"),
        (lambda: Job(command="true"), {}, "yields jobs"),
    ],
)
def test_mistakes_are_refused_before_anything_is_sent(hook, tmp_path, jobs, policy, words):
    with pytest.raises(InvalidStage, match=words):
        hook.run_stage("s", jobs_from=jobs, policy={**PACKED, **policy})
    assert not (tmp_path / "work").exists()


def test_endless_jobs_without_packing_are_refused(hook):
    with pytest.raises(InvalidStage, match="With policy.pack and a shared folder"):  # noqa: RUF043
        hook.run_stage("s", jobs_from=lambda: itertools.repeat(Job(command="true")))


def test_a_file_that_holds_no_results_is_named(hook, tmp_path):
    (tmp_path / "other").write_text("text")
    with pytest.raises(HpcError, match="other holds no results"):
        list(hook.iter_results(str(tmp_path / "other")))
    with pytest.raises(HpcError, match="absent cannot be read"):
        list(hook.iter_results(str(tmp_path / "absent")))


@pytest.mark.parametrize("policy", [PACKED, {"poll_interval": 0.3}], ids=["packed", "plain"])
def test_objectives_for_which_xcom_has_no_room_are_whole_at_the_results_location(hook, policy, monkeypatch):
    monkeypatch.setattr(budget, "OBJECTIVES_IN_ALL", 1000)
    monkeypatch.setattr(export, "_FETCHED_AT_ONCE", 700)
    values = [{"text": str(x) * 400} for x in range(6)]

    result = hook.run_stage("s", [Job(command=TELL, params=each) for each in values], policy)

    assert sum("location" in job.objectives for job in result.job_statuses) == 4
    whole = list(hook.iter_results(result.results_location))
    assert [(job.objectives, job.message) for job in whole] == [(each, None) for each in values]
