"""Stages that are too large for Airflow. Most tests lower the size at which a stage counts as that."""

import itertools
from collections import Counter

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.engine.large import large_manifest, large_results
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.contract.campaigns import TELL
from tests.contract.suite import finish
from tests.rigs.waiting import wait_for

PACKED = {"poll_interval": 0.3, "pack": {"cpus": 4}, "max_allocations": 2}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(large_manifest, "MAX_JOBS", 20)
    monkeypatch.setattr(large_manifest, "MAX_PACKED_JOBS", 400)
    monkeypatch.setattr(large_manifest, "_AT_ONCE", 70)
    monkeypatch.setattr(large_results, "_AT_ONCE", 60)


@pytest.mark.usefixtures("small_limits")
def test_the_result_has_counts_and_first_failures_and_a_file_has_the_rest(hook, trace):
    def jobs():
        for x in range(300):
            yield Job(command=f"{trace.count}; {TELL}; echo {x}; exit {x % 2 * 3}", params={"x": x})
        yield Job(name="garbled", command='[ $HPC_ATTEMPT = 2 ] || echo "{" >"$HPC_OBJECTIVES"; : >out', outputs="out")
        yield Job(name="rare", command="true", outputs="never")

    result = hook.run_stage("s", jobs_from=jobs, policy={**PACKED, "retry_max": 1, "retry_on": "bad_output"})

    assert (result.success, result.counts, result.artifacts) == (False, {"completed": 151, "failed": 151}, {})
    assert Counter(each.reason for each in result.job_statuses) == {"exit_code": 99, "missing_output": 1}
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

    wait_for(lambda: other.check_stage_status(stage_id).counts.get("running") == 8)
    status = other.check_stage_status(stage_id)
    assert (status.total_jobs, status.completed_jobs, status.job_statuses) == (50_001, 1, None)
    assert other.check_status(stage_id, "quick").stdout == "hi\n"
    with pytest.raises(InvalidStage, match="takes no more"):
        other.add_jobs(stage_id, [Job(command="true")])
    assert other.cancel_stage(stage_id)
    assert finish(other, stage_id).counts == {"completed": 1, "cancelled": 50_000}
    assert (len(trace.runs()), trace.survivors()) == (8, [])
    assert sum(file.stat().st_size for file in hook.state_dir.rglob("ledger.json")) < 5000


def test_a_small_stage_from_a_function_has_the_usual_result(hook):
    result = hook.run_stage("s", jobs_from=lambda: (Job(command="true") for _ in range(3)), policy=PACKED)

    assert len(result.job_statuses) == 3
    assert result.model_dump().keys() == {"stage_name", "success", "error_message", "artifacts", "job_statuses"}


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("jobs", "policy", "words"),
    [
        (lambda: itertools.repeat(Job(command="true")), {}, "at most 400 jobs"),
        (lambda: (Job(name=f"j{x % 100}", command="true") for x in range(101)), {}, "'j0' is used more than once"),
        (lambda: [*[Job(command="true")] * 30, Job(command="true", after="job_0")], {}, "comes after another"),
        (lambda: [Job(command="true")] * 30, {"cleanup": "on_success"}, "neither cleanup nor propose"),
        (lambda: Job(command="true"), {}, "yields jobs"),
    ],
)
def test_mistakes_are_refused_before_anything_is_sent(hook, tmp_path, jobs, policy, words):
    with pytest.raises(InvalidStage, match=words):
        hook.run_stage("s", jobs_from=jobs, policy={**PACKED, **policy})
    assert not (tmp_path / "work").exists()


def test_endless_jobs_without_packing_are_refused(hook):
    with pytest.raises(InvalidStage, match="With policy.pack and jobs_from"):  # noqa: RUF043
        hook.run_stage("s", jobs_from=lambda: itertools.repeat(Job(command="true")))


def test_a_file_that_holds_no_results_is_named(hook, tmp_path):
    (tmp_path / "other").write_text("text")
    with pytest.raises(HpcError, match="other holds no results"):
        list(hook.iter_results(str(tmp_path / "other")))
    with pytest.raises(HpcError, match="absent cannot be read"):
        list(hook.iter_results(str(tmp_path / "absent")))
