"""What users, workers and the cluster can do to a running task, under a real Airflow on a real Slurm."""

import shutil
import signal

import pytest

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from tests.operators.scenes import MARKS, TASK, side_by_side

pytestmark = MARKS


def running(scene, code="", **arguments):
    """Start a task, and wait until its two jobs run and are watched."""
    scene.start(code, **arguments)
    scene.wait_for_runs(a=1, b=1)
    if arguments.get("deferrable", True):
        scene.wait_until_watched()
    else:
        scene.wait_for_looks(1)


# The slowest come first.


@side_by_side
def test_worker_given_up_for_lost_leaves_the_jobs_to_the_retry_when_it_wakes(scene):
    running(scene, deferrable=False, retries=1)
    worker = scene.worker()
    supervisor = worker.parent()
    supervisor.suspend()
    try:
        scene.wait_for_log("attaching to 2 live")
    finally:
        supervisor.resume()
    scene.wait(lambda: not worker.is_running())
    scene.succeeds(tries=2, a=1, b=1)


@side_by_side
def test_dagrun_timeout_cancels(scene):
    running(scene)
    scene.define(dag="dagrun_timeout=timedelta(seconds=1)")
    scene.wait_for_state("skipped")
    scene.wait_until_no_jobs()
    assert scene.runs() == {"a": 1, "b": 1}


@pytest.mark.parametrize("deferrable", [True, False])
@side_by_side
def test_execution_timeout_counts_from_the_start_of_the_try(scene, deferrable):
    """The first job keeps failing, so the task is resumed again and again, each time well within its limit."""
    jobs = [{"name": "restless", "command": "sleep 3; false"}, scene.job("b")]
    scene.start("execution_timeout=timedelta(seconds=40)", jobs=jobs, policy={"retry_max": 999}, deferrable=deferrable)
    scene.ends("failed", b=1)
    assert "AirflowTaskTimeout: The task's execution_timeout has passed" in scene.log()
    assert scene.statuses()["b"] == "cancelled"


@side_by_side
def test_crashing_trigger_costs_no_job_and_the_worker_takes_over(scene):
    scene.start(operator="CrashingOperator")
    scene.wait(lambda: scene.log().count("The trigger stopped") == 3)
    scene.wait_for_looks(1)
    scene.succeeds(a=1, b=1)
    assert "this trigger is broken" in scene.log()


# Ending a task


@pytest.mark.parametrize("state", ["failed", "success"])
@side_by_side
def test_marking_cancels_over_a_slow_link(scene, state):
    running(scene)
    scene.link.delay = 0.6
    scene.link.cut()
    scene.mark(state)
    scene.wait_until_no_jobs()
    scene.wait(lambda: scene.airflow.xcom(scene.run, TASK, "stage_status")["counts"] == {"cancelled": 2})
    assert f"{scene.native_id()} must go" in scene.log()


@side_by_side
def test_marking_a_mapped_task_cancels_only_its_own_jobs(scene):
    scene.connect()
    shared = "task_id='stage', conn_id=NAME, stage_name=NAME, policy=Policy(poll_interval=2)"
    scene.write(f"SlurmOperator.partial({shared}).expand(job={[scene.job('a'), scene.job('b')]!r})")
    scene.trigger()
    scene.wait_for_runs(a=1, b=1)
    scene.airflow.wait_until_watched(scene.run, TASK, map_index=1)
    scene.airflow.mark(scene.run, TASK, "failed", map_index=1)
    scene.wait(lambda: len(scene.live_jobs()) == 1)
    scene.release()
    scene.airflow.wait_for_task(scene.run, TASK, "success", map_index=0)


@side_by_side
def test_cancel_on_kill_false_leaves_the_jobs(scene):
    running(scene, cancel_on_kill=False)
    scene.mark("failed")
    scene.wait_for_log("trigger completed")
    assert len(scene.live_jobs()) == 2
    assert not scene.faults.calls("scancel")


