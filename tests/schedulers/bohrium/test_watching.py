import asyncio
import dataclasses

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider._core.engine.state.store import FolderStore, save_ledger
from airflow_hpc_provider._core.model.observations import LogRequest
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.bohrium import states
from airflow_hpc_provider._core.schedulers.bohrium.scheduler import BohriumScheduler
from airflow_hpc_provider._core.staging import parcel
from airflow_hpc_provider._core.staging.verdict import verdict
from tests.contract.suite import endings, finish
from tests.rigs.waiting import wait_for
from tests.scale.stages import ledger_of
from tests.standins.bohrium import PROFILES
from tests.standins.bohrium.wire import Failure

FAST = {"poll_interval": 0.2}
every_profile = pytest.mark.parametrize("bohrium", PROFILES, indirect=True)


def ask(bohrium, question, **extras):
    """Run `question(scheduler)` on a scheduler of its own."""

    async def run():
        extra = bohrium.connection(**extras)["extra"]
        scheduler = BohriumScheduler(Endpoint(host=bohrium.url, password=bohrium.access_key, extra=extra))
        try:
            return await question(scheduler)
        finally:
            await scheduler.close()

    return asyncio.run(run())


def look_again(bohrium, hook, stage_id, call="list", times=3):
    goal = bohrium.calls[call] + times
    wait_for(lambda: hook.check_stage_status(stage_id) and bohrium.calls[call] >= goal)
    return hook.check_stage_status(stage_id).counts


