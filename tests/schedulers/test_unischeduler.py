"""What is UniScheduler's own, against its stand-in."""

import re
from dataclasses import replace

import pytest

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider._core.schedulers.unischeduler import dialect, replies
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage
from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.rigs.waiting import wait_for
from tests.standins.unischeduler import PROFILES, UniSchedulerStandIn

every_profile = pytest.mark.parametrize("cluster", PROFILES, indirect=True)
HEADER = "JOBID USER STAT QUEUE FROM_HOST EXEC_HOST JOB_NAME SUBMIT_TIME\n"
NAME = "s-hpc-0123456789abcdef"


@pytest.fixture
def cluster(request):
    with UniSchedulerStandIn(PROFILES[getattr(request, "param", "lsf_like")]) as cluster:
        yield cluster


@pytest.fixture
def connect(cluster, make_hook, tmp_path):
    def connect(**extras):
        settings = {"login_setup": cluster.login_setup, "work_dir": str(tmp_path / "work"), **QUICK, **extras}
        return make_hook(UniSchedulerHook, {"conn_type": "unischeduler", "extra": settings})

    return connect


@pytest.fixture
def hook(connect):
    return connect()


def sent(cluster, hook, **job):
    """The one submission that a job gives, as the scheduler took it."""
    result = hook.run_stage("s", [Job(**job)], FAST)
    assert result.success, result.error_message
    (submission,) = cluster.submissions()
    return submission


def asked(submission):
    return {key: value for key, value in submission["options"].items() if key not in ("-J", "-o", "-e")}


def test_resources_become_options(cluster, hook):
    resources = Resources(
        nodes=2, tasks_per_node=2, cpus=3, gpus=4, memory="2GB", walltime="90s", queue="gpu", account="a b"
    )
    resources["options"] = {"x": True, "-m": ["n1", "n2"], "R": "select[mem>5]", "r": False}
    submission = sent(cluster, hook, command="true", resources=resources)
    assert asked(submission) == {
        "-n": "12",
        "-R": "span[ptile=6] rusage[mem=2048/host] select[mem>5]",
        "-M": "4096",
        "-W": "2",
        "-gpgpu": "4",
        "-q": "gpu",
        "-P": "a b",
        "-x": True,
        "-m": "n1 n2",
    }
    assert submission["script"].startswith("#!/bin/bash -l\n")


@pytest.mark.parametrize("cluster", ["terse"], indirect=True)
def test_nothing_is_asked_for_that_was_not_set(cluster, connect):
    submission = sent(cluster, connect(login_shell="false"), command="true", resources={"gpus": 0})
    assert submission["args"][::2] == ["-J", "-o", "-e"]
    assert submission["script"].startswith("#!/bin/bash\n")


def test_gpus_can_count_for_the_whole_job(cluster, connect):
    submission = sent(cluster, connect(gpus_per_host=False), command="true", resources={"nodes": 3, "gpus": 2})
    assert submission["options"]["-gpgpu"] == "6"


def test_a_header_template_serves_the_jobs_that_have_no_header(cluster, connect, tmp_path):
    template = tmp_path / "header"
    hook = connect(header_template=str(template))
    with pytest.raises(InvalidStage, match="header_template cannot be read"):
        hook.run_stage("s", [Job(command="true")], FAST)
    template.write_text("#!/bin/bash\n#JSUB -P {queue_name}\n#JSUB -W 2:00\nexport SITE={cpu_per_node}\n")
    jobs = [
        Job(command='[ "$SITE" = 4 ]', resources={"cpus": 4, "queue": "gpu"}),
        Job(command='[ -z "$SITE" ]', resources={"options": {"header": "#JSUB -P own"}}),
    ]
    assert hook.run_stage("s", jobs, FAST).success
    sent = {(each["options"]["-P"], each["options"].get("-W")) for each in cluster.submissions()}
    assert sent == {("gpu", "120"), ("own", None)}


def test_custom_gpu_line_and_header(cluster, connect):
    header = "#!/bin/sh\n#JSUB -app big -R 'span[hosts=1]'\n#JSUB -P {queue}\nexport SITE=slots-{slots}-${HOME:+home}"
    hook = connect(job_defaults={"resources": {"options": {"header": header}}})
    resources = Resources(cpus=4, gpus=2, queue="gpu", options={"custom_gpu_line": "#JSUB -gpgpu '{gpus} type=A30'"})
    submission = sent(cluster, hook, command='[ "$SITE" = slots-4-home ]', resources=resources)
    expected = {"-n": "4", "-R": "span[hosts=1]", "-gpgpu": "2 type=A30", "-q": "gpu", "-app": "big", "-P": "gpu"}
    assert asked(submission) == expected
    assert submission["script"].startswith("#!/bin/sh\n")