@side_by_side
def test_marking_during_an_outage_logs_the_ids_and_cancels_when_it_is_over(scene):
    running(scene)
    scene.link.refuse()
    scene.mark("failed")
    scene.wait_for_log(f"The cancelling of {scene.native_id()} is unconfirmed")
    assert len(scene.live_jobs()) == 2
    scene.link.restore()
    scene.wait_until_no_jobs()


@side_by_side
def test_marking_a_task_on_a_worker_cancels_though_the_worker_is_killed_before_it_can(scene):
    running(scene, deferrable=False)
    # Past its first XComs, the worker has nothing to finish before it reads the task's state.
    scene.wait_for_log("2 running")
    scene.wait_for_looks()
    scene.faults.delay("squeue", 6, times=None)
    scene.mark("failed")
    scene.wait_until_no_jobs()
    assert f"{scene.native_id()} must go" in scene.log()


@side_by_side
def test_marking_while_the_submit_reply_is_awaited_cancels(scene):
    fault = scene.faults.hang("sbatch", run_first=True)
    scene.start()
    scene.wait_for_runs(a=1, b=1)
    scene.mark("failed")
    scene.wait_until_no_jobs()
    assert fault.fired == 1


# Clearing


@side_by_side
def test_clear_cancels_the_old_jobs_before_the_new_ones_start(scene):
    running(scene)
    scene.clear()
    scene.wait_for_runs(a=2, b=2)
    scene.wait_until_watched(try_number=2)
    scene.wait_for_looks()
    scene.succeeds(tries=2, a=2, b=2)


@side_by_side
def test_clear_just_after_a_lost_reply_shuts_out_the_late_twin(scene):
    twin = scene.faults.late_twin("sbatch")
    outage = scene.faults.fail("squeue", times=None)
    scene.start()
    scene.wait_until_watched()
    scene.clear()
    scene.wait_for_state("running", "deferred", try_number=2)
    outage.lift()
    scene.wait_for_runs(a=1, b=1)
    twin.lift()
    scene.wait(lambda: twin.ran and len(scene.live_jobs()) == 2)
    scene.succeeds(tries=2, a=1, b=1)


@side_by_side
def test_clear_while_the_reply_to_an_accepted_submission_is_awaited(scene):
    scene.faults.hang("sbatch", run_first=True)
    scene.start()
    scene.wait_for_runs(a=1, b=1)
    scene.clear()
    scene.wait_for_runs(a=2, b=2)
    scene.succeeds(tries=2, a=2, b=2)


@side_by_side
def test_clear_of_a_task_on_a_worker_starts_afresh(scene):
    scene.release("a")
    running(scene, deferrable=False, cancel_on_kill=False, retries=1)
    scene.wait(lambda: len(scene.live_jobs()) == 1)
    scene.clear()
    scene.wait_for_runs(a=2, b=2)
    scene.succeeds(tries=2, a=2, b=2)


@side_by_side
def test_clear_of_a_task_that_its_trigger_has_woken_starts_afresh(scene):
    held = scene.faults.hang("sbatch", after=1)
    scene.release("a")
    scene.start(jobs=[scene.job("a", '[ "$HPC_ATTEMPT" = 2 ]'), scene.job("b")], policy={"retry_max": 1})
    scene.wait(lambda: held.fired)
    scene.wait_for_runs(a=1, b=1)
    scene.clear()
    scene.wait_for_state("deferred", try_number=2)
    held.lift()
    scene.succeeds(tries=2, a=3, b=2)
    # Or a later retry would take itself for a clear.
    assert "hpc_cleared" not in scene.xcoms()


@side_by_side
def test_clear_with_reuse_completed_keeps_the_completed_jobs_that_have_not_changed(scene):
    scene.release("kept")
    scene.release("changed")
    jobs = [scene.job("kept"), scene.job("changed"), scene.job("live")]
    scene.start(jobs=jobs, reuse_completed=True)
    scene.wait_for_runs(kept=1, changed=1, live=1)
    scene.wait_until_watched()
    scene.wait(lambda: len(scene.live_jobs()) == 1)
    jobs[0]["resources"], jobs[1]["env"] = {"cpus": 2}, {"NEW": "1"}
    scene.define(jobs=jobs, reuse_completed=True)
    scene.clear(run_on_latest_version=True, **({"keep_task_state": True} if SINCE_3_4 else {}))
    scene.wait_for_runs(kept=1, changed=2, live=2)
    scene.succeeds(tries=2, kept=1, changed=2, live=2)


