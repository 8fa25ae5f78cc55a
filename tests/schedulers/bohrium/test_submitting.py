import logging
import os
import shutil

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage, OutcomeUnknown
from airflow_hpc_provider.hooks.bohrium import BohriumHook
from tests.contract.suite import endings, finish
from tests.standins.bohrium import PROFILES
from tests.standins.bohrium.wire import Failure

FAST = {"poll_interval": 0.2}
every_profile = pytest.mark.parametrize("bohrium", PROFILES, indirect=True)


def crash_at(owner, call, hook, folder):
    """Copy the ledgers as that call arrives, which is what a crash would leave. Gives a hook on the copy."""
    real = getattr(owner, call)

    def copying(*arguments):
        setattr(owner, call, real)
        shutil.copytree(hook.state_dir, folder)
        return real(*arguments)

    copying.__name__ = call
    setattr(owner, call, copying)
    return BohriumHook(hook.conn_id, state_dir=folder)


def fail_once(owner, call, failure, *, takes_effect=False):
    real = getattr(owner, call)

    def failing(*arguments):
        setattr(owner, call, real)
        if takes_effect:
            real(*arguments)
        raise failure

    setattr(owner, call, failing)


@every_profile
def test_add_that_arrives_late_is_adopted(bohrium, hook_with, trace):
    bohrium.arm("late")
    answer = bohrium.api.answer

    def deliver_after_some_looks(request):
        if bohrium.calls["detail"] >= 3:
            bohrium.deliver_late()
        return answer(request)

    bohrium.api.answer = deliver_after_some_looks
    assert hook_with(grace_period=60).run_stage("s", [Job(command=trace.count)], FAST).success
    assert (bohrium.calls["create"], bohrium.calls["add"], trace.runs()) == (1, 1, ["job_0"])


@every_profile
def test_add_that_never_shows_is_not_repeated(bohrium, hook):
    bohrium.arm("lost_request")
    with pytest.raises(OutcomeUnknown, match=r"job \d+ was started.*not sent again"):
        hook.run_stage("s", [Job(command="true")], Policy(FAST, retry_max=3))
    assert (bohrium.calls["add"], bohrium.submissions()) == (1, [])


def test_internal_error_from_add_is_no_refusal(bohrium, hook, trace):
    fail_once(bohrium.api, "add", Failure("rpc error: context deadline exceeded"), takes_effect=True)
    assert hook.run_stage("s", [Job(command=trace.count)], FAST).success
    assert (bohrium.calls["add"], trace.runs()) == (1, ["job_0"])


def test_crash_between_create_and_add_sends_the_job_afresh(bohrium, hook, trace, tmp_path):
    heir = crash_at(bohrium.storage, "upload", hook, tmp_path / "crashed")
    bohrium.arm("refused")
    stage_id = hook.submit_stage("s", [Job(command=trace.count)], FAST)
    assert finish(heir, stage_id).success
    assert (len(bohrium.submissions()), trace.runs()) == (1, ["job_0"])


def test_crash_before_the_reply_to_add_adopts_the_job(bohrium, hook, trace, tmp_path):
    heir = crash_at(bohrium.api, "add", hook, tmp_path / "crashed")
    stage_id = hook.submit_stage("s", [Job(command=trace.count)], FAST)
    assert finish(heir, stage_id).success
    assert (bohrium.calls["add"], trace.runs()) == (1, ["job_0"])


def test_cap_is_waited_for_without_spending_a_retry(bohrium, hook, trace):
    bohrium.cap(2)
    bohrium.hold()
    stage_id = hook.submit_stage("s", [Job(command=trace.count)] * 4, FAST)
    assert len(bohrium.live_jobs()) == 2
    bohrium.release()
    assert [(job.status, job.attempts) for job in finish(hook, stage_id).job_statuses] == [("completed", 1)] * 4
    assert len(trace.runs()) == 4


def test_limit_that_cannot_clear_fails_at_once(bohrium, hook):
    fail_once(bohrium.api, "add", Failure("diskSize exceeds the limit"))
    result = hook.run_stage("s", [Job(command="true")] * 2, FAST)
    assert endings(result) == [("failed", "rejected"), ("completed", None)]
    assert "diskSize exceeds the limit" in result.error_message


def test_many_failures_before_add_are_only_an_outage(bohrium, hook_with):
    create = bohrium.api.create

    def broken_at_first(request):
        if bohrium.calls["create"] <= 9:
            raise Failure("internal error")
        return create(request)

    bohrium.api.create = broken_at_first
    assert hook_with(min_poll_interval=0.001).run_stage("s", [Job(command="true")], {"poll_interval": 0.05}).success
    assert bohrium.calls["add"] == 1


def test_rate_limit_and_failed_upload_are_ridden_out(bohrium, hook):
    bohrium.arm("rate_limited")
    bohrium.arm("upload_fails")
    assert hook.run_stage("s", [Job(command="true")], FAST).success
    assert (bohrium.calls["upload"], bohrium.calls["add"]) == (2, 1)


def test_large_upload_goes_in_parts_and_keeps_its_mode(bohrium, hook_with, tmp_path):
    bohrium.max_upload_bytes = 2**20
    data = os.urandom(5 * 2**19)
    (tmp_path / "data.bin").write_bytes(data)
    (tmp_path / "tool").write_text("#!/bin/sh\ncp data.bin copy.bin\n")
    (tmp_path / "tool").chmod(0o755)
    job = Job(
        command="./tool",
        inputs=[tmp_path / "data.bin", tmp_path / "tool"],
        outputs=[{"path": "copy.bin", "download_to": tmp_path / "got"}],
    )
    assert "part_size" in hook_with().run_stage("s", [job], FAST).error_message
    assert hook_with(part_size="1MB").run_stage("s", [job], FAST).success
    assert bohrium.calls["multipart_part"] == 3
    assert (tmp_path / "got/job_0/copy.bin").read_bytes() == data


