"""However a stage is run and awaited, its verdicts, values and counts are the same."""

from collections import Counter

import pytest

from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider.exceptions import StageFailed
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.models.results import JobStatus
from airflow_hpc_provider.operators.local import LocalOperator
from tests.compatibility.task import StateStore, context
from tests.contract.suite import FAST, finish
from tests.rigs.waiting import wait_for


def telling(text):
    return {"command": f"printf %s '{text}' > $HPC_OBJECTIVES"}


JOBS = {
    **{f"big{size}": telling(f'"{"x" * size}"') for size in (4000, 4001, 4002)},
    "big and broken": telling("[" + "1," * 3000),
    "broken": telling("{not json"),
    "small": telling("7"),
    "code": {"command": "exit 3"},
    "silent": {"command": "true", "outputs": "never"},
    "slow": {"command": "sleep 1"},
    "child": {"command": "true", "after": ["slow", "code"]},
}
VERDICTS = {
    **dict.fromkeys(["big4000", "big4001", "big4002", "small", "slow"], "completed"),
    **dict.fromkeys(["big and broken", "broken"], "bad_output"),
    **{"code": "exit_code", "silent": "missing_output", "child": "upstream_failed"},
}


def by_run_stage(hook, jobs, policy):
    return hook.run_stage("s", jobs, policy).job_statuses


def by_as_completed(hook, jobs, policy):
    stage_id = hook.submit_stage("s", jobs, policy)
    assert {job.name: job.reason or job.status for job in hook.as_completed(stage_id)} == VERDICTS
    return hook.get_stage_results(stage_id).job_statuses


def by_checking(hook, jobs, policy):
    stage_id = hook.submit_stage("s", jobs, policy)

    def is_over():
        status = hook.check_stage_status(stage_id)
        ended = [job for job in status.job_statuses if job.status not in ("queued", "running", "unknown")]
        assert {job.name: job.reason or job.status for job in ended}.items() <= VERDICTS.items()
        return status.status == "failed"

    wait_for(is_over)
    return finish(hook, stage_id).job_statuses


def by_a_task(hook, jobs, policy):
    operator, pushed = LocalOperator(task_id="t", conn_id=hook.conn_id, jobs=jobs, policy=policy, deferrable=False), {}
    given = context(operator, StateStore())
    given["ti"].xcom_push = pushed.__setitem__
    with pytest.raises(StageFailed):
        operator.execute(given)
    statuses = [JobStatus(**job) for job in pushed["return_value"]["job_statuses"]]
    assert pushed["stage_status"]["counts"] == Counter(job.status for job in statuses)
    return statuses


@pytest.mark.parametrize("pack", [None, {"cpus": 4}], ids=["plain", "packed"])
@pytest.mark.parametrize("way", [by_run_stage, by_as_completed, by_checking, by_a_task])
def test_all_ways_of_waiting_agree(make_hook, tmp_path, monkeypatch, way, pack):
    monkeypatch.setattr(budget, "OBJECTIVES_IN_ALL", 9000)
    extra = {"work_dir": str(tmp_path / "w"), "cpus": 8, "min_poll_interval": 0.2, "grace_period": 1}
    hook = make_hook(LocalHook, {"conn_type": "local", "extra": extra})

    found = way(hook, [{"name": name, **job} for name, job in JOBS.items()], FAST | {"pack": pack})

    jobs = {job.name: job for job in found}
    assert {name: job.reason or job.status for name, job in jobs.items()} == VERDICTS
    assert [jobs[name].objectives for name in ("small", "big4000", "big4001")] == [7, "x" * 4000, "x" * 4001]
    assert (jobs["big4002"].objectives["size"], "given by its location" in jobs["big4002"].message) == (4004, True)
    assert jobs["child"].message == "comes after 'code', which did not complete"