# Workers that die


@pytest.mark.parametrize("moment", ["before", "during", "after", "watching", "collecting"])
@side_by_side
def test_retry_of_a_killed_worker_attaches(scene, moment):
    command = {"before": "scontrol", "collecting": "sacct"}.get(moment, "sbatch")
    held = scene.faults.hang(command, run_first=moment == "after", times=int(moment != "watching"))
    if moment == "collecting":
        scene.release()
    scene.start(retries=1, deferrable=moment != "watching")
    if moment == "watching":
        scene.wait_for_looks(1)
    else:
        scene.wait(lambda: held.ran if moment == "after" else held.fired)
    scene.worker().kill()
    scene.wait_for_runs(a=1, b=1)
    held.lift()
    if moment == "during":
        scene.wait(lambda: held.ran and len(scene.live_jobs()) == 2)
    scene.succeeds(tries=2, a=1, b=1)
    assert len(scene.faults.calls("sbatch")) == (2 if moment == "during" else 1)


@side_by_side
def test_evicted_worker_defers_and_spends_no_try(scene):
    held = scene.faults.hang("sbatch", run_first=True)
    scene.start()
    scene.wait(lambda: held.ran)
    scene.worker().send_signal(signal.SIGTERM)
    scene.wait_for_log("whose reply was lost")
    scene.succeeds(a=1, b=1)


@side_by_side
def test_evicted_worker_that_cannot_defer_leaves_the_jobs_to_its_retry_and_the_last_try_cancels(scene):
    running(scene, deferrable=False, retries=1)
    scene.worker().send_signal(signal.SIGTERM)
    scene.wait_for_log("attaching to 2 live")
    assert not scene.faults.calls("scancel")
    scene.worker().send_signal(signal.SIGTERM)
    scene.wait_for_state("failed")
    scene.wait_until_no_jobs()
    assert scene.runs() == {"a": 1, "b": 1}


# Retries


@side_by_side
def test_retry_runs_only_the_failed_jobs_and_reports_all(scene):
    scene.release()
    flaky = scene.job("b", '[ "$HPC_ATTEMPT" = 2 ]; echo 2 >"$HPC_OBJECTIVES"')
    scene.start(jobs=[scene.job("a", 'echo 1 >"$HPC_OBJECTIVES"'), flaky], retries=1)
    scene.succeeds(tries=2, a=1, b=2)
    assert scene.xcoms()["objectives"] == {"a": 1, "b": 2}


@side_by_side
def test_retry_policy_tells_the_typed_exceptions_apart(scene):
    """An exit code is retried, and running out of time is not, though retries are left."""
    scene.release()
    rules = "RetryRule(exceptions.TimedOut, RetryAction.FAIL), RetryRule(exceptions.StageFailed, RetryAction.RETRY)"
    scene.start(
        f"retry_policy=ExceptionRetryPolicy([{rules}])",
        job=scene.job("a", '[ "$HPC_ATTEMPT" = 2 ]; sleep 600'),
        policy={"timeout_sec": 8},
        retries=5,
    )
    scene.ends("failed", tries=2, a=2)
    assert "StageFailed: " in scene.log(1)
    assert "TimedOut: " in scene.log(2)


@side_by_side
def test_job_that_ran_out_of_memory_gets_double_and_finds_its_checkpoint(scene):
    command = """
        echo "$SLURM_MEM_PER_NODE" >>checkpoint
        python3 -c 'import time; held = b"x" * 130_000_000; time.sleep(int(input()))' <<<$((HPC_ATTEMPT == 1 ? 600 : 0))
        echo "[$(paste -sd, checkpoint)]" >"$HPC_OBJECTIVES"
    """
    scene.start(
        job={"command": command, "resources": {"memory": "100MiB"}},
        policy={"retry_max": 1, "retry_on": ["out_of_memory"], "max_memory": "1GB"},
    )
    scene.ends("success")
    assert scene.xcoms()["objectives"] == [100, 200]


