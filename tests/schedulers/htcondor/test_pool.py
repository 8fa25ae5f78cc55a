"""What is HTCondor's own, against the real thing."""

import contextlib
import os

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._airflow.cli import check
from airflow_hpc_provider._core.schedulers.htcondor import dialect
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.htcondor import HTCondorHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, Trace, endings, finish, trail
from tests.contract.unprivileged import why_it_waits
from tests.rigs.waiting import wait_for


@pytest.fixture
def hook(htcondor, make_hook):
    return make_hook(HTCondorHook, htcondor.connection(**QUICK, login_shell=True, work_dir="~/odd $(dir), it's"))


@pytest.fixture
def parcels(htcondor, make_hook):
    return make_hook(HTCondorHook, htcondor.connection(**QUICK, shared_folder=False))


@pytest.fixture
def trace(htcondor):
    return Trace(htcondor.scratch() / "trace")


@contextlib.contextmanager
def configured(rig, **values):
    def load(text):
        rig.run("tee", "condor_config", stdin=text)
        rig.run("condor_reconfig", "-schedd")
        wait_for(lambda: rig.run("condor_config_val", "-schedd", *values) == rig.run("condor_config_val", *values))

    before = rig.run("cat", "condor_config")
    load(before + "".join(f"{key} = {value}\n" for key, value in values.items()))
    try:
        yield
    finally:
        load(before)


def test_held_jobs_end_each_for_its_reason_and_leave_the_queue(hook, htcondor):
    eat = "python3 -c 'import time; x = b\"x\" * 300_000_000; time.sleep(300)'"
    jobs = [
        Job(command=eat, resources={"memory": "100MB"}),
        Job(command="sleep 300", resources={"walltime": "2s"}),
        Job(command="sleep 300", resources={"options": {"periodic_hold": True, "periodic_hold_reason": '"no quota"'}}),
        Job(command="echo $OMP_NUM_THREADS", resources={"cpus": 2, "account": "lab"}),
    ]
    memory, time, other, good = hook.run_stage("s", jobs, FAST).job_statuses
    assert (memory.reason, time.reason, good.stdout) == ("out_of_memory", "timeout", "2\n")
    assert memory.metrics["peak_memory_bytes"] > 100 * 1024**2
    assert (other.status, other.message) == ("failed", "HTCondor put it on hold: no quota")
    assert htcondor.run("condor_history", good.native_id, "-af", "AcctGroup") == "lab\n"
    assert not htcondor.live_jobs()


def test_job_that_is_held_by_hand_or_evicted_is_explained_and_followed(hook, htcondor, trace):
    stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
    wait_for(trace.runs)
    htcondor.run("condor_qedit", "-constraint", "true", "JobBatchName", '"renamed"')
    htcondor.run("condor_hold", "-all", "-reason", "ask the admin")
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1})
    assert "ask the admin" in why_it_waits(hook, stage_id)
    htcondor.run("condor_release", "-all")
    wait_for(lambda: len(trace.runs()) == 2)
    htcondor.run("condor_qedit", "-constraint", "true", "Requirements", "false")
    htcondor.run("condor_vacate_job", "-all")
    wait_for(lambda: "evicted" in why_it_waits(hook, stage_id))
    trace.go()
    htcondor.run("condor_qedit", "-constraint", "true", "Requirements", "true")
    assert endings(finish(hook, stage_id)) == [("completed", None)]


def test_parcel_holds_only_its_own_inputs_and_runs_outside_the_stage_folder(parcels, htcondor):
    command = 'cat in; [[ $PWD = "$_CONDOR_SCRATCH_DIR"/* ]]; ls "$_CONDOR_SCRATCH_DIR"/revisions/*/blobs | wc -l'
    jobs = [Job(command=command, inputs=[{"text": text, "path": "in"}] * 2) for text in "ab"]
    result = parcels.run_stage("s", jobs, FAST)
    assert [job.stdout for job in result.job_statuses] == ["a1\n", "b1\n"], result.error_message
    with pytest.raises(InvalidStage, match="working_dir"):
        parcels.run_stage("s", [Job(command="true", working_dir="here")])


def test_a_parcel_has_the_pieces_of_its_inputs_also_from_the_cache(parcels, tmp_path):
    (tmp_path / "in").mkdir()
    for name, size in (("large", 5 * 2**20), ("medium", 100_000), ("small", 20_000)):
        (tmp_path / "in" / name).write_bytes(bytes(size))
    for second in (1000, 2000):
        os.utime(tmp_path / "in/small", (second, second))
        job = Job(command="cat in/* | wc -c; stat -c %Y in/small", inputs=tmp_path / "in")
        assert parcels.run_stage("s", [job], FAST).job_statuses[0].stdout == f"{5 * 2**20 + 120_000}\n{second}\n"


