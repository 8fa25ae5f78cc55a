"""What is clusterx's own, against its stand-in."""

import re
import shutil
import signal
import sys

import pytest

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.observations import LogRequest
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown
from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.contract.test_clusterx import ClusterxSite
from tests.rigs.waiting import wait_for
from tests.scale.stages import ledger_of
from tests.standins.clusterx import PROFILES, ClusterxStandIn

either_way = pytest.mark.parametrize("shared", [True, False], ids=["shared", "unshared"])
TRUE = Job(command="true")


def on(*profiles):
    return pytest.mark.parametrize("platform", profiles, indirect=True)


@pytest.fixture
def platform(request):
    with ClusterxStandIn(PROFILES[getattr(request, "param", "aliyun")]) as platform:
        yield platform


@pytest.fixture
def connect(platform, make_hook):
    return lambda shared=True, **extras: make_hook(
        ClusterxHook, ClusterxSite(platform, shared).connection(**QUICK | extras)
    )


@pytest.fixture
def hook(connect):
    return connect()


def read_log(hook, stage_id, offset):
    ledger = ledger_of(hook, stage_id)
    request = LogRequest(ledger.submissions[0], 0, "stdout", offset, 100)
    return portal.run(hook._watcher.scheduler.staging.read_logs([(ledger, request)]))[0]


def rank():
    import os

    return [int(os.environ["RANK"])]


@on("brainpp")
def test_resources_and_a_sites_defaults_become_parameters(platform, connect):
    options = {"priority": 9, "preemptible": False, "image_pull_policy": "Always"}
    hook = connect(job_defaults={"resources": {"gpus": 8, "cpus": 32, "memory": "512GB", "options": options}})
    resources = Resources(tasks_per_node=2, image="images.example.org/x:1", queue="main-pool")
    job = Job(name="Case_7", command='[ "$KEY" = s3cret ]', env={"KEY": "s3cret"}, resources=resources)
    assert hook.run_stage("SFT", [job], FAST).success
    (sent,) = platform.submissions()
    expected = {"gpus_per_task": 8, "cpus_per_task": 64, "memory_per_task": 512, "tasks_per_node": 2, "no_env": True}
    assert (expected | options | {"image": "images.example.org/x:1"}).items() <= sent.items()
    assert re.fullmatch("sft-case-7-1-hpc-[0-9a-f]{16}", sent["job_name"])
    assert "s3cret" not in "".join(platform.scripts())


def test_no_gpus_does_not_mean_no_cpus(platform, hook):
    hook.submit_stage("s", [Job(TRUE, resources={"gpus": 0, "options": {"job_name": "7 Nightly"}})])
    (sent,) = platform.submissions()
    assert sent["cpus_per_task"] == 4
    assert sent["job_name"].startswith("job-7-nightly-1-hpc-")


@pytest.mark.parametrize(
    ("job", "remedy"),
    [
        ({"resources": {"options": {"image_pull_policy": "Always"}}}, "has no parameter 'image_pull_policy'"),
        ({"resources": {"options": {"priority": "high"}}}, "priority: Input should be a valid integer"),
        ({"resources": {"queue": "mian"}}, "partition: Input should be 'main_pool' or"),
        ({"resources": {"options": {"num_nodes": 2}}}, "Use resources.nodes"),
        ({"outputs": ["a.txt"]}, "outputs back without a shared folder. Set the connection's work_dir"),
        ({"inputs": [{"text": "x" * 2**21, "path": "big"}]}, "carries only 1 MB"),
    ],
)
def test_what_cannot_be_carried_out_is_refused_before_any_job(platform, connect, job, remedy):
    with pytest.raises(InvalidStage, match=f"'second'.*{remedy}"):
        connect(shared=False).run_stage("s", [TRUE, Job(TRUE, name="second", **job)])
    assert not platform.calls


def test_a_broken_installation_is_named(platform, connect, tmp_path):
    assert "Set the connection's python" in connect(python="/no/such/python").test_connection()[1]
    assert "cannot import clusterx" in connect(python=sys.executable).test_connection()[1]
    (tmp_path / "clusterx.py").touch()
    namesake = connect(python=sys.executable, login_setup=f"export PYTHONPATH={tmp_path} HOME={platform.env['HOME']}")
    assert "unrelated one on PyPI" in namesake.test_connection()[1]
    platform.break_backend()
    assert "No module named 'aliyun_sdk'" in connect().test_connection()[1]
    platform.config_file.unlink()
    with pytest.raises(InvalidStage, match="Run `clusterx config`"):
        connect().run_stage("s", [TRUE])
    assert not platform.config_file.exists()


def test_proxies_and_noise_change_nothing(platform, connect):
    proxy = "export https_proxy=http://127.0.0.1:1"
    assert "ProxyError" in connect(login_setup=proxy, keep_proxy=True).test_connection()[1]
    platform.arm("noise", times=None)
    assert endings(connect(login_setup=proxy).run_stage("s", [Job(command="false")], FAST)) == [("failed", "exit_code")]


