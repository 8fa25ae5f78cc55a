import itertools

import pytest

from airflow_hpc_provider.exceptions import StageFailed
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.operators.local import LocalOperator
from tests.compatibility.task import StateStore, context
from tests.contract.suite import FAST


@pytest.fixture
def hook(make_hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extra = {"work_dir": str(tmp_path / "w"), "cpus": 8, "min_poll_interval": 0.1, "grace_period": 0.5}
    return make_hook(LocalHook, {"conn_type": "local", "extra": extra})


@pytest.fixture(params=["plain", "packed"])
def policy(request):
    """The wrapper and the runner must do the same."""
    return {**FAST, "poll_interval": 0.2} | ({"pack": {"cpus": 4}} if request.param == "packed" else {})


@pytest.fixture
def run(hook, policy):
    """`run(a={...}, b={...})` gives each job's status by name."""

    def run(rules=(), stage="s", **jobs):
        result = hook.run_stage(stage, [{"name": name, **job} for name, job in jobs.items()], policy | dict(rules))
        return {job.name: job for job in result.job_statuses}

    return run


@pytest.fixture
def again(hook, policy):
    """Runs a task: each time in a new run, or with `retry` as the last run's next try."""
    numbers, state = itertools.count(), {}

    def again(jobs, retry=False, task="t", reuse="any_run"):
        if not retry:
            state.update(store=StateStore(), run=f"run{next(numbers)}", tries=itertools.count(1))
        operator = LocalOperator(
            task_id=task, conn_id=hook.conn_id, jobs=jobs, policy=policy, reuse_completed=reuse, deferrable=False
        )
        given = context(operator, state["store"], next(state["tries"]))
        given["ti"].run_id = state["run"]
        try:
            result = operator.execute(given)
        except StageFailed as error:
            result = error.result.model_dump()
        return {job["name"]: job for job in result["job_statuses"]}

    return again
