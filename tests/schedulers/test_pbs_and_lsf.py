"""What PBS and LSF must both do beyond the contract."""

import os
import socket
import subprocess

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli import check
from airflow_hpc_provider._core.engine.state.store import FolderStore, load_ledger
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Ticket
from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.hooks.pbs import PbsHook
from tests.conftest import QUICK
from tests.contract.command_site import CommandSite
from tests.contract.suite import FAST, endings, finish, trail
from tests.rigs.waiting import wait_for
from tests.standins.lsf import LsfStandIn
from tests.standins.pbs import PbsStandIn


def on(*kinds):
    return pytest.mark.parametrize("kind", kinds)


both, each = on("pbs", "lsf"), on("pbs", "torque", "lsf")


@pytest.fixture
def cluster(kind):
    with LsfStandIn() if kind == "lsf" else PbsStandIn(torque=kind == "torque") as cluster:
        yield cluster


@pytest.fixture
def site(kind, cluster):
    return CommandSite(LsfHook, cluster) if kind == "lsf" else CommandSite(PbsHook, cluster, torque=kind == "torque")


@pytest.fixture
def hook(site, make_hook):
    return make_hook(site.hook_class, site.connection(**QUICK))


def look(hook):
    """What a poll sees of the hook's only stage."""
    (folder,) = filter(os.path.isdir, hook.state_dir.iterdir())
    return portal.run(hook._watcher.scheduler.poll([load_ledger(FolderStore(folder))]))[0]


@each
@pytest.mark.parametrize("remembered", [True, False], ids=["listed", "forgotten"])
def test_limits_and_evictions_are_told_apart_even_with_exit_code_0(kind, hook, cluster, trace, remembered):
    causes = {"memory": "out_of_memory", "timeout": "timeout"}
    if kind == "lsf" or (kind == "pbs" and remembered):
        causes["preempted"] = "preempted"
    stage_id = hook.submit_stage("s", [Job(command=f"trap 'exit 0' TERM; {trace.linger}")] * len(causes), FAST)
    wait_for(lambda: len(trace.runs()) == len(causes))
    hook._close()
    for job, cause in zip(cluster.jobs, causes, strict=True):
        cluster.evict(job, cause)
    cluster.wait_until_idle()
    if not remembered:
        cluster.forget()
        cluster.history = False
    result = finish(hook, stage_id)
    assert endings(result) == [("failed", reason) for reason in causes.values()]
    assert result.job_statuses[0].metrics.get("peak_memory_bytes") == (2 * 1024**2 if remembered else None)


@on("lsf")
def test_bhist_gives_the_ending_and_usage_of_a_job_that_bjobs_has_forgotten(hook, cluster):
    cluster.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, FAST)
    hook._close()
    cluster.evict("101[1]", "preempted")
    cluster.release()
    cluster.wait_until_idle()
    cluster.forget()
    result = finish(hook, stage_id)
    assert endings(result) == [("failed", "preempted"), ("completed", None)]
    assert [result.job_statuses[1].metrics[key] for key in ("cpu_seconds", "peak_memory_bytes")] == [65, 2 * 1024**2]


@both
def test_one_query_shows_renamed_waiting_and_suspended_jobs_through_banners(kind, hook, cluster, trace):
    cluster.arm("noise", times=None)
    cluster.slots = 2
    stage_id = hook.submit_stage("s", [Job(command=trace.wait)] * 3, FAST)
    hook._close()
    for job in cluster.jobs.values():
        job.name = "renamed"
    cluster.force_state("101[1]", "SSUSP" if kind == "lsf" else "S")
    cluster.force_state("101[2]", "Z")
    cluster.faults.reset()
    cluster.arm("noise", times=None)
    suspended, strange, waiting = look(hook).values()
    assert cluster.calls == {cluster.COMMANDS[1]: 1}
    assert (suspended.state, strange.state, waiting.state) == ("running", "unknown", "queued")
    assert "suspended" in suspended.note
    assert waiting.note == (
        "Not enough job slot(s): 4 hosts" if kind == "lsf" else "Insufficient amount of resource: ncpus"
    )
    for job in cluster.jobs:
        cluster.force_state(job, None)
    trace.go()
    assert finish(hook, stage_id).success
    assert len(cluster.submissions()) == 1