def test_a_call_that_hangs_is_given_up(platform, connect):
    platform.arm("hang")
    assert "call_timeout" in connect(call_timeout=2).test_connection()[1]


def test_one_call_of_the_platform_covers_all_jobs(platform, hook):
    platform.hold()
    stage_id = hook.submit_stage("s", [TRUE] * 10, FAST)
    platform.calls.clear()
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 10} and platform.calls)
    assert platform.calls == {"list": 1}


@on("volc")
def test_a_crowded_listing_hides_no_job_and_no_stranger_is_stopped(platform, connect, trace):
    strangers = platform.crowd(30, name="s-job-0-1-hpc-0123456789abcdef")
    platform.arm("read_back_fails")
    hook = connect(list_size=5)
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)] * 3, FAST)
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"running": 3})
    assert hook.cancel_stage(stage_id)
    assert (len(platform.submissions()), platform.live_jobs()) == (3, [])
    assert not any(job.cause for job in strangers)


@on("volc")
def test_a_lost_reply_is_looked_up_in_the_jobs_own_queue(platform, connect, trace):
    platform.arm("lost_reply")
    job = Job(command=trace.count, resources={"queue": "spare-pool"})
    assert connect(shared=False, grace_period=1).run_stage("s", [job], FAST).success
    assert trace.runs() == ["job_0"]


@on("volc")
def test_what_the_package_refuses_before_sending_leaves_no_doubt(connect):
    result = connect(shared=False, grace_period=1).run_stage("s", [Job(TRUE, resources={"gpus": 3})], FAST)
    assert endings(result) == [("failed", "rejected")]
    assert "flavor with 3 GPUs" in result.error_message


def test_a_submission_that_arrives_late_is_stopped_and_does_not_run(platform, hook, trace):
    platform.hold()
    platform.arm("late")
    stage_id = hook.submit_stage("s", [Job(command=trace.count)], FAST)
    assert platform.deliver_late() == 1
    wait_for(lambda: hook.check_stage_status(stage_id) and len(platform.live_jobs()) == 1)
    platform.release()
    assert finish(hook, stage_id).success
    assert trace.runs() == ["job_0"]


def test_a_twin_that_starts_exits_at_once(platform, hook, trace):
    platform.arm("late")
    assert hook.run_stage("s", [Job(command=trace.count)], FAST).success
    assert platform.deliver_late() == 1
    platform.wait_until_idle()
    assert trace.runs() == ["job_0"]


def test_lost_requests_are_sent_only_so_often(platform, connect):
    platform.arm("lost_request", times=None)
    (job,) = connect(submit_tries=2).run_stage("s", [TRUE], FAST).job_statuses
    assert (job.reason, platform.calls["create"]) == ("rejected", 2)
    assert "Read timed out" in job.message


def test_without_a_folder_a_submission_in_doubt_is_not_repeated(platform, connect):
    platform.arm("late")
    with pytest.raises(OutcomeUnknown, match=r"Read timed out.*might run twice"):
        connect(shared=False, grace_period=1).run_stage("s", [TRUE], FAST)
    assert platform.calls["create"] == 1


def test_a_failed_lookup_is_not_taken_for_absence(platform, hook, trace):
    platform.hold()
    platform.arm("lost_reply")
    platform.arm("status_fails", times=10)
    stage_id = hook.submit_stage("s", [Job(command=trace.count)] * 2, FAST)
    platform.release()
    assert finish(hook, stage_id).success
    assert (platform.calls["create"], trace.runs()) == (2, ["job_0", "job_1"])


@either_way
def test_jobs_are_fed_in_under_a_cap(platform, connect, shared):
    platform.cap(1)
    result = connect(shared).run_stage("s", [TRUE] * 2, FAST)
    assert [(job.status, job.attempts) for job in result.job_statuses] == [("completed", 1)] * 2


@on("brainpp")
@either_way
def test_every_node_runs_and_the_first_speaks_for_the_job(connect, trace, shared):
    two = {"nodes": 2}
    jobs = [
        Job(function=rank, setup=[f"echo $RANK >> {trace.here}/runs"], resources=two),
        Job(command='echo "node $RANK" >&2; exit $((RANK * 7))', resources=two),
    ]
    good, bad = connect(shared).run_stage("s", jobs, FAST).job_statuses
    assert (good.status, good.objectives, trace.runs()) == ("completed", [0], ["0", "1"])
    assert (bad.reason, bad.return_code) == ("exit_code", 7 if shared else None)
    assert "node 1" in bad.stderr


def test_nodes_that_are_not_told_their_number_say_so(connect):
    result = connect(rank_variable="WORKER").run_stage("s", [Job(TRUE, resources={"nodes": 2})], FAST)
    assert "set rank_variable" in result.error_message


