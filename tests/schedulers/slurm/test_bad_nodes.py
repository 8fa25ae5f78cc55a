"""Two real nodes, of which one fails jobs."""

import pytest

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import trail

POLICY = {"poll_interval": 0.5, "retry_max": 2}


@pytest.fixture
def hook(slurm, make_hook):
    return make_hook(SlurmHook, slurm.connection(**QUICK))


@pytest.fixture
def nodes(slurm):
    """The first is the one that Slurm fills first."""
    return sorted(set(slurm.run("sinfo", "-h", "-N", "-o", "%N").split()))


def failing_on(node, **resources):
    return {"command": f"[ $SLURMD_NODENAME != {node} ]", "resources": resources}


def test_retries_and_then_the_whole_stage_avoid_a_node_that_fails_jobs(hook, nodes):
    def propose(progress):
        return [failing_on(nodes[0])] * 4 if not progress.live and len(progress.params) < 8 else []

    jobs = hook.run_stage("s", propose=propose, policy=POLICY, timeout=90).job_statuses

    assert list(map(trail, jobs)) == [nodes] * 4 + [nodes[1:]] * 4


def test_a_job_that_has_no_other_node_runs_all_the_same_and_the_error_names_it(hook, nodes):
    jobs = [
        {"command": "false"},
        {"command": "false", "resources": {"nodes": 2}},
        {"command": "false", "resources": {"options": {"nodelist": nodes[1]}}},
        {"command": "false", "resources": {"options": {"exclude": nodes[0]}}},
        {"command": f"#SBATCH -x {nodes[0]}\nfalse"},
    ]

    result = hook.run_stage("s", jobs, POLICY, timeout=90)

    free, both, *bound = map(trail, result.job_statuses)
    assert {job.reason for job in result.job_statuses} == {"exit_code"}
    assert (sorted(free[:2]), len(free), both, bound) == (nodes, 3, nodes * 3, [nodes[1:] * 3] * 3)
    assert f"on {nodes[0]}, {nodes[1]}, attempt 3" in result.error_message


def test_a_retry_does_not_wait_for_a_node_that_is_out_of_service(hook, slurm, nodes, request):
    slurm.run("scontrol", "update", f"NodeName={nodes[1]}", "State=DRAIN", "Reason=test")
    request.addfinalizer(lambda: slurm.run("scontrol", "update", f"NodeName={nodes[1]}", "State=RESUME"))

    (job,) = hook.run_stage("s", [{"command": "[ $HPC_ATTEMPT = 2 ]"}], POLICY, timeout=60).job_statuses

    assert (job.status, trail(job)) == ("completed", nodes[:1] * 2)