@pytest.mark.parametrize("bohrium", ["newer"], indirect=True)
def test_no_credential_reaches_a_log_the_ledger_or_a_result(bohrium, hook_with, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "httpx")
    bohrium.app_key = "app-0123456789"
    monkeypatch.setattr(BohriumHook, "log", logging.getLogger("hook"))
    hook = hook_with(app_secret=bohrium.app_key)
    fail_once(bohrium.api, "add", Failure(f"key {bohrium.access_key} of {bohrium.app_key} may not"))
    result = hook.run_stage("s", [Job(command="true", env={"PASSWORD": "hunter2"})] * 2, FAST)
    assert "key *** of *** may not" in result.error_message

    storage = [request for request in bohrium.requests if request.host == "storage"]
    grants = {request.bearer or request.query["signature"] for request in storage}
    (ledger,) = hook.state_dir.glob("*/ledger*")
    assert "Submitted" in caplog.text
    assert not any("x-app-key" in request.headers for request in storage)
    for secret in (bohrium.access_key, bohrium.app_key, "hunter2", *grants):
        assert secret not in caplog.text + ledger.read_text() + result.model_dump_json()


def test_wrong_key_fails_at_once(bohrium, hook):
    hook.test_connection()
    hook = BohriumHook(hook.conn_id, hook.state_dir)
    bohrium.access_key = "another-key"
    ok, message = hook.test_connection()
    assert not ok
    assert "Check the access key" in message
    with pytest.raises(ClusterUnreachable, match="AccessKey Invalid"):
        hook.run_stage("s", [Job(command="true")], FAST)
    assert bohrium.calls == {"check_key": 3}


@pytest.mark.parametrize(
    ("extras", "remedy"), [({"api_version": "v4"}, "api_version"), ({"project_id": 9}, "member of that project")]
)
def test_wrong_connection_is_explained_before_any_job(bohrium, hook_with, extras, remedy):
    with pytest.raises(InvalidStage, match=remedy):
        hook_with(**extras).run_stage("s", [Job(command="true")], FAST)
    assert not bohrium.calls["create"]


def test_resources_and_options_reach_bohrium(bohrium, hook_with):
    options = {
        "machine_type": ["c2_m4_cpu", "1 * NVIDIA V100_32g", "c32_m128_4 * NVIDIA V100"],
        "job_name": "DP GEN",
        "header": ["#!/bin/bash -l", "export FROM_HEADER=yes", "cd /"],
        "platform": "sugon",
        "log_files": ["train.log", "train.log"],
        "disk_size": 50,
        "on_demand": True,
        "max_reschedule_times": 3,
        "dataset_path": "/bohr/water/v1",
        "region": "north",
        "checkpoint_time": 30,
        "checkpoint_files": "model.ckpt",
        "download_path": "/personal/out",
        "real_user_id": 5,
        "session_id": "abc",
    }
    resources = {"gpus": 1, "nodes": 2, "walltime": "61s", "image": "images.example.org/dp:3", "account": "4242"}
    job = Job(command="echo $FROM_HEADER", resources={**resources, "options": options})
    (status,) = hook_with(project_id=9, sandbox=True).run_stage("s", [job], FAST).job_statuses
    assert (status.status, status.stdout) == ("completed", "yes\n")
    (body,) = bohrium.submissions()
    expected = {
        "cmd": "bash -l run.sh",
        "scassType": "1 * NVIDIA V100_32g",
        "imageName": "images.example.org/dp:3",
        "projectId": 4242,
        "platform": "sugon",
        "nnode": 2,
        "maxRunTime": 2,
        "diskSize": 50,
        "onDemand": 1,
        "maxRescheduleTimes": 3,
        "datasetPath": ["/bohr/water/v1"],
        "region": "north",
        "checkpointTime": 30,
        "checkpointFiles": ["jobs/0/work/model.ckpt"],
        "downloadPath": "/personal/out",
        "realUserId": 5,
        "sessionId": "abc",
    }
    assert {key: body[key] for key in expected} == expected
    assert body["jobName"].startswith("DP_GEN-hpc-")
    assert body["logFiles"].count("jobs/0/work/train.log") == body["outFiles"].count("jobs/0/work/train.log") == 1
    assert bohrium.jobs[status.native_id].notes["sandbox"]


def test_in_the_sandbox_a_lost_reply_is_looked_up_and_the_job_cancelled(bohrium, hook_with):
    bohrium.hold()
    bohrium.arm("lost_reply")
    hook = hook_with(sandbox=True)
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    assert hook.cancel_stage(stage_id)
    assert [job.native_id for job in finish(hook, stage_id).job_statuses] == list(bohrium.jobs)
    assert (bohrium.calls["create"], bohrium.live_jobs()) == (1, [])


def test_an_id_that_cannot_be_read_makes_one_record_and_no_more(bohrium, hook):
    create = bohrium.api.create
    bohrium.api.create = lambda request: create(request) | {"jobId": "job/1"}
    result = hook.run_stage("s", [Job(command="true")], FAST)
    assert (endings(result), bohrium.calls["create"]) == ([("failed", "rejected")], 1)