@pytest.mark.parametrize(
    ("job", "remedy"),
    [
        ({"options": {"partition": "x"}}, "takes jsub's options"),
        ({"options": {"J": "a[1-3]"}}, "one job for each element"),
        ({"options": {"cwd": "/tmp"}}, "working_dir"),
        ({"options": {"x": "rm"}}, "takes no value"),
        ({"options": {"ux": "true"}}, "takes no value"),
        ({"options": {"q": True}}, "needs a value"),
        ({"options": {"port": True}}, "needs a value"),
        ({"options": {"m": "a\n#JSUB -x"}}, "one line"),
        ({"options": {"W": "1:10:30"}}, "whole number of minutes"),
        ({"options": {"custom_gpu_line": "-gpgpu 1"}}, "must be a directive"),
        ({"options": {"header": "#JSUB -q {queue}"}}, "leave unset"),
        ({"options": {"header": "#JSUB -n {cores}"}}, "Choose from: nodes"),
        ({"options": {"header": "echo " + "x" * 4000}}, "Move them to setup"),
        ("#JSUB -R 'span[\ntrue", "Mend its quotes"),
        ("#JSUB four\ntrue", "where one of jsub's options should be"),
        ("#JSUB -J a[x]\ntrue", "Write it like name"),
    ],
)
def test_bad_options_are_refused_with_the_remedy(cluster, hook, job, remedy):
    with pytest.raises(InvalidStage, match=remedy):
        hook.run_stage("s", [Job(command=job) if isinstance(job, str) else Job(command="true", resources=job)])
    assert not cluster.calls


@every_profile
def test_a_long_script_keeps_its_directives(cluster, hook, tmp_path):
    (tmp_path / "relax.sh").write_text(
        "#!/bin/bash\n#JSUB -J 景 relax\n#BSUB -n 4 # four\n#JSUB -n 8\n#JSUB -W 48:30\n#JSUB -q normal\n"
        "#JSUB -R 'span[ptile=2] rusage[mem=5&&tmp=9]'\n#JSUB -o log.%J\n" + "# padding\n" * 1000 + "echo $JH_HOSTS\n"
    )
    job = {"script": tmp_path / "relax.sh", "working_dir": tmp_path, "resources": {"queue": "gpu", "memory": "1GB"}}
    submission = sent(cluster, hook, **job)
    needs = "span[ptile=2] rusage[mem=1024/host&&tmp=9]"
    assert asked(submission) == {"-n": "4", "-W": "2910", "-q": "gpu", "-R": needs, "-M": "1024"}
    assert re.fullmatch("relax-hpc-[0-9a-f]{16}", submission["options"]["-J"])
    assert (tmp_path / "log.101").read_text().startswith("node1 2 node2 2\n")


@every_profile
def test_a_scripts_own_array_is_one_job(cluster, hook, trace):
    script = "#JSUB -J part[1-3]\n" + trace.count
    jobs = [Job(name="good", command=script), Job(name="bad", command=f"{script}; mkdir {trace.here}/once")]
    assert endings(hook.run_stage("s", jobs, FAST)) == [("completed", None), ("failed", "exit_code")]
    assert trace.runs() == ["bad"] * 3 + ["good"] * 3


@pytest.mark.parametrize(("cluster", "sends"), [("lsf_like", 1), ("terse", 1), ("old", 12)], indirect=["cluster"])
def test_one_query_covers_all_jobs(cluster, hook, sends):
    cluster.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")] * 12, FAST)
    assert cluster.calls["jsub"] == sends
    cluster.faults.reset()
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 12} and cluster.calls)
    assert cluster.calls == {"jjobs": 1}
    cluster.release()
    assert finish(hook, stage_id).success
    assert bool(cluster.calls["jhist"]) == (sends > 1)


def test_arrays_are_split_at_the_sites_limit_in_an_awkward_folder(cluster, connect, tmp_path):
    cluster.max_array_index = 2
    hook = connect(max_array_size=2, work_dir=str(tmp_path / "100%J $HOME 'x'"))
    result = hook.run_stage("s", [Job(command="true")] * 5, FAST)
    assert result.success, result.error_message
    assert [job.native_id for job in result.job_statuses] == ["101[1]", "101[2]", "102[1]", "102[2]", "103"]


