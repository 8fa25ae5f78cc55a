"""Every way in which a work can end gives a true verdict, and says why."""

import subprocess

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._core.remote import panda_work
from airflow_hpc_provider._core.schedulers.panda.replies import JobRecord, Work
from airflow_hpc_provider._core.schedulers.panda.states import Facts, observe
from tests.contract.suite import FAST, explode, finish
from tests.scale.stages import ledger_of


def test_statuses_without_a_result_all_end_and_none_is_a_success(connect, grid):
    reasons = {
        "Finished": "lost",
        "SubFinished": "node_failure",
        "Failed": "node_failure",
        "Cancelled": "cancelled",
        "Suspended": "cancelled",
        "Expired": "timeout",
        "Missing": "lost",
    }
    for status in reasons:
        grid.force(status, name=f".{status}_")
    jobs = [Job(name=name, command="true") for name in [*reasons, "fine"]]
    result = connect(grace_period=2).run_stage("s", jobs, FAST)
    statuses = {job.name: job for job in result.job_statuses}
    assert {name: job.reason for name, job in statuses.items()} == reasons | {"fine": None}
    assert "published no result" in statuses["Finished"].message
    assert "SubFinished" in statuses["SubFinished"].message
    assert statuses["Finished"].objectives is None


def test_the_grids_failure_outranks_an_exit_code_of_zero(hook, grid):
    grid.force("SubFinished", run=True)
    (job,) = hook.run_stage("s", [Job(command="echo done")], FAST).job_statuses
    assert (job.status, job.reason, job.stdout) == ("failed", "node_failure", "done\n")


def test_a_paused_task_that_idds_has_given_up_is_killed(hook, grid):
    grid.configure(subfinished_task="paused")
    grid.force("SubFinished")
    (job,) = hook.run_stage("s", [Job(command="true")], FAST).job_statuses
    assert (job.reason, grid.works()[0]["task_status"]) == ("node_failure", "aborted")


def test_an_unknown_status_is_waited_for_and_spares_the_others(hook, grid):
    grid.force("Quarantined", name=".odd_")
    stage_id = hook.submit_stage("s", [Job(name="odd", command="true"), Job(command="true")], FAST)
    grid.wait(lambda: hook.check_stage_status(stage_id).completed_jobs)
    status = hook.check_stage_status(stage_id)
    assert (status.status, status.progress, status.counts["completed"]) == ("running", 0.5, 1)


def test_a_late_result_is_waited_for(connect, grid):
    grid.configure(messages_visible=False)
    hook = connect(grace_period=120)
    stage_id = hook.submit_stage("s", [Job(command='echo 7 > "$HPC_OBJECTIVES"')], FAST)
    grid.wait(lambda: hook.check_stage_status(stage_id) and grid.calls()["get_metainfo"])
    assert hook.check_stage_status(stage_id).completed_jobs == 0
    grid.configure(messages_visible=True)
    assert finish(hook, stage_id).job_statuses[0].objectives == 7


@pytest.mark.parametrize("results", ["stomp", "stomp_copied"])
def test_stomp_works_where_it_is_stored_and_is_explained_where_not(connect, grid, results):
    grid.configure(results=results)
    hook = connect(grace_period=2 if results == "stomp" else 60)
    assert "STOMP" in hook.test_connection()[1]
    (job,) = hook.run_stage("s", [Job(command="true")], FAST).job_statuses
    if results == "stomp":
        assert job.reason == "lost"
        assert "over STOMP" in job.message
        assert "asyncresult channel" in job.message
    else:
        assert job.status == "completed"


def test_walltime_ends_a_job_and_a_retry_gets_more(hook, grid):
    job = Job(command="exec sleep 300", resources={"walltime": "1s"})
    (status,) = hook.run_stage("s", [job], Policy(FAST, retry_max=1, max_walltime="1h")).job_statuses
    assert (status.reason, status.attempts) == ("timeout", 2)
    assert status.message == "ran for longer than its walltime of 2 s"
    assert [len(work["jobs"]) for work in grid.works()] == [1, 1]