@every_profile
def test_a_look_costs_one_query_for_each_page_of_a_group(bohrium, hook):
    bohrium.hold()
    ledger = ledger_of(hook, hook.submit_stage("s", [Job(command="true")] * 12, FAST))

    async def settled_look(scheduler):
        for _ in range(3):
            await scheduler.poll([ledger])
        bohrium.calls.clear()
        return await scheduler.poll([ledger])

    (look,) = ask(bohrium, settled_look)
    assert [seen.state for seen in look.values()] == ["queued"] * 12
    assert bohrium.calls == {"list": -(-12 // bohrium.quirks.page_limit)}
    assert len(bohrium.api.groups) == 1


def test_jobs_need_no_group(bohrium, hook_with):
    assert hook_with(grouped=False).run_stage("s", [Job(command="true")], FAST).success
    assert bohrium.calls["group"] == bohrium.calls["list"] == 0


@pytest.mark.parametrize("abruptly", [False, True])
def test_terminated_job_is_no_success_though_bohrium_says_finished(bohrium, hook, trace, abruptly):
    job = Job(command=f"trap 'exit 0' TERM; {trace.linger}", resources={"options": {"ignore_exit_code": True}})
    stage_id = hook.submit_stage("s", [job], FAST)
    wait_for(trace.runs)
    (running,) = bohrium.live_jobs()
    with bohrium.lock:
        running.cause, running.notes["force"] = "terminated", abruptly
    assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")]


def test_exit_code_is_ignored_only_on_request(hook):
    lenient = {"options": {"ignore_exit_code": True}}
    jobs = [
        Job(command="exit 3"),
        Job(command="echo 7 > $HPC_OBJECTIVES; exit 3", resources=lenient),
        Job(command="exit 3", resources=lenient, outputs="absent"),
    ]
    statuses = hook.run_stage("s", jobs, FAST).job_statuses
    assert [(job.reason, job.return_code) for job in statuses] == [("exit_code", 3), (None, 3), ("missing_output", 3)]
    assert statuses[1].objectives == 7


@pytest.mark.parametrize("bohrium", ["newer"], indirect=True)
def test_failure_before_the_wrapper_shows_bohriums_own_log(hook):
    options = {"header": "echo no licence >&2; exit 9", "ignore_exit_code": True}
    (job,) = hook.run_stage("s", [Job(command="true", resources={"options": options})], FAST).job_statuses
    assert (job.reason, job.return_code, job.stderr) == ("exit_code", 9, "no licence\n")


@pytest.mark.parametrize("bohrium", ["older", "newer"], indirect=True)
def test_walltime_is_a_timeout(bohrium, hook):
    bohrium.minute = 1
    (job,) = hook.run_stage("s", [Job(command="sleep 300", resources={"walltime": "1m"})], FAST).job_statuses
    assert job.reason == "timeout"
    assert ("Bohrium says: exceeded the maximum run time" in job.message) != bohrium.quirks.terminates_at_limit


def test_unknown_status_and_incomplete_detail_decide_nothing(bohrium, hook):
    bohrium.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, FAST)
    odd = min(bohrium.jobs)
    bohrium.force_state(odd, 42)
    bohrium.release()
    wait_for(lambda: hook.check_stage_status(stage_id).counts == {"queued": 1, "completed": 1})
    bohrium.arm("incomplete_detail", None)
    bohrium.force_state(odd, None)
    assert look_again(bohrium, hook, stage_id, times=5) == {"queued": 1, "completed": 1}
    bohrium.lift()
    assert finish(hook, stage_id).success


@every_profile
def test_deleted_job_is_lost_and_not_run_again(bohrium, hook):
    stage_id = hook.submit_stage("s", [Job(command="true")], Policy(FAST, retry_max=1))
    bohrium.wait_until_idle()
    bohrium.forget()
    assert endings(finish(hook, stage_id)) == [("failed", "lost")]
    assert bohrium.calls["add"] == 1


def test_job_with_our_id_but_not_our_token_is_left_alone(bohrium, hook):
    bohrium.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    (job,) = bohrium.live_jobs()
    job.name = "renamed"
    assert look_again(bohrium, hook, stage_id, "detail", 8) == {"queued": 1}
    job.notes["group"] = dataclasses.replace(job.notes["group"], ids={"groupId": 1, "jobGroupId": 2})
    hook.cancel_stage(stage_id)
    assert bohrium.live_jobs() == [job]


def test_rescheduled_job_is_judged_by_its_last_run(bohrium, hook, trace):
    command = f'{trace.count}; if [ $(wc -l < {trace.here}/runs) = 1 ]; then sleep 300; fi; echo 2 > "$HPC_OBJECTIVES"'
    stage_id = hook.submit_stage("s", [Job(command=command)], FAST)
    wait_for(trace.runs)
    bohrium.requeue(min(bohrium.jobs))
    (job,) = finish(hook, stage_id).job_statuses
    assert (job.status, job.attempts, job.objectives, len(trace.runs())) == ("completed", 1, 2, 2)


def test_cancel_terminates_what_runs_and_kills_what_waits(bohrium, hook_with, trace):
    bohrium.slots = 1
    hook = hook_with(grace_period=60)
    stage_id = hook.submit_stage("s", [Job(command=f"echo so far; {trace.linger}")] * 2, FAST)
    wait_for(trace.runs)
    bohrium.hold()
    bohrium.arm("cancel_fails")
    assert hook.cancel_stage(stage_id)
    assert [job.cause for job in bohrium.jobs.values()] == ["terminated", "killed"]
    assert [job.stdout for job in finish(hook, stage_id).job_statuses] == ["so far\n", None]


def test_job_that_outlives_terminate_is_killed(bohrium, hook, trace):
    bohrium.api.terminate = lambda request, job: None
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
    wait_for(trace.runs)
    assert hook.cancel_stage(stage_id)
    assert (bohrium.calls["terminate"], bohrium.live_jobs()) == (1, [])


@every_profile
def test_live_log_gives_only_what_is_new_and_only_so_much(bohrium, hook, trace):
    command = f"echo one; {trace.count}; {trace.wait}; seq 200000; {trace.linger}"
    ledger = ledger_of(hook, hook.submit_stage("s", [Job(command=command)], FAST))

    def read(offset, **extras):
        request = LogRequest(ledger.submissions[0], 0, "stdout", offset, 10_000)
        return ask(bohrium, lambda scheduler: scheduler.staging.read_logs([(ledger, request)]), **extras)[0]

    wait_for(trace.runs)
    first = read(0)
    assert first.data == b"one\n"
    assert read(first.end) is read(0, output_log=False) is None
    trace.go()
    wait_for(lambda: len(trace.runs()) == 2)
    bohrium.calls.clear()
    second = read(first.end)
    assert second.data.endswith(b"199999\n200000\n")
    assert len(second.data) == 10_000
    assert bohrium.calls["log"] <= 20
    assert read(second.end) is None
    bohrium.arm("log_fails")
    assert read(0) is None


@pytest.mark.parametrize(
    ("detail", "record", "state"),
    [
        ({"status": 2}, "code=0 term=0", "completed"),
        ({"status": 2}, "code=1 term=0", "exit_code"),
        ({"status": 2}, None, "cancelled"),
        ({"status": 5}, "code=0 term=0", "cancelled"),
        ({"status": 2, "webStatus": 5}, "code=0 term=0", "cancelled"),
        ({"status": -1}, "code=0 term=0", "lost"),
        ({"status": -1, "errorInfo": "OOMKilled"}, "code=0 term=0", "out_of_memory"),
        ({"status": -1, "errorInfo": "spot instance was reclaimed"}, None, "preempted"),
        ({"status": -1, "errorInfo": "node failure"}, None, "node_failure"),
        ({"status": -1, "spendTime": 600}, "code=143 term=1", "timeout"),
        ({"status": -1, "spendTime": 600}, "code=1 term=0", "exit_code"),
        ({"status": 2, "spendTime": 600}, "code=143 term=1", "timeout"),
        ({"status": 2, "spendTime": 600}, "code=0 term=0", "completed"),
    ],
)
def test_verdict(detail, record, state):
    line = f"1 {record} timeout=0 missing=0 restarts=0 parts=1 run=0 objectives=-1 start=1 end=2\n"
    submission = Submission(slots={0}, attempt=1, try_number=1, submitted_at=0, handle={"minutes": 10})
    assert verdict(states.evidence(detail, parcel.parse_verdict(line.encode()), submission)).state == state


@pytest.mark.parametrize(
    ("status", "record", "ran", "state"),
    [
        (2, "code=143 term=1", 595, "timeout"),
        (-1, "code=143 term=1", 595, "timeout"),
        (5, "code=143 term=1", 600, "timeout"),
        (2, "code=143 term=1", 500, "cancelled"),
        (2, "code=0 term=0", 595, "completed"),
    ],
)
def test_the_jobs_own_clock_tells_a_timeout_while_spend_time_is_short(status, record, ran, state):
    line = f"1 {record} timeout=0 missing=0 restarts=0 parts=1 run=0 objectives=-1 start=1000 end={1000 + ran}\n"
    submission = Submission(slots={0}, attempt=1, try_number=1, submitted_at=0, handle={"minutes": 10})
    detail = {"status": status, "spendTime": 480}
    assert verdict(states.evidence(detail, parcel.parse_verdict(line.encode()), submission)).state == state


@pytest.mark.parametrize("bohrium", ["newer"], indirect=True)
def test_a_host_that_lists_logs_and_terminates_only_under_v4(bohrium, hook_with, trace):
    bohrium.quirks = dataclasses.replace(bohrium.quirks, v1_detail=False, v1_watching=False)
    hook = hook_with(grace_period=60)
    stage_id = hook.submit_stage("s", [Job(command=f"echo so far; {trace.linger}")], FAST)
    wait_for(trace.runs)
    ledger = ledger_of(hook, stage_id)
    request = LogRequest(ledger.submissions[0], 0, "stdout", 0, 100)
    wait_for(lambda: ask(bohrium, lambda scheduler: scheduler.staging.read_logs([(ledger, request)]))[0])
    assert hook.cancel_stage(stage_id)
    assert [job.cause for job in bohrium.jobs.values()] == ["terminated"]
    assert bohrium.calls["list"]


def test_every_status_is_known():
    live = {status: states.while_live({"status": status}) for status in range(-1, 10)}
    assert [status for status, seen in live.items() if seen is None] == [-1, 2, 5]
    assert [status for status, seen in live.items() if seen and seen.state == "queued"] == [0, 3, 9]
    assert [status for status, seen in live.items() if seen and seen.state == "running"] == [1, 4, 6, 7, 8]
    assert states.while_live({"status": 2, "webStatus": 8}).state == "running"


def test_a_job_that_only_web_status_calls_stopped_has_ended(bohrium, hook):
    bohrium.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    bohrium.force_state(min(bohrium.jobs), (1, 5))
    assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")]


@pytest.mark.parametrize(("bohrium", "reason"), [("newer", None), ("mixed", "lost")], indirect=["bohrium"])
def test_a_host_without_the_sdks_detail_still_gives_verdicts(bohrium, hook, reason):
    bohrium.quirks = dataclasses.replace(bohrium.quirks, v1_detail=False)
    good, bad = hook.run_stage("s", [Job(command="true"), Job(command="exit 3")], FAST).job_statuses
    assert (good.reason, bad.reason) == (reason, "exit_code")
    assert not reason or "no link" in good.message


def test_jobs_that_cannot_be_stopped_do_not_cut_the_cancel_short(bohrium, hook_with):
    bohrium.hold()
    hook = hook_with(parallel_requests=1)
    stage_id = hook.submit_stage("s", [Job(command="true")] * 10, FAST)
    stuck, kill = sorted(bohrium.jobs)[:8], bohrium.api.kill

    def kill_the_others(request, job):
        if job.id in stuck and len(bohrium.live_jobs()) > 8:
            raise Failure("internal error")
        kill(request, job)

    bohrium.api.kill = kill_the_others
    assert hook.cancel_stage(stage_id)
    assert not bohrium.live_jobs()


def test_a_job_is_killed_if_terminate_keeps_failing(bohrium, hook, trace):
    def terminate(request, job):
        raise Failure("internal error")

    bohrium.api.terminate = terminate
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
    wait_for(trace.runs)
    assert hook.cancel_stage(stage_id)
    assert [job.cause for job in bohrium.jobs.values()] == ["killed"]


def test_a_secret_that_bohriums_error_quotes_is_masked_and_never_stored(bohrium, hook, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_LICENCE", "s3cret-licence")
    bohrium.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    hook._close()
    # As an operator notes it, when a template has read the variable.
    ledger = ledger_of(hook, stage_id)
    ledger.templated = ["var:licence"]
    save_ledger(FolderStore(hook.state_dir / stage_id), ledger)
    (job,) = bohrium.jobs.values()
    job.notes["error_info"] = "cannot mount /bohr/s3cret-licence/v1"
    bohrium.kill(job.id)

    (status,) = finish(hook, stage_id).job_statuses

    assert status.message.endswith("Bohrium says: cannot mount /bohr/***/v1")
    assert "s3cret" not in str(ledger_of(hook, stage_id).dump())