def test_banners_and_a_users_format_change_nothing(cluster, connect, trace):
    cluster.faults.noise("jsub", before="Job <7> is your oldest", times=None)
    cluster.arm("noise", times=None)
    hook = connect(login_setup=[cluster.login_setup, "export JH_JJOBS_FORMAT=stat"])
    (job,) = hook.run_stage("s", [Job(command=trace.count)], FAST).job_statuses
    assert (job.status, job.native_id, trace.runs()) == ("completed", "101", ["job_0"])


@every_profile
def test_a_submission_that_arrives_late_does_not_run_again(cluster, hook, trace):
    cluster.arm("late")
    stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
    assert cluster.deliver_late() == 1
    wait_for(lambda: cluster.jobs["102"].state == "ended")
    trace.go()
    assert finish(hook, stage_id).success
    assert trace.runs() == ["job_0"]


def test_a_lost_reply_in_unfamiliar_words_adopts_the_queued_job(cluster, hook):
    cluster.hold()
    cluster.faults.lose_reply("jsub", stderr="错误 10001", code=255)
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    cluster.release()
    assert finish(hook, stage_id).success
    assert cluster.calls["jsub"] == 1


@pytest.mark.parametrize(("extras", "sends"), [({}, 3), ({"submit_tries": 2}, 2), ({"refusal_pattern": "错误"}, 1)])
def test_a_refusal_in_unfamiliar_words_is_tried_only_so_often(cluster, connect, extras, sends):
    cluster.faults.fail("jsub", "错误 10036", 255, times=None)
    (job,) = connect(**extras).run_stage("s", [Job(command="true")], FAST).job_statuses
    assert (job.reason, cluster.calls["jsub"]) == ("rejected", sends)
    assert "错误 10036" in job.message


def test_an_unknown_queue_is_refused_once(cluster, hook):
    (job,) = hook.run_stage("s", [Job(command="true", resources={"queue": "gpuu"})], FAST).job_statuses
    assert (job.reason, cluster.calls["jsub"]) == ("rejected", 1)
    assert "gpuu" in job.message


def test_jobs_are_fed_in_under_a_cap(cluster, hook, trace):
    cluster.cap(2)
    result = hook.run_stage("s", [Job(command=trace.count)] * 5, FAST)
    assert [(job.status, job.attempts) for job in result.job_statuses] == [("completed", 1)] * 5
    assert len(trace.runs()) == 5


@every_profile
def test_a_job_that_has_left_the_queue_is_judged_by_its_record(cluster, connect):
    hook = connect(grace_period=1)
    cluster.keeps_history = False
    stage_id = hook.submit_stage("s", [Job(command=text) for text in ("true", "exit 4", "kill -9 $PPID")], FAST)
    cluster.wait_until_idle()
    cluster.forget()
    assert [job.reason for job in finish(hook, stage_id).job_statuses] == [None, "exit_code", "lost"]


@every_profile
def test_the_history_outranks_a_record_of_success(cluster, hook):
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, FAST)
    cluster.wait_until_idle()
    list(cluster.jobs.values())[1].cause = "killed"
    cluster.forget()
    assert [job.reason for job in finish(hook, stage_id).job_statuses] == [None, "exit_code"]


def test_a_reused_id_is_neither_believed_nor_killed(cluster, hook, trace):
    stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
    # One that is cancelled before it starts ends by itself.
    wait_for(trace.runs)
    cluster.jobs["101"].name = "somebody_elses"
    hook.cancel_stage(stage_id)
    assert not cluster.calls["jctrl"]
    assert cluster.live_jobs()


@pytest.mark.parametrize("state", ["UNKWN", "NOVEL"])
def test_an_unknown_state_is_no_ending_and_a_zombie_is_lost(cluster, connect, state):
    hook = connect(grace_period=1)
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, Policy(FAST, retry_max=1))
    cluster.force_state("101[1]", state)
    cluster.force_state("101[2]", "ZOMBI")
    cluster.wait_until_idle()
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1, "failed": 1})
    cluster.force_state("101[1]", None)
    assert endings(finish(hook, stage_id)) == [("completed", None), ("failed", "lost")]


def test_a_held_job_is_queued(cluster, hook):
    stage_id = hook.submit_stage("s", [Job(command="true", resources={"options": {"H": True}})], FAST)
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1} and cluster.calls["jjobs"])
    assert hook.cancel_stage(stage_id)