def test_a_job_that_cannot_see_the_folder_shows_the_platforms_log(platform, hook):
    platform.hold()
    stage_id = hook.submit_stage("s", [TRUE], FAST)
    next(platform.shared.glob("*/revisions/*/wrapper.sh")).unlink()
    platform.release()
    assert "work_dir must be mounted" in finish(hook, stage_id).error_message


def test_a_job_whose_result_cannot_be_read_does_not_complete(platform, connect):
    platform.arm("log_fails", times=None)
    jobs = [Job(command="bash fit", inputs={"text": 'echo 1 >"$HPC_OBJECTIVES"', "path": "fit"}), Job(command="false")]
    result = connect(shared=False, grace_period=1).run_stage("s", jobs, FAST)
    assert [job.reason for job in result.job_statuses] == ["lost", "exit_code"]
    assert "Set the connection's work_dir" in result.error_message


@on("volc")
def test_a_log_of_100_lines_keeps_the_exit_code_and_admits_lost_objectives(connect):
    large = 'printf \'"%s"\' "$(head -c 450000 /dev/urandom | base64 -w 0)" >"$HPC_OBJECTIVES"'
    jobs = [Job(command='seq 500; echo 7 >"$HPC_OBJECTIVES"'), Job(command=large), Job(command=f"{large}; exit 3")]
    statuses = connect(shared=False).run_stage("s", jobs, FAST).job_statuses
    assert [(job.reason, job.return_code, job.objectives) for job in statuses] == [
        (None, 0, 7),
        ("lost", 0, None),
        ("exit_code", 3, None),
    ]


@on("volc")
def test_a_live_log_goes_on_when_its_first_lines_are_dropped(platform, connect, trace):
    hook = connect(shared=False)
    stage_id = hook.submit_stage("s", [Job(command=f"seq 100 299; {trace.wait}; seq 300 302; sleep 300")], FAST)
    (job,) = platform.jobs.values()
    wait_for(lambda: "299" in "".join(log.read_text() for log in job.cwd.glob("worker-0.log")))
    first = read_log(hook, stage_id, 0)
    trace.go()
    wait_for(lambda: "302" in (job.cwd / "worker-0.log").read_text())
    second = read_log(hook, stage_id, first.end)
    assert second.data.split() == [b"300", b"301", b"302"]
    assert read_log(hook, stage_id, second.end) is None


@on("ssp")
def test_ssp_gets_short_names_gives_its_log_and_finds_a_config_elsewhere(platform, connect, tmp_path):
    config = platform.config_file.rename(tmp_path / "site.yaml")
    hook = connect(shared=False, login_setup=f"export CLUSTERX_CFG_PATH={config}")
    (job,) = hook.run_stage("a stage with a long name", [Job(function=rank)], FAST).job_statuses
    assert job.objectives == [0]
    assert re.fullmatch("a-stage-w-1-hpc-[0-9a-f]{16}", platform.submissions()[0]["job_name"])


@on("ssp")
def test_ssp_gives_the_verdicts_of_jobs_that_print_more_than_a_search_holds(connect):
    jobs = [Job(command=f"seq 12000; echo 7 > $HPC_OBJECTIVES; exit {code}") for code in (0, 3)]
    good, bad = connect(shared=False).run_stage("s", jobs, FAST).job_statuses
    assert (good.objectives, bad.reason, bad.return_code) == (7, "exit_code", 3)
    assert bad.stdout.endswith("12000\n")


@pytest.mark.parametrize(("fault", "creates"), [("reset", 1), ("not_connected", 2)])
def test_the_packages_own_retry_makes_no_second_job(platform, connect, trace, fault, creates):
    platform.arm(fault)
    assert connect(shared=False).run_stage("s", [Job(command=trace.count)], FAST).success
    assert (platform.calls["create"], len(platform.jobs), trace.runs()) == (creates, 1, ["job_0"])


def test_a_folder_of_a_newer_format_is_not_taken_for_a_deleted_one(platform, hook):
    platform.hold()
    ledger = ledger_of(hook, hook.submit_stage("s", [TRUE], FAST))
    (marker,) = platform.shared.glob(f"*/{layout.MARKER}")
    marker.rename(marker.with_name(layout.ANY_MARKER.replace("*", "99")))
    scheduler = hook._watcher.scheduler
    try:
        assert isinstance(portal.run(scheduler.poll([ledger]))[0], UnknownFormat)
        with pytest.raises(UnknownFormat):
            portal.run(scheduler.staging._folder.claim(ledger, ledger.submissions[0].token, "void"))
    finally:
        marker.touch()


def test_a_log_that_shows_late_is_awaited(platform, connect):
    platform.arm("log_fails")
    (job,) = connect(shared=False, grace_period=60).run_stage("s", [Job(function=rank)], FAST).job_statuses
    assert job.objectives == [0]