def test_parcels_take_along_checkpoints_and_their_parents_outputs(parcels):
    command = 'echo "$HPC_SLICE" >> state; [ "$HPC_SLICE" = 2 ] || exit 85'
    jobs = [
        Job(name="a", command=command, inputs=[{"text": "0\n", "path": "state"}], outputs="state"),
        Job(command="cat state", inputs={"job": "a", "source": "state"}, outputs="state"),
    ]
    result = parcels.run_stage("s", jobs, {**FAST, "continue_on": 85})
    assert result.job_statuses[1].stdout == "0\n1\n2\n", result.error_message


def test_parcel_that_was_submitted_twice_runs_once(parcels, htcondor, trace):
    late = htcondor.faults.late_twin("condor_submit", stderr="Failed to connect")
    htcondor.faults.fail("condor_release", "Failed to connect")
    stage_id = parcels.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
    wait_for(lambda: parcels.check_stage_status(stage_id) and trace.runs())
    late.lift()
    wait_for(lambda: late.ran)
    wait_for(lambda: parcels.check_stage_status(stage_id) and len(htcondor.live_jobs()) == 1)
    trace.go()
    assert finish(parcels, stage_id).success
    assert trace.runs() == ["job_0"]


def test_sites_limits_split_clusters_and_are_waited_out(hook, htcondor, trace):
    with configured(htcondor, MAX_JOBS_PER_SUBMISSION=2, MAX_JOBS_PER_OWNER=3):
        result = hook.run_stage("s", [Job(command=trace.count)] * 4, FAST)
    assert result.success, result.error_message
    assert len(trace.runs()) == 4
    with configured(htcondor, MAX_JOBS_PER_OWNER=0), pytest.raises(InvalidStage, match="MAX_JOBS_PER_OWNER is 0"):
        hook.run_stage("s", [Job(command="true")], FAST)


def test_submit_description_is_not_run_as_a_script(hook, tmp_path):
    (tmp_path / "job.sub").write_text("executable = a.out\nqueue 5\n")
    with pytest.raises(InvalidStage, match="submit description"):
        hook.run_stage("s", [Job(script=tmp_path / "job.sub")])


def test_check_reads_the_pool(hook, htcondor, make_hook):
    findings = {each.name: each for each in check.diagnose(hook)}
    assert {each.status for each in findings.values()} == {"ok"}, findings
    assert "23.9" in findings["scheduler"].detail
    assert "MAX_JOBS_PER_SUBMISSION=1000" in findings["limits"].detail
    apart = make_hook(HTCondorHook, htcondor.connection(login_setup="export _CONDOR_FILESYSTEM_DOMAIN=elsewhere"))
    assert [each.remedy for each in check.diagnose(apart) if each.status != "ok"] == ["Set shared_folder to false."]


def test_example_runs_through_airflow(airflow, run_example, htcondor):
    run = run_example("example_htcondor", htcondor=htcondor.connection(**QUICK, shared_folder=False))
    assert airflow.xcom(run, "best") == "x1"


SECOND_MACHINE = """
DAEMON_LIST = $(DAEMON_LIST) SECOND
SECOND = $(STARTD)
SECOND_ARGS = -f -local-name second
second.STARTD_NAME = second
second.STARTD_LOG = $(LOG)/SecondLog
second.EXECUTE = $(LOCAL_DIR)/second
second.NUM_CPUS = 64
second.STARTD_ATTRS = Machine
Machine = "second"
"""


@contextlib.contextmanager
def second_machine(rig):
    def load(text, machines):
        rig.run("tee", "condor_config", stdin=text)
        rig.run("condor_reconfig", "-master")
        wait_for(lambda: len(set(rig.run("condor_status", "-af", "Machine").split())) == machines)

    before = rig.run("cat", "condor_config")
    rig.run("mkdir", "second")
    load(before + SECOND_MACHINE, 2)
    try:
        yield
    finally:
        load(before, 1)


def test_a_retry_stays_off_the_machine_that_failed_it_unless_no_other_fits(hook, htcondor, monkeypatch):
    first, policy = htcondor.run("condor_status", "-af", "Machine").split()[0], {"poll_interval": 0.3, "retry_max": 1}

    def retried(name, *resources):
        jobs = [Job(command="[ $HPC_ATTEMPT = 2 ]", resources=each) for each in resources]
        result = hook.run_stage(name, jobs, policy, timeout=60)
        assert result.success
        return list(map(trail, result.job_statuses))

    with second_machine(htcondor):
        free, bound = retried("s", {}, {"options": {"Requirements": f'TARGET.Machine == "{first}"'}})
        assert (sorted(free), bound) == (sorted([first, "second"]), [first, first])
        monkeypatch.setattr(dialect, "_AVOIDS_FOR", 1)
        assert retried("large", {"cpus": 32}) == [["second", "second"]]


def test_a_packed_job_has_its_own_threads_and_scratch_folder(hook):
    command = 'cd "$_CONDOR_SCRATCH_DIR"; echo $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS $GOMAXPROCS >>seen; cat seen'
    jobs = [Job(command=command, resources={"cpus": cpus}) for cpus in (1, 2)]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 3}})

    assert [job.stdout for job in result.job_statuses] == ["1 1 1\n", "2 2 2\n"], result.error_message