def test_a_requeued_job_is_followed(cluster, hook, trace):
    stage_id = hook.submit_stage("s", [Job(command=f"echo run; {trace.count}; {trace.wait}")], FAST)
    wait_for(trace.runs)
    cluster.requeue("101")
    wait_for(lambda: len(trace.runs()) == 2)
    trace.go()
    (job,) = finish(hook, stage_id).job_statuses
    assert (job.status, job.attempts, job.stdout) == ("completed", 1, "run\nrun\n")


def test_a_failed_kill_is_repeated(cluster, hook, trace):
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
    wait_for(trace.runs)
    cluster.arm("cancel_fails", times=2)
    assert hook.cancel_stage(stage_id)
    assert cluster.calls["jctrl"] >= 3
    assert not cluster.live_jobs()


@pytest.mark.parametrize("cluster", ["lsf_like", "terse"], indirect=True)
def test_running_out_of_time_is_told_even_with_exit_code_zero(cluster, hook, monkeypatch, trace):
    cluster.minute, cluster.kill_grace = 3, 60
    monkeypatch.setattr(dialect, "_MINUTE", 3)
    # Under load the limit could pass before the job has begun, so its clock is started by hand.
    cluster.hold()
    job = Job(command=f"trap 'exit 0' TERM; {trace.count}; sleep 3; touch {trace.here}/go; sleep 300 & wait")
    stage_id = hook.submit_stage("s", [Job(job, resources={"walltime": "1m"})], FAST)
    cluster.jobs["101"].time_limit = None
    cluster.release()
    wait_for((trace.folder / "go").exists)
    cluster.jobs["101"].time_limit = 3
    assert endings(finish(hook, stage_id)) == [("failed", "timeout")]


@pytest.mark.parametrize("options", [{}, {"M": 100}])
def test_a_job_out_of_memory_is_retried_with_more(cluster, hook, options):
    hog = "python3 -c 'import time; x = b\"x\" * 200_000_000; time.sleep(300)'"
    job = Job(command=f'[ "$HPC_ATTEMPT" = 2 ] || {hog}', resources={"memory": "100MB", "options": options})
    assert hook.run_stage("s", [job], Policy(FAST, retry_max=1, max_memory="1GB")).success
    assert [each["options"]["-M"] for each in cluster.submissions()] == ["100", "200"]


def test_missing_commands_name_the_remedy(connect):
    hook = connect(login_setup=None)
    assert "login_setup" in hook.test_connection()[1]
    assert "login_setup" in hook.run_stage("s", [Job(command="true")], FAST).error_message


def test_a_version_that_tells_no_index_is_sent_no_arrays(cluster, hook):
    cluster.quirks = replace(cluster.quirks, version=(6, 1))
    assert hook.run_stage("s", [Job(command="true")] * 2, FAST).success
    assert len(cluster.submissions()) == 2


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (0, "HPC-ASKED 5\n"),
        (255, "HPC-ASKED 5 6\nJob <5> is not found\n"),
        (255, f"HPC-ASKED 5\n{HEADER}connection lost\n"),
        (0, f"{HEADER}5 RUN {NAME}\n"),
    ],
)
def test_a_listing_that_may_not_be_whole_is_an_outage(code, text):
    with pytest.raises(ClusterUnreachable):
        replies.queue_rows(Reply(code, text.encode(), ""), 10)


def test_an_elements_own_row_outranks_the_row_of_those_pending():
    text = f"{HEADER}5 u RUN q h n1 {NAME}[2] Mar 30 15:40 -\n    n2\n5 u PEND q h {NAME} Mar 30 15:40 1\n"
    rows = replies.queue_rows(Reply(0, text.encode(), ""), 3)
    assert [(list(row.elements), row.observation.state) for row in rows] == [([1, 2, 3], "queued"), ([2], "running")]


def test_example_runs_through_airflow(airflow, run_example, cluster):
    with Sshd() as sshd:
        connection = sshd.connection("unischeduler", login_setup=cluster.login_setup, **QUICK)
        run = run_example("example_unischeduler", unischeduler=connection)
    assert airflow.xcom(run, "best") == "x3"
    assert airflow.xcom(run, "sweep")["artifacts"]["x1/energy.txt"] == "4\n"
    assert "Pausing task as DEFERRED" in airflow.log(run, "sweep")
    assert [each["options"].get("-gpgpu") for each in cluster.submissions()] == [None, "1"]