@either_way
def test_a_running_jobs_log_is_read_in_pieces(connect, trace, shared):
    hook = connect(shared)
    stage_id = hook.submit_stage("s", [Job(command=f"echo one; {trace.wait}; echo two; sleep 300")], FAST)
    first = wait_for(lambda: read_log(hook, stage_id, 0))
    trace.go()
    assert (first.data, wait_for(lambda: read_log(hook, stage_id, first.end)).data) == (b"one\n", b"two\n")


def test_walltime_stops_the_job_and_counts_only_running_time(platform, hook, trace):
    platform.hold()
    stage_id = hook.submit_stage("s", [Job(command=trace.linger, resources={"walltime": "1s"})], FAST)
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1} and platform.calls["get"] > 4)
    platform.release()
    (job,) = finish(hook, stage_id).job_statuses
    assert (job.reason, job.message, trace.survivors()) == ("timeout", "ran for longer than its limit of 1 s", [])


def test_a_job_whose_wrapper_hangs_is_stopped_from_outside(platform, connect, trace):
    hook = connect(grace_period=0.1)
    platform.hold()
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], Policy(FAST, timeout_sec=2))
    (job,) = platform.live_jobs()
    platform.release()
    wait_for(job.processes)
    wait_for(lambda: job.send_signal(signal.SIGSTOP) or hook.check_stage_status(stage_id).status == "failed")
    assert endings(finish(hook, stage_id)) == [("failed", "timeout")]
    assert job.cause == "killed"


@on("volc")
def test_an_unknown_state_is_no_ending(platform, hook):
    stage_id = hook.submit_stage("s", [TRUE] * 2, FAST)
    odd = next(iter(platform.jobs))
    platform.force_state(odd, "Migrating")
    platform.wait_until_idle()
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1, "completed": 1})
    platform.force_state(odd, "FailedHolding")
    assert endings(finish(hook, stage_id)) == [("failed", "exit_code"), ("completed", None)]


def test_a_deleted_job_is_judged_by_its_record(platform, connect):
    hook = connect(grace_period=1)
    platform.crowd(1)
    stage_id = hook.submit_stage("s", [TRUE, Job(command="exit 4"), Job(command="kill -9 $PPID")], FAST)
    platform.wait_until_idle()
    platform.forget()
    assert [job.reason for job in finish(hook, stage_id).job_statuses] == [None, "exit_code", "lost"]


def test_a_job_that_the_platform_restarts_is_followed(hook, trace):
    job = Job(command=f"{trace.count}; ! mkdir {trace.here}/once", resources={"options": {"retry": True}})
    assert hook.run_stage("s", [job], FAST).success
    assert len(trace.runs()) == 2


def test_a_failed_stop_is_repeated_and_a_hopeless_one_is_admitted(platform, hook, trace):
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
    platform.arm("cancel_fails", times=None)
    assert not hook.cancel_stage(stage_id)
    platform.arm("cancel_fails", times=1)
    assert hook.cancel_stage(stage_id)
    assert not platform.live_jobs()


def test_the_folder_is_removed_on_success_and_missed_when_deleted(platform, connect, trace):
    hook = connect(grace_period=1)
    assert hook.run_stage("s", [TRUE], Policy(FAST, cleanup="on_success")).success
    assert not list(platform.shared.iterdir())
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
    wait_for(trace.runs)
    shutil.rmtree(next(platform.shared.iterdir()))
    with pytest.raises(HpcError, match="has been deleted"):
        finish(hook, stage_id)
    assert not platform.live_jobs()


def test_example_runs_through_airflow_over_ssh(airflow, run_example, platform):
    with Sshd() as sshd:
        run = run_example("example_clusterx", clusterx=sshd.connection("clusterx", python=platform.python, **QUICK))
    assert airflow.xcom(run, "best") == "1e-4"
    assert airflow.xcom(run, "train")["job_statuses"][0]["stdout"] == "training at 1e-3\n"
    assert "Pausing task as DEFERRED" in airflow.log(run, "train")
    assert [each["gpus_per_task"] for each in platform.submissions()] == [1, 1, 1, 0]


@pytest.mark.parametrize("secrets", [{}, {"KEY": "var:licence"}], ids=["plain", "with secrets"])
def test_the_platforms_error_is_stored_only_if_it_cannot_quote_a_secret(platform, hook, monkeypatch, secrets):
    monkeypatch.setenv("AIRFLOW_VAR_LICENCE", "s3cret-licence")
    platform.hold()
    platform.arm("lost_reply")
    ledger = ledger_of(hook, hook.submit_stage("s", [Job(TRUE, secrets=secrets)], FAST))
    assert ("Read timed out" in str(ledger.dump())) == (not secrets)
