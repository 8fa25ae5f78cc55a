"""Real preemption and real node failures."""

import pytest

from airflow_hpc_provider import Job, Policy
from tests.contract.suite import FAST, endings, finish
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

pytestmark = pytest.mark.xdist_group("slurm_disrupted")

CONFIG = [
    "PreemptType=preempt/partition_prio",
    "PreemptMode=CANCEL",
    "SlurmdTimeout=6",
    "PartitionName=scavenger Nodes=node1 PriorityTier=1 PreemptMode=CANCEL",
    "PartitionName=patient Nodes=node1 PriorityTier=1 PreemptMode=REQUEUE",
    "PartitionName=urgent Nodes=node1 PriorityTier=9 PreemptMode=OFF",
]


@pytest.fixture(scope="module")
def site():
    with SlurmRig(config=CONFIG) as rig:
        yield rig


@pytest.fixture
def slurm(site):
    yield site
    site.reset()


def preempt(slurm):
    slurm.run("sbatch", "--wait", "--partition=urgent", "--cpus-per-task=64", "-o/dev/null", "--wrap=sleep 1")


def test_preempted_job_is_no_success_though_it_exits_zero(hook, slurm, trace):
    job = Job(command=f"trap 'exit 0' TERM; {trace.linger}", resources={"queue": "scavenger"})
    stage_id = hook.submit_stage("s", [job], FAST)
    wait_for(trace.runs)
    preempt(slurm)
    assert endings(finish(hook, stage_id)) == [("failed", "preempted")]


def test_job_that_preemption_requeues_is_followed_and_spends_no_retry(hook, slurm, trace):
    command = f'if [ -z "${{SLURM_RESTART_COUNT:-}}" ]; then echo first; {trace.linger}; else echo second; fi'
    stage_id = hook.submit_stage("s", [Job(command=command, resources={"queue": "patient"})], FAST)
    wait_for(trace.runs)
    preempt(slurm)
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1})
    slurm.run("scontrol", "update", f"JobId={hook.check_status(stage_id, 'job_0').native_id}", "StartTime=now")
    (job,) = finish(hook, stage_id).job_statuses
    assert (job.status, job.attempts, job.stdout) == ("completed", 1, "first\nsecond\n")


def test_preempted_allocation_fails_the_job_that_it_was_running_and_no_other(hook, slurm, trace):
    # Were it to exit before the runner has had its own signal, the next job would start, and be preempted too.
    checkpointing = Job(command=f"trap 'sleep 1; exit 0' TERM; {trace.linger}; sleep 1")
    jobs = [Job(command=trace.count), checkpointing, Job(command=trace.count)]
    stage_id = hook.submit_stage("s", jobs, Policy(FAST, pack={"cpus": 1, "queue": "scavenger"}))
    wait_for(lambda: len(trace.runs()) == 2)
    preempt(slurm)
    assert endings(finish(hook, stage_id)) == [("completed", None), ("failed", "preempted"), ("completed", None)]
    assert (trace.runs(), trace.survivors()) == (["job_0", "job_1", "job_2"], [])


def test_job_whose_node_dies_is_retried_on_the_other(hook, slurm, trace):
    command = f'echo "$SLURMD_NODENAME"; [ "$HPC_ATTEMPT" = 2 ] || {{ {trace.linger}; }}'
    job = Job(command=command, resources={"options": {"no-requeue": True}})
    policy = Policy(FAST, retry_max=1, retry_on=["node_failure"])
    stages = [
        hook.submit_stage("plain", [job], policy),
        hook.submit_stage("packed", [job], Policy(policy, pack={"cpus": 1, **job["resources"]})),
    ]
    wait_for(lambda: len(trace.runs()) == 2)
    (node,) = set(slurm.run("squeue", "-ho%N").split())
    slurm.kill_node(node)
    for stage_id in stages:
        (status,) = finish(hook, stage_id).job_statuses
        assert (status.status, [each["reason"] for each in status.history]) == ("completed", ["node_failure"])
        assert {node, status.stdout.strip()} == {"node1", "node2"}