@each
def test_throttle_holds_across_arrays_that_are_split_at_the_sites_limit(hook, cluster, trace):
    cluster.max_array_size = 2
    command = f"echo +1 >> {trace.here}/load; sleep 0.2; echo -1 >> {trace.here}/load"
    stage_id = hook.submit_stage("s", [Job(command=command)] * 4, Policy(FAST, max_concurrent=1))
    assert list(cluster.jobs) == ["101[1]", "101[2]", "102[1]", "102[2]"]
    assert finish(hook, stage_id).success
    assert len(cluster.submissions()) == 2
    assert trace.lines("load") == ["+1", "-1"] * 4


@on("pbs")
def test_pbs_without_throttles_is_sent_jobs_as_slots_come_free(site, cluster, make_hook):
    cluster.knows_throttles = False
    hook = make_hook(PbsHook, site.connection(**QUICK, throttles=False))
    assert hook.run_stage("s", [Job(command="true")] * 3, Policy(FAST, max_concurrent=2)).success


@both
def test_a_full_queue_is_waited_for_and_an_unknown_one_is_explained(hook, cluster):
    cluster.cap(2)
    result = hook.run_stage("s", [Job(command="true")] * 3, FAST)
    assert [(job.status, job.attempts) for job in result.job_statuses] == [("completed", 1)] * 3
    result = hook.run_stage("s", [Job(command="true", resources={"queue": "gpuu"})], FAST)
    assert endings(result) == [("failed", "rejected")]
    assert f"one of: {cluster.queues[0]}, gpu" in result.error_message


SCRIPTS = {
    "pbs": "#PBS -N mine -l select=1:ncpus=2:mem=1gb\n#PBS -J 1-2\n#PBS -o logs/run.^array_index^\nAT=$PBS_ARRAY_INDEX",
    "torque": "#PBS -N mine -l nodes=1:ppn=2,mem=1gb\n#PBS -t 1-2\n#PBS -o logs/run\nAT=$PBS_ARRAYID",
    "lsf": '#BSUB -J "mine[1-2]" -n2\n#BSUB -o logs/run.%I -e logs/err.%I\nAT=$LSB_JOBINDEX',
}


@each
def test_script_keeps_its_name_array_and_logs(kind, hook, cluster, tmp_path):
    (tmp_path / "run.sh").write_text(
        f'#!/bin/bash\n{SCRIPTS[kind]}\necho "out $AT"; echo "err $AT" >&2; exit $((AT - 1))'
    )
    job = Job(script=tmp_path / "run.sh", working_dir=str(tmp_path / "a b"))
    (status,) = hook.run_stage("s", [job], FAST).job_statuses
    assert (status.status, status.reason, status.return_code) == ("failed", "exit_code", 1)
    assert status.stdout.endswith("out 2\n")
    assert status.stderr == "err 2\n"
    assert [job.name for job in cluster.jobs.values()] == ["mine", "mine"]
    assert (tmp_path / "a b/logs" / ("run-1" if kind == "torque" else "run.1")).read_text().endswith("out 1\n")


@each
def test_check_tries_the_scheduler_and_leaves_no_job(hook, cluster):
    findings = {each.name: each for each in check.diagnose(hook)}
    assert [each for each in findings.values() if each.status != "ok"] == []
    assert "gpu" in findings["queues"].detail
    assert "1000" in findings["limits"].detail
    assert (len(cluster.jobs), cluster.live_jobs()) == (1, [])
    assert "history" in findings


