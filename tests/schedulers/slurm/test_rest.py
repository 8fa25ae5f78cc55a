"""What is particular to slurmrestd, on the real one. The contract has the rest."""

import concurrent.futures
import json
import os
import subprocess
import time

import httpx
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._core.schedulers.slurm.rest.api import VERSIONS
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage, StageTimeout
from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.sensors.slurm import SlurmJobSensor
from airflow_hpc_provider.testing import SlurmCluster
from tests.cli.conftest import check, hpc, not_ok  # noqa: F401
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish, trail
from tests.contract.test_slurm_rest import STATUS, SUBMIT
from tests.rigs.slurm import NEEDS_REST, SlurmRig
from tests.rigs.waiting import wait_for

pytestmark = [NEEDS_REST, pytest.mark.xdist_group("rest")]
OFFERED = {"22.05": [38], "24.11": [42, 41, 40], "26.05": [45, 44, 43, 42]}
DOWN = {"queue": "down"}


@pytest.fixture(scope="module")
def _rig():
    with SlurmRig(rest=True, accounting=True, config=["MaxArraySize=81"]) as rig:
        yield rig


@pytest.fixture
def rig(_rig):
    yield _rig
    _rig.reset()


@pytest.fixture
def connect(rig, make_hook):
    def connect(password=None, **extras):
        extras |= {"token_command": None} if password else {}
        return make_hook(SlurmHook, rig.connection(**QUICK | extras) | {"password": password})

    return connect


def expired(rig):
    token = rig.token("lifespan=1")
    time.sleep(1.1)
    return token


def test_the_newest_common_version_is_agreed_again_when_the_site_drops_one(rig, connect):
    hook, jobs = connect(), [Job(command="exit 3"), Job(command="sleep 60"), Job(command="#SBATCH -t 5\ntrue")]
    for version in OFFERED[rig.release]:
        stage_id = hook.submit_stage("s", jobs, FAST)
        assert hook.cancel_job(stage_id, "job_1")
        assert endings(finish(hook, stage_id))[::2] == [("failed", "exit_code"), ("completed", None)]
        assert hook.get_stage_results(stage_id).job_statuses[0].return_code == 3
        assert rig.proxy.count(rf"POST /slurm/v0\.0\.{version}/job/submit") == 2
        rig.proxy.answer(rf"/v0\.0\.{version}/", 404, b"Unable find requested URL.")
    ok, message = connect().test_connection()
    assert (ok, f"v0.0.{VERSIONS[0]}" in message, "rest_url" in message) == (False, True, True)


def test_many_stages_cost_one_query_a_cycle(rig, connect):
    hook = connect(min_poll_interval=0.5)
    stage_ids = [hook.submit_stage(f"s{at}", [Job(command="true", resources=DOWN)] * 3, FAST) for at in range(8)]
    rig.proxy.reset()
    began = time.monotonic()
    with pytest.raises(StageTimeout):
        list(hook.as_completed(*stage_ids, timeout=3))
    assert 0 < len(rig.proxy.calls) == rig.proxy.count(STATUS) <= (time.monotonic() - began) / 0.5 + 1


def test_among_many_jobs_of_others_ours_are_asked_for_by_id(rig, make_hook):
    rig.run("sacctmgr", "--immediate", "add", "user", "daemon", "account=science")
    rig.run("bash", "-c", "for _ in $(seq 200); do sbatch -p down -o /dev/null --wrap true; done")
    connection = rig.connection(**QUICK, transport="local", token_command=None, max_submitted=2)
    hook = make_hook(SlurmHook, connection | {"login": None, "password": rig.token("username=daemon")})
    stage_ids = [hook.submit_stage("s", [Job(command="true", resources=DOWN)], FAST) for _ in range(2)]
    assert rig.run("squeue", "-hu", "daemon", "-o%T").split() == ["PENDING"] * 2
    rig.proxy.reset()
    assert hook.cancel_stage(*stage_ids)
    assert (rig.proxy.count("GET .*/jobs$"), rig.run("squeue", "-hu", "daemon")) == (0, "")


def test_arrays_are_split_at_a_limit_that_is_learnt_and_may_be_cancelled_in_part(rig, connect):
    """slurmrestd cuts the list of what is left of the array."""
    hook = connect()
    stage_id = hook.submit_stage("s", [Job(command="true", resources=DOWN)] * 160, FAST)
    assert (len(rig.live_jobs()), rig.proxy.count(SUBMIT)) == (160, 3)
    stage = hook._stages.get(stage_id, None)
    assert portal.run(stage.cancel({*range(1, 60, 2), *range(70, 80)}))
    assert hook.check_stage_status(stage_id).counts == {"queued": 120, "cancelled": 40}
    assert len(rig.live_jobs()) == 120
    assert hook.cancel_stage(stage_id)
    assert rig.live_jobs() == []