@side_by_side
def test_retry_after_cleanup_gives_the_result_again_and_runs_nothing(scene):
    scene.release()
    scene.start(
        "post_execute=lambda context, result: 1 / (context['ti'].try_number - 1)",
        job=scene.job("a", 'echo 7 >"$HPC_OBJECTIVES"'),
        policy={"cleanup": "on_success"},
        retries=1,
    )
    scene.succeeds(tries=2, a=1)
    assert scene.xcoms()["objectives"] == 7
    assert not list(scene.work_dir.glob(f"{scene.name}*"))


# Outages


@pytest.mark.parametrize("outage", ["sshd", "silence"])
@side_by_side
def test_outage_is_waited_out(scene, outage):
    sshd = scene.own_sshd()
    running(scene, extras={"conn_timeout": 10, "keepalive_interval": 2})
    begin, end = (sshd.stop, sshd.start) if outage == "sshd" else (scene.link.hang, scene.link.restore)
    begin()
    scene.release()
    scene.wait_for_log("the jobs are unaffected")
    end()
    scene.succeeds(a=1, b=1)


@side_by_side
def test_cluster_that_is_down_at_the_start_is_waited_for_with_no_worker_held(scene):
    scene.link.refuse()
    scene.start()
    scene.wait_until_watched()
    scene.link.restore()
    scene.succeeds(a=1, b=1)


@side_by_side
def test_outage_beyond_the_limit_fails_names_the_jobs_and_the_next_try_cleans_up(scene):
    running(scene, extras={"outage_limit": 6})
    scene.link.refuse()
    scene.wait_for_state("failed")
    assert "ClusterUnreachable: " in scene.log()
    assert "outage_limit of 6 s" in scene.log()
    assert f"The cancelling of {scene.native_id()} on Slurm on 127.0.0.1 is unconfirmed" in scene.log()
    assert scene.statuses() == {"a": "unknown", "b": "unknown"}
    scene.link.restore()
    scene.connect()
    scene.clear()
    scene.wait_for_runs(a=2, b=2)
    scene.succeeds(tries=2, a=2, b=2)


@side_by_side
def test_rejected_key_is_tried_once_and_a_mended_connection_takes_effect(scene):
    sshd = scene.own_sshd()
    running(scene, extras={"key_file": str(shutil.copy(sshd.key_file, scene.folder))})
    # A trigger that is rejected at its first look would ask a worker to try.
    scene.wait_for_looks(2)
    shutil.copy(scene.slurm.sshd.folder / "user_key.pub", sshd.folder / "user_key.pub")
    before = scene.link.connections
    scene.link.cut()
    scene.wait_for_log("Check the login and the key")
    # The jobs' own end is the clock here: it takes several of the trigger's poll intervals.
    scene.slurm.run("sbatch", "--wait", "--output=/dev/null", "--wrap=sleep 8")
    assert scene.link.connections == before + 1
    scene.connect(key_file=str(scene.slurm.sshd.key_file))
    scene.succeeds(a=1, b=1)


# Definitions that change


@side_by_side
def test_stage_ends_as_it_was_defined_though_the_dag_file_changes(scene):
    """Even the retry of a job, which a worker submits after reading the new file."""
    running(scene, jobs=[scene.job("a"), scene.job("b", '[ "$HPC_ATTEMPT" = 2 ]')], policy={"retry_max": 1})
    scene.define(command="{{ no_such_macro() }}", conn_id="elsewhere", stage_name="renamed")
    scene.succeeds(a=1, b=2)
    assert scene.xcoms()["return_value"]["stage_name"] == scene.name
    assert set(scene.xcoms()["results_details"]) == {"a", "b"}


@pytest.mark.parametrize(
    ("change", "error"),
    [({"job_defaults": {"resources": {"memory": 16}}}, "InvalidStage: "), ({"command": "{{ 1 / 0 }}"}, "ZeroDivision")],
    ids=["invalid", "unrenderable"],
)
@side_by_side
def test_retry_that_cannot_begin_cancels_the_jobs_that_it_inherits(scene, change, error):
    running(scene, deferrable=False, retries=1)
    scene.define(retries=1, **change)
    scene.worker().kill()
    scene.ends("failed", tries=2, a=1, b=1)
    assert error in scene.log(2)


