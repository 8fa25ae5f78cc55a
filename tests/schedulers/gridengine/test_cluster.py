"""What is Grid Engine's own, against the real thing."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider._airflow.cli import check
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Ticket
from airflow_hpc_provider._core.schedulers.gridengine.dialect import GridEngineDialect
from airflow_hpc_provider.hooks.gridengine import GridEngineHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, Trace, endings, finish, trail
from tests.contract.unprivileged import why_it_waits
from tests.rigs.gridengine import changed
from tests.rigs.waiting import wait_for


@pytest.fixture
def hook(gridengine, make_hook):
    # A killed job leaves no record, and accounting may be slow on a busy machine.
    return make_hook(GridEngineHook, gridengine.connection(**QUICK | {"grace_period": 60, "login_shell": True}))


@pytest.fixture
def trace(gridengine):
    return Trace(gridengine.scratch() / "trace")


@contextlib.contextmanager
def configured(rig, **values):
    before = rig.run("qconf", "-sconf")
    rig.configure("-Mconf", changed(before, **values))
    try:
        yield
    finally:
        rig.configure("-Mconf", before)


def test_endings_are_told_apart_and_nothing_stays_queued(hook, gridengine):
    jobs = [
        Job(command="sleep 300", resources={"walltime": "2s"}),
        Job(command="python3 -c 'bytearray(10**10)'", resources={"memory": "500MB"}),
        Job(command="#$ -i /nonexistent/input\ntrue"),
        *(Job(command=f"#$(not a directive)\nexit {code}") for code in (99, 100, 137)),
        Job(command="echo MemoryError >&2; echo $NSLOTS $(ulimit -v)", resources={"memory": "1GB", "cpus": 2}),
    ]
    result = hook.run_stage("1st", jobs, FAST)
    reasons = ["timeout", "out_of_memory", "rejected", "exit_code", "exit_code", "exit_code", None]
    assert [job.reason for job in result.job_statuses] == reasons
    assert [job.return_code for job in result.job_statuses[3:6]] == [99, 100, 137]
    assert "Eqw" in result.job_statuses[2].message
    assert "/nonexistent/input" in result.job_statuses[2].message
    assert result.job_statuses[6].stdout == f"2 {1024**2}\n"
    assert result.job_statuses[0].metrics["peak_memory_bytes"] > 1024**2
    assert not gridengine.live_jobs()


def test_script_keeps_its_directives_and_its_own_array(hook, gridengine):
    folder = gridengine.scratch()
    (folder / "job.sh").write_text(
        "#!/bin/bash\n#$ -N mine -q absent.q -j y -o logs/$JOB_NAME.$TASK_ID\n#$ -t 2-6:4 -l h_vmem=1G\n"
        "echo $JOB_NAME $SGE_TASK_ID $QUEUE $(ulimit -v)\n"
    )
    result = hook.run_stage(
        "s", [Job(script=folder / "job.sh", working_dir=folder, resources={"queue": "all.q"})], FAST
    )
    assert result.success, result.error_message
    logs = {log.name: log.read_text() for log in (folder / "logs").iterdir()}
    assert logs == {f"mine.{task}": f"mine {task} all.q {1024**2}\n" for task in (2, 6)}


def test_renamed_job_is_followed_says_why_it_waits_and_is_cancelled(hook, gridengine):
    stage_id = hook.submit_stage("s", [Job(command="true", resources={"cpus": 99})], FAST)
    gridengine.run("qalter", "-N", "renamed", *gridengine.live_jobs())
    wait_for(lambda: 'PE "smp"' in why_it_waits(hook, stage_id))
    assert hook.check_stage_status(stage_id).counts == {"queued": 1}
    assert hook.cancel_stage(stage_id)
    assert not gridengine.live_jobs()


def test_rescheduled_job_is_followed_and_running_jobs_cost_one_query(hook, gridengine, trace):
    job = Job(command=f"{trace.count}; {trace.wait}", resources={"options": {"r": "y"}})
    stage_id = hook.submit_stage("s", [job] * 2, FAST)
    wait_for(lambda: len(trace.runs()) == 2)
    gridengine.run("qmod", "-rj", f"{gridengine.live_jobs()[0]}.2")
    wait_for(lambda: len(trace.runs()) == 3 and hook.check_stage_status(stage_id).counts == {"running": 2})
    gridengine.faults.reset()
    wait_for(lambda: hook.check_stage_status(stage_id) and len(gridengine.faults.calls()) > 2)
    assert {(call.command, "-j" in call.args) for call in gridengine.faults.calls()} == {("qstat", False)}
    trace.go()
    assert endings(finish(hook, stage_id)) == [("completed", None)] * 2


def test_sites_limits_split_arrays_and_are_waited_out(hook, gridengine, trace):
    with configured(gridengine, max_aj_tasks=2, max_u_jobs=1):
        stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")] * 4, FAST)
        assert len(set(gridengine.live_jobs())) == 1
        trace.go()
        result = finish(hook, stage_id)
    assert result.success, result.error_message
    assert len(trace.runs()) == 4
    assert len(gridengine.faults.calls("qsub")) > 2


def test_throttle_moves_from_one_array_to_the_next(hook, gridengine, trace):
    command = f"echo +1 >> {trace.here}/load; sleep 0.5; echo -1 >> {trace.here}/load"
    jobs = [Job(command=command, resources={"cpus": cpus}) for cpus in (1, 1, 2, 2)]
    assert hook.run_stage("s", jobs, Policy(FAST, max_concurrent=1)).success
    assert trace.lines("load") == ["+1", "-1"] * 4
    assert (len(gridengine.faults.calls("qsub")), bool(gridengine.faults.calls("qalter"))) == (2, True)


def test_variables_of_the_users_other_jobs_stay_on_the_cluster(gridengine):
    gridengine.run("qsub", "-h", "-v", "KEY=s3cret", "-b", "y", "/bin/true")
    reply = gridengine.run("bash", "-c", GridEngineDialect(Endpoint()).queue([]).command)
    assert "/bin/true</JB_script_file>" in reply
    assert "s3cret" not in reply


def test_dependencies_hold_jobs_until_their_own_parents_end(gridengine):
    folder, dialect = gridengine.scratch(), GridEngineDialect(Endpoint())
    (folder / "launch.sh").write_text(f"touch {folder}/$JOB_ID.$SGE_TASK_ID\n")
    (folder / "tokens/t").mkdir(parents=True)

    def submit(count, throttle=None, **parents):
        submission = SimpleNamespace(token="t", label="t", slots=set(range(count)), throttle=throttle, avoid=())
        launch = Launch(Ticket(submission, str(folder), ""), Request(), Request(), "s", None, **parents)
        return re.search(
            dialect.accepted, gridengine.run("bash", "-c", f"cd {folder}; {dialect.submit(launch).command}")
        )[1]

    lone, array = submit(1, throttle=0), submit(2, throttle=0)
    after, each = submit(1, after=[lone]), submit(2, after_each=[array])
    gridengine.run("qrls", f"{array}.2")
    wait_for((folder / f"{each}.2").exists)
    assert sorted(path.name for path in folder.glob("[0-9]*")) == sorted([f"{array}.2", f"{each}.2"])
    gridengine.run("qrls", lone)
    wait_for((folder / f"{after}.undefined").exists)


def test_check_reads_the_site(hook, gridengine, make_hook):
    gridengine.run("qsub", "-b", "y", "-cwd", "/bin/true")
    wait_for(lambda: "WALLCLOCK" in gridengine.run("qacct", check=False) and not gridengine.live_jobs())
    findings = {each.name: each for each in check.diagnose(hook)}
    assert {each.status for each in findings.values()} == {"ok"}, findings
    assert "8.1.9" in findings["scheduler"].detail
    assert "max_aj_tasks=1000" in findings["limits"].detail
    assert not gridengine.live_jobs()
    wrong = make_hook(GridEngineHook, gridengine.connection(parallel_environment="threads"))
    assert [each.remedy[-9:] for each in check.diagnose(wrong) if each.status != "ok"] == ["mpi, smp."]


def test_example_runs_through_airflow(airflow, run_example, gridengine):
    run = run_example("example_gridengine", gridengine=gridengine.connection(**QUICK))
    assert airflow.xcom(run, "best") == "x1"
    assert "-tc 2" in " ".join(gridengine.faults.calls("qsub")[0].args)


def test_a_retry_asks_for_another_host_and_takes_the_same_if_there_is_none(hook, gridengine):
    command = f"{gridengine.prefix}/bin/qstat -j $JOB_ID | grep resource_list; [ $HPC_ATTEMPT = 2 ]"
    jobs = [Job(command=command), Job(command=f"#$ -l h=local* -soft -l h=l*,arch=lx*\n{command}")]
    result = hook.run_stage("s", jobs, {"poll_interval": 0.3, "retry_max": 1}, timeout=60)
    assert result.success, result.error_message
    assert list(map(trail, result.job_statuses)) == [["localhost"] * 2] * 2
    plain, bound = (dict(re.findall(r"(\w+) resource_list: +(.*)", job.stdout)) for job in result.job_statuses)
    assert bound["hard"] == "hostname=local*"
    assert sorted(bound["soft"].split(",")) == ["arch=lx*", "hostname=(l*)&!(localhost|localhost.*)"]

    def fits(wish):
        return "found suitable queue" in gridengine.run("qsub", "-w", "v", "-l", wish, "-b", "y", "true", check=False)

    # The rig has one host, so the wish is tried as a hard request, against that host and against another.
    assert (fits(plain["soft"]), fits(plain["soft"].replace("localhost", "other"))) == (False, True)


def test_an_error_state_that_quotes_a_secret_is_left_in_the_jobs_log(hook, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_LICENCE", "s3cret-licence")
    job = Job(command="true", secrets={"KEY": "var:licence"}, resources={"options": {"i": "/absent/s3cret-licence"}})
    (status,) = hook.run_stage("s", [job], FAST).job_statuses
    assert status.reason == "rejected"
    assert "s3cret" not in status.message
    assert "/absent/s3cret-licence" in Path(status.message.rpartition("; see ")[2]).read_text()


def test_packed_jobs_have_a_tmpdir_each_as_others_do(hook):
    command = """
        [ -z "$(ls -A "$TMPDIR")" ]; cp "$HPC_PARAMS" "$TMPDIR/result"; sleep 0.5
        cp "$TMP/result" "$HPC_OBJECTIVES"; rm -rf "${TMPDIR:?}"/*; touch "$TMPDIR/left"
    """
    jobs = [Job(command=command, params={"x": x}) for x in range(4)]
    last = 'for _ in $(seq 100); do ls "$TMPDIR"/../*/left || exit 0; sleep 0.1; done; exit 1'

    result = hook.run_stage("s", [*jobs, Job(command=last)], FAST | {"pack": {"cpus": 2}})

    assert result.success, result.error_message
    assert [job.objectives for job in result.job_statuses[:4]] == [{"x": x} for x in range(4)]


def test_a_packed_job_has_its_own_number_of_slots(hook):
    jobs = [Job(command="echo $NSLOTS", resources=asked) for asked in ({}, {"cpus": 2}, {"tasks_per_node": 3})]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 6}})

    assert [job.stdout for job in result.job_statuses] == ["1\n", "2\n", "3\n"], result.error_message
