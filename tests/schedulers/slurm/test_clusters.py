"""Two real clusters that share a database: by --clusters, and then as a federation."""

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

pytestmark = pytest.mark.xdist_group("slurm_pair")

WHERE = 'echo "$SLURM_CLUSTER_NAME"'


@pytest.fixture(scope="module")
def pair():
    with SlurmRig(accounting=True) as home, SlurmRig(beside=home) as sibling:
        yield home, sibling


@pytest.fixture
def sibling(pair):
    return pair[1]


@pytest.fixture
def slurm(pair):
    yield pair[0]
    for rig in reversed(pair):
        rig.reset()


def looks(hook, slurm, stage_id, count):
    """The stage's counts after so many more queries."""
    goal = len(slurm.faults.calls("squeue")) + count
    wait_for(lambda: hook.check_stage_status(stage_id) and len(slurm.faults.calls("squeue")) >= goal)
    return hook.check_stage_status(stage_id).counts


@pytest.mark.parametrize("way", ["option", "directive", "variable", "connection"])
def test_job_on_another_cluster_is_found_followed_and_cancelled_there(slurm, sibling, make_hook, trace, way):
    extras = {"variable": {"login_setup": "export SBATCH_CLUSTERS=sibling"}, "connection": {"cluster": "sibling"}}
    hook = make_hook(SlurmHook, slurm.connection(**QUICK, **extras.get(way, {})))
    head = "#SBATCH -M sibling\n" if way == "directive" else ""
    resources = {"options": {"cluster": "sibling"}} if way == "option" else {}
    slurm.faults.lose_reply("sbatch")
    stage_id = hook.submit_stage(
        "s", [Job(command=head + text, resources=resources) for text in (trace.linger, WHERE)], FAST
    )
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"running": 1, "completed": 1})
    assert (len(sibling.live_jobs()), slurm.live_jobs()) == (1, [])
    assert hook.cancel_stage(stage_id)
    result = finish(hook, stage_id)
    assert endings(result) == [("cancelled", "cancelled"), ("completed", None)]
    assert (result.job_statuses[1].stdout, sibling.live_jobs()) == ("sibling\n", [])
    assert len(slurm.faults.calls("sbatch")) == (2 if way == "directive" else 1)


def test_one_stage_spans_clusters_under_one_ceiling(hook, slurm):
    jobs = [Job(command=WHERE, resources={"options": {"clusters": name}}) for name in (None, "sibling", "sibling")]
    result = hook.run_stage("s", jobs, Policy(FAST, max_concurrent=1))
    assert [job.stdout for job in result.job_statuses] == ["throwaway\n", "sibling\n", "sibling\n"]


def test_unknown_cluster_is_refused_and_harms_no_other_job(hook):
    jobs = [Job(command="true"), Job(command="true", resources={"options": {"clusters": "typo"}})]
    result = hook.run_stage("s", jobs, FAST)
    assert endings(result) == [("completed", None), ("failed", "rejected")]
    assert "typo" in result.error_message


class TestFederation:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def federated(cls, pair):
        home, sibling = pair
        sibling.federate()
        home.run("scontrol", "update", "NodeName=node[1-2]", "State=DRAIN", "Reason=full")

    def test_jobs_that_start_on_a_sibling_get_their_verdicts(self, hook, slurm, tmp_path):
        for name, text in {"good": WHERE, "bad": "exit 3"}.items():
            (tmp_path / f"{name}.sh").write_text(text)
        bad, good = hook.run_stage("s", [Job(script=tmp_path / "*.sh")], FAST).job_statuses
        assert (good.status, good.stdout, bad.reason, bad.return_code) == ("completed", "sibling\n", "exit_code", 3)

    def test_job_outlives_its_siblings_outage_and_is_cancelled_there(self, slurm, sibling, make_hook, trace):
        hook = make_hook(SlurmHook, slurm.connection(**QUICK | {"grace_period": 0.5}))
        stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
        wait_for(trace.runs)
        assert looks(hook, slurm, stage_id, 2) == {"running": 1}
        sibling.stop_controller()
        assert looks(hook, slurm, stage_id, 6) == {"running": 1}
        sibling.start_controller()
        assert hook.cancel_stage(stage_id)
        wait_for(lambda: not trace.survivors())
        assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")]