@side_by_side
def test_retry_on_another_connection_first_cancels_the_jobs_on_the_old_one(scene):
    running(scene, deferrable=False, retries=1)
    scene.airflow.add_connection(f"{scene.name}_new", scene.connection(work_dir=str(scene.folder / "new")))
    scene.define(retries=1, conn_id=f"{scene.name}_new")
    scene.worker().kill()
    scene.wait_for_runs(a=2, b=2)
    scene.succeeds(tries=2, a=2, b=2)


@side_by_side
def test_deleted_connection_fails_the_try_with_the_ids_and_the_retry_attaches(scene):
    jobs = [scene.job("a"), scene.job("b", '[ "$HPC_ATTEMPT" = 2 ]')]
    running(scene, "retry_delay=timedelta(seconds=5)", jobs=jobs, policy={"retry_max": 1}, retries=20)
    ids = scene.native_id()
    scene.airflow.api("DELETE", f"/connections/{scene.name}")
    scene.release("b")
    scene.wait_for_log(f"These jobs were not cancelled: {ids}.")
    assert f"There is no connection '{scene.name}'" in scene.log()
    scene.connect()
    scene.release()
    scene.wait_for_state("success")
    assert scene.runs() == {"a": 1, "b": 2}


@side_by_side
def test_ledger_of_a_newer_release_is_refused_and_nothing_is_cancelled(scene):
    running(scene, jobs=[scene.job("a"), scene.job("b", "false")], policy={"retry_max": 1})
    path = f"{scene.run.path}/taskInstances/{TASK}/state-store/hpc.ledger"
    scene.airflow.api("PUT", path, {"value": {**scene.ledger(), "version": 99}})
    scene.release("b")
    scene.wait_for_state("failed")
    assert "HpcError: The stage's ledger has format 99" in scene.log()
    assert len(scene.live_jobs()) == 1
    assert scene.ledger()["version"] == 99


@side_by_side
def test_error_that_is_not_the_clusters_cancels_the_live_jobs(scene):
    running(scene, jobs=[scene.job("a"), scene.job("b", "false")], policy={"retry_max": 1})
    for key in scene.airflow.state_store(scene.run, TASK):
        if key.startswith("hpc.jobs-"):
            scene.airflow.api("DELETE", f"{scene.run.path}/taskInstances/{TASK}/state-store/{key}")
    scene.release("b")
    scene.ends("failed", a=1, b=1)
    assert "has been deleted from the stage's store" in scene.log()


@side_by_side
def test_try_after_a_deleted_ledger_finds_the_live_jobs(scene):
    scene.start(deferrable=False, retries=1, code="retry_delay=timedelta(seconds=10)")
    scene.wait_for_runs(a=1, b=1)
    scene.airflow.kill_worker(scene.run, TASK)
    scene.wait_for_state("up_for_retry")
    scene.airflow.api("DELETE", f"{scene.run.path}/taskInstances/{TASK}/state-store/hpc.ledger")
    scene.succeeds(tries=2, a=1, b=1)


# The cluster's disk


@side_by_side
def test_deleted_stage_folder_fails_the_task_and_cancels_its_jobs(scene):
    running(scene)
    shutil.rmtree(scene.ledger()["handle"]["folder"])
    scene.ends("failed", a=1, b=1)
    assert "has been deleted" in scene.log()


@side_by_side
def test_disk_that_takes_no_upload_fails_the_task(scene):
    with (scene.own_sshd().home / ".bashrc").open("a") as rc:
        rc.write("trap '' XFSZ; ulimit -f 0\n")
    scene.start()
    scene.ends("failed")
    assert "quota" in scene.log()


@side_by_side
def test_disk_that_takes_no_exit_record_is_no_success(scene):
    scene.release()
    scene.start(job=scene.job("a", 'prlimit --pid "$SLURM_TASK_PID" --fsize=0'))
    scene.ends("failed", a=1)
    assert "the disk may be full" in scene.log()
