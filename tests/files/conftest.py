import pytest

from airflow_hpc_provider.hooks.local import LocalHook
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