@pytest.mark.parametrize(
    ("record", "state", "said"),
    [
        ({"pilotErrorCode": 1150, "pilotErrorDiag": "Looping job killed by pilot"}, "node_failure", "Looping job"),
        ({"pilotErrorCode": 1213, "pilotErrorDiag": "Reached batch system time limit"}, "timeout", "time limit"),
        ({"pilotErrorCode": 1235, "pilotErrorDiag": "Job has exceeded the memory limit"}, "out_of_memory", "1235"),
        ({"pilotErrorDiag": None, "jobDispatcherErrorDiag": "lost heartbeat"}, "node_failure", "says: lost heartbeat"),
        ({"transExitCode": "255"}, "node_failure", "super users"),
    ],
)
def test_a_failed_task_is_explained_by_its_job_record(record, state, said):
    status = {"attributes": {"_name_": "Failed"}}
    work = Work(transform_name="w", transform_id=1, transform_workload_id=7, transform_status=status)
    seen = observe(Facts(work, job=JobRecord(jediTaskID=7, **record)))
    assert seen.state == state
    assert said in seen.note


def test_a_quiet_job_keeps_touching_a_file_for_the_pilot(tmp_path, monkeypatch):
    monkeypatch.setattr(panda_work, "HEARTBEAT_SECONDS", 0.01)
    twice = "for _ in 1 2; do until rm heartbeat 2>/dev/null; do sleep 0.01; done; done; exit 3"
    with subprocess.Popen(["timeout", "120", "bash", "-c", twice], cwd=tmp_path) as job:
        assert panda_work.wait_with_heartbeat(job, str(tmp_path / "heartbeat"), 0) == 3


def test_a_failure_carries_the_remote_error_and_the_workflow_is_closed(hook, grid):
    (job,) = hook.run_stage("s", [Job(function=explode)], FAST).job_statuses
    assert (job.status, job.return_code) == ("failed", 1)
    assert "ValueError: the mesh is tangled" in job.stderr
    assert job.work_dir == f"panda://task/{grid.works()[0]['workload_id']}"
    assert [request["commands"] for request in grid.requests()] == [["close"]]


def test_a_node_that_cannot_fetch_the_sandbox_is_the_grids_failure(hook, grid):
    grid.fault("download", "refused", times=None, caller="job")
    (job,) = hook.run_stage("s", [Job(command="true")], FAST).job_statuses
    assert job.reason == "node_failure"
    assert "code 255" in job.message


def test_what_a_message_cannot_carry_fails_its_job_alone(hook, tmp_path):
    big = {"path": "big.bin", "download_to": tmp_path / "got"}
    jobs = [
        Job(command="head -c 2000000 /dev/urandom > big.bin; echo 1 > out.txt", outputs=[big, "out.txt"]),
        Job(command="printf '\\0' > raw.bin", outputs="raw.bin"),
        Job(command="head -c 2000000 /dev/zero > big.bin", outputs=[big]),
        Job(command="echo 4 > out.txt", outputs="out.txt", working_dir=tmp_path / "elsewhere"),
    ]
    result = hook.run_stage("s", jobs, FAST)
    assert [job.reason for job in result.job_statuses] == ["bad_output", "bad_output", None, None]
    assert "'big.bin'" in result.job_statuses[0].message
    assert "grid storage" in result.job_statuses[0].message
    assert "download_to" in result.job_statuses[1].message
    assert result.artifacts == {
        "job_0/out.txt": "1\n",
        "job_2/big.bin": {"location": str(tmp_path / "got/job_2/big.bin"), "size": 2_000_000},
        "job_3/out.txt": "4\n",
    }


def test_a_look_costs_the_same_few_calls_for_many_jobs(hook, grid):
    grid.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")] * 20, FAST)
    before = grid.calls()
    assert (before["upload"], before["submit"], before["submit_work"]) == (1, 1, 20)
    grid.wait(lambda: len(grid.works()) == 20 and all(work["workload_id"] for work in grid.works()))
    portal.run(hook._watcher.scheduler.poll([ledger_of(hook, stage_id)]))
    assert grid.calls() - before == {"get_requests": 1, "get_messages": 1, "task/get_status": 4}