@on("pbs")
@pytest.mark.parametrize(
    ("release", "works"), [("PBSPro_13.1.0", False), ("14.1.2", False), ("18.1.1", True), ("2021.1.3", True)]
)
def test_a_pbs_that_would_list_a_table_is_sent_nothing(hook, cluster, release, works):
    cluster.release = release
    result = hook.run_stage("s", [Job(command="true")], FAST)
    assert (result.success, bool(cluster.jobs)) == (works, works)
    assert works or "18.1 or later" in result.error_message


@on("pbs", "torque")
def test_the_wrong_kind_of_pbs_is_named_and_sent_nothing(kind, site, cluster, make_hook):
    hook = make_hook(PbsHook, site.connection(**QUICK, torque=kind != "torque"))
    remedy = f"Set torque to {str(kind == 'torque').lower()}"
    assert remedy in hook.test_connection()[1]
    assert remedy in hook.run_stage("s", [Job(command="true")], FAST).error_message
    assert not cluster.jobs


@each
def test_jobs_wait_for_their_parents_but_not_for_forgotten_ones(kind, hook, cluster, trace):
    dialect = hook._watcher.scheduler._dialect

    def submit(command, count=1, **after):
        (folder := trace.folder / str(cluster.next_id)).mkdir()
        (folder / "launch.sh").write_text(f"#!/bin/bash\n{command}\n")
        submission = Submission(slots=set(range(count)), attempt=1, try_number=1, submitted_at=0)
        launch = Launch(Ticket(submission, str(folder), ""), Request(), Request(), "s", None, **after)
        subprocess.run(
            ["bash", "-c", f"{cluster.login_setup}\n{dialect.submit(launch).command}"], cwd=folder, check=True
        )

    def states(*ids):
        return [cluster.jobs[each].state for each in ids]

    submit("true")
    cluster.wait_until_idle()
    cluster.forget()
    submit(trace.wait)
    submit("true", 2, after=["101", "102"])
    submit("true", after=["101"])
    assert states("102", "103[1]", "103[2]") == ["running", "queued", "queued"]
    if kind == "lsf":
        submit(f'[ "$LSB_JOBINDEX" = 1 ] || {{ {trace.wait}; }}', 2)
        submit("true", 2, after_each=["105"])
        submit("true", after=["105[2]"])
        cluster.wait_until(lambda: cluster.jobs["106[1]"].succeeded)
        assert states("106[2]", "107") == ["queued", "queued"]
    trace.go()
    cluster.wait_until_idle()
    assert [job.id for job in cluster.jobs.values() if not job.succeeded] == []


@both
def test_example_runs_through_airflow(kind, site, cluster, airflow, run_example):
    run = run_example(f"example_{kind}", **{kind: site.connection(**QUICK)})
    assert airflow.xcom(run, "best") == "x3"
    assert "Pausing task as DEFERRED" in airflow.log(run, "sweep")
    assert [each["options"].get("-q") for each in cluster.submissions()] == [None, "gpu"]


@on("lsf")
def test_a_retry_prefers_the_other_hosts_among_those_that_the_user_allows(hook):
    options = [{}, {"m": "n1 n3"}, {"m": "n2"}, {"m": "n2+2 others"}]
    jobs = [Job(command="[ $HPC_ATTEMPT = 2 ]", resources={"options": each}) for each in options]
    result = hook.run_stage("s", jobs, {"poll_interval": 0.2, "retry_max": 1}, timeout=60)
    assert result.success
    assert list(map(trail, result.job_statuses)) == [["n1", "n2"], ["n1", "n3"], ["n2", "n2"], ["n2", "n2"]]


@on("pbs")
def test_a_job_does_not_take_the_login_nodes_name_for_its_own(hook):
    job = Job(command="echo $HOSTNAME", resources={"options": {"v": "HOSTNAME=login1"}})
    (ran,) = hook.run_stage("s", [job], FAST).job_statuses
    assert (ran.stdout, ran.nodes) == (f"{socket.gethostname()}\n", [socket.gethostname()])