def test_throttles_are_moved_and_dependencies_wait_in_the_queue(rig, connect, trace):
    command = f"echo +1 >> {trace.here}/load; sleep 0.5; echo -1 >> {trace.here}/load"
    jobs = [Job(command=command, resources={"cpus": cpus}) for cpus in (1, 1, 1, 2, 2, 2)]
    assert connect().run_stage("s", jobs, Policy(FAST, max_concurrent=2)).success
    steps = list(map(int, trace.lines("load")))
    assert (len(steps), rig.proxy.count(SUBMIT)) == (12, 2)
    assert max(sum(steps[:end]) for end in range(13)) <= 2

    hook = connect()
    stage_id = hook.submit_stage("s", [Job(name="a", command=trace.wait), Job(command="true", after="a")], FAST)
    assert "afterok" in rig.run("squeue", "-ho%E")
    trace.go()
    assert finish(hook, stage_id).success


def test_a_submission_that_arrives_late_runs_nothing(rig, connect, trace):
    arrive, hook = rig.proxy.hold(SUBMIT), connect()
    stage_id = hook.submit_stage("s", [Job(command=f"#SBATCH -J mine\n{trace.count}; {trace.wait}")], FAST)
    wait_for(lambda: hook.check_stage_status(stage_id).status == "running")
    assert arrive()[0] == 200
    trace.go()
    assert finish(hook, stage_id).success
    wait_for(lambda: not rig.live_jobs())
    assert trace.runs() == ["job_0"]


def test_a_script_whose_reply_was_lost_is_found_while_it_waits(rig, connect):
    rig.proxy.lose_reply(SUBMIT)
    hook = connect()
    stage_id = hook.submit_stage("s", [Job(command="#SBATCH -J mine -p down\ntrue")], FAST)
    (job,) = rig.live_jobs()
    assert (job.name, hook.check_status(stage_id, "job_0").native_id) == ("mine", job.id)


def test_a_cap_is_filled_and_refilled(rig, connect):
    rig.cap_submissions(3)
    result = connect().run_stage("s", [Job(command="true")] * 5, FAST)
    assert [job.attempts for job in result.job_statuses] == [1] * 5
    assert result.success


def test_a_wrong_partition_is_named_with_those_that_exist(connect):
    result = connect().run_stage("s", [Job(command="true", resources={"queue": "gpuu"})], FAST)
    assert "Invalid partition name" in result.error_message
    assert "one of: batch, gpu, down" in result.error_message


def test_accounting_tells_of_jobs_that_have_left_the_queue(rig, connect):
    hook = connect()
    jobs = [Job(command="#SBATCH -p down -J mine\ntrue"), *[Job(command="true", resources=DOWN)] * 2]
    stage_id = hook.submit_stage("s", jobs, FAST)
    ids = ",".join({job.id.partition("_")[0] for job in rig.live_jobs()})
    # 22.05 records an array's elements only after some seconds.
    wait_for(lambda: "_[1-2]" in rig.run("sacct", "-nPoJobID", "-j", ids))
    rig.run("scancel", "--partition=down")
    wait_for(lambda: rig.run("sacct", "-nPoJobName,State", "-j", ids).count("|CANCELLED") == 2)
    wait_for(lambda: "allocation" not in rig.run("sacct", "-nPoJobName", "-j", ids))
    rig.proxy.answer(STATUS, 200, b'{"jobs": [], "errors": []}')
    assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")] * 3


def test_a_token_that_expires_under_a_stage_is_renewed_and_never_shown(rig, connect, trace, tmp_path, capfd):
    command = f"{rig.connection()['extra']['token_command']} lifespan=3 | tee -a {tmp_path}/tokens"
    hook = connect(token_command=command)
    stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
    wait_for(lambda: hook.check_stage_status(stage_id) and len((tmp_path / "tokens").read_text().split()) > 3)
    trace.go()
    assert (finish(hook, stage_id).success, trace.runs()) == (True, ["job_0"])
    assert "eyJ" not in "".join(capfd.readouterr())


def test_an_expired_password_is_never_sent_and_a_new_one_ends_the_wait(rig, connect, monkeypatch):
    hook = connect(expired(rig), transport="openssh", outage_limit=60)
    ok, message = hook.test_connection()
    assert (ok, "token of connection" in message, "expired at" in message) == (False, True, True)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(hook.run_stage, "s", [Job(command="true")], FAST)
        wait_for(lambda: hook.list_stages())
        assert rig.proxy.calls == []
        variable = f"AIRFLOW_CONN_{hook.conn_id.upper()}"
        monkeypatch.setenv(variable, json.dumps(json.loads(os.environ[variable]) | {"password": rig.token()}))
        assert result.result().success


def test_a_wrong_token_is_named_before_any_job(rig, connect):
    token = rig.token().strip()
    wrong = token[:-8] + token[-8:].swapcase()
    with pytest.raises(ClusterUnreachable, match=r"reject(ed|s) the token") as caught:
        connect(wrong, outage_limit=1).run_stage("s", [Job(command="true")], FAST)
    assert wrong[-20:] not in str(caught.value)
    assert rig.proxy.count(SUBMIT) == 0


def test_with_a_mounted_folder_the_job_has_the_nodes_login_and_none_of_airflows(rig, connect, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    setup = f'echo "${{SLURM_JOB_ID:-outside}}" >>{tmp_path}/setups; export FROM_SETUP=yes; cd /'
    job = Job(command='#SBATCH -t 5\necho "$HOME $FROM_SETUP $PATH"; pwd', working_dir=str(tmp_path / "here"))
    (status,) = connect(transport="local", login_setup=setup).run_stage("s", [job], FAST).job_statuses
    home, from_setup, path, folder = status.stdout.split()
    assert (from_setup, folder) == ("yes", str(tmp_path / "here"))
    assert home == subprocess.check_output("echo ~", shell=True, env={}, text=True, executable="bash").strip()
    assert str(tmp_path) not in path
    assert ((tmp_path / "setups").read_text().split(), rig.logins()) == ([status.native_id], 0)


def test_a_sensor_finds_a_job_in_the_queue_and_in_accounting(rig, connect):
    def sense(native_id):
        return SlurmJobSensor(task_id="s", conn_id=conn_id, native_id=native_id, deferrable=False).execute({})

    conn_id = connect().conn_id
    array = rig.run("sbatch", "--parsable", "-a0-1", "-o/dev/null", "--wrap=exit $SLURM_ARRAY_TASK_ID").strip()
    wait_for(lambda: rig.run("sacct", "-nXoState", "-j", array).split() == ["COMPLETED", "FAILED"])
    for _ in range(2):
        assert sense(f"{array}_0")
        with pytest.raises(AirflowFailException, match=array):
            sense(array)
        rig.proxy.answer(STATUS, 200, b'{"jobs": [], "errors": []}')


def test_a_dry_run_submits_nothing(rig, connect):
    (planned,) = connect().plan("s", [Job(command="true", resources={"cpus": 2})] * 2)
    assert "--cpus-per-task=2" in planned.command
    assert rig.proxy.count(SUBMIT) == 0


def test_check_covers_it_and_saves_no_secret(rig, check, tmp_path):  # noqa: F811
    connection = rig.connection(**QUICK, login_setup="export LICENCE=$(echo drowssap | rev)")
    code, checks = check(connection, "--submit", "--save", str(tmp_path / "saved"))
    assert (code, not_ok(checks)) == (0, {})
    assert f"slurm {rig.release}" in checks["scheduler"]["detail"]
    assert {"token", "accounting", "partitions", "lookup", "cancel"} <= checks.keys()
    saved = (tmp_path / "saved").read_text()
    assert ("job/submit" in saved, "eyJ" in saved, "=password" in saved) == (True, False, False)

    rig.proxy.answer("slurmdb", 404, b"Unable find requested URL.")
    code, checks = check(rig.connection(token_command=None) | {"password": rig.token()})
    assert (code, not_ok(checks)) == (0, {"token": "warning", "accounting": "warning"})
    code, checks = check(rig.connection(token_command="exit 4"))
    assert (code, "token_command exited with code 4" in checks["scheduler"]["detail"]) == (1, True)


@pytest.mark.parametrize(
    ("extras", "words"),
    [
        ({"token_command": None}, "has a rest_url but no token"),
        ({"rest_url": "slurm.example.org:6820"}, "rest_url: must be an http"),
        ({"rest_url": None}, "token_command needs rest_url"),
        ({"cluster": "other"}, "cluster and commands cannot be used"),
    ],
)
def test_mistakes_in_the_connection_are_named(connect, extras, words):
    with pytest.raises(InvalidStage, match=words):
        connect(**extras).run_stage("s", [Job(command="true")])


def test_the_throwaway_cluster_offers_it_only_with_a_token(make_hook):
    with SlurmCluster(rest=True) as cluster:
        connection = cluster.connection(**QUICK)
        assert make_hook(SlurmHook, connection).run_stage("s", [Job(command="true")], FAST).success
        assert httpx.get(f"{connection['extra']['rest_url']}/openapi/v3", trust_env=False).status_code == 401
        hook = make_hook(SlurmHook, connection)
        for directive in ("--comment=mine", "--signal=B:USR1"):
            with pytest.raises(InvalidStage, match=f"{directive.partition('=')[0]}.* before 23.11"):
                hook.run_stage("s", [Job(command=f"#SBATCH -J mine {directive}\ntrue")], FAST)


def test_a_retry_avoids_the_node_that_failed_it_unless_no_other_is_in_service(rig, connect, request):
    first, second = sorted(set(rig.run("sinfo", "-h", "-N", "-o", "%N").split()))
    hook, policy, command = connect(), {"poll_interval": 0.3, "retry_max": 1}, "[ $HPC_ATTEMPT = 2 ]"
    jobs = [Job(command=command), Job(command=f"#SBATCH -x {first}\n{command}")]
    assert list(map(trail, hook.run_stage("s", jobs, policy, timeout=60).job_statuses)) == [
        [first, second],
        [second, second],
    ]

    rig.run("scontrol", "update", f"NodeName={second}", "State=DRAIN", "Reason=test")
    request.addfinalizer(lambda: rig.run("scontrol", "update", f"NodeName={second}", "State=RESUME"))
    (job,) = hook.run_stage("t", jobs[:1], policy, timeout=30).job_statuses
    assert (job.status, trail(job)) == ("completed", [first, first])
