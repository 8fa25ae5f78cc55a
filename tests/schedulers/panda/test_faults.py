"""Each job runs once and nothing is left running, whatever becomes of a call."""

import logging
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.store import FolderStore, load_ledger, save_ledger
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration, begin_try
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model.ledger import Ledger, Try
from airflow_hpc_provider._core.schedulers.panda import cache
from airflow_hpc_provider._core.schedulers.panda.client import Client
from tests.contract.suite import FAST, endings, finish


def unopened_stage(hook):
    ledger = Ledger(stage_name="s", scheduler=hook.conn_type, conn_id=hook.conn_id)
    (hook.state_dir / ledger.stage_id).mkdir(parents=True)
    save_ledger(FolderStore(hook.state_dir / ledger.stage_id), ledger)
    return ledger.stage_id


def next_try(hook, stage_id, jobs):
    """Open a new try at a stage, as Airflow's retry does."""
    store = FolderStore(hook.state_dir / stage_id)
    hook._close()
    stage = Stage(Tracker(hook._watcher, load_ledger(store), hook.log), store, storage_at(Path.cwd()))
    begin_try(stage.ledger, Try())
    portal.run(stage.run(lambda: Declaration(jobs, None, FAST), until=lambda: True))


@pytest.mark.parametrize(
    ("command", "kind", "after"),
    [
        ("upload", "lost", 0),
        ("submit", "lost", 0),
        ("submit_work", "garbled", 1),
        ("submit_work", "dropped", 1),
    ],
)
def test_a_spoiled_call_costs_no_job_and_doubles_none(hook, grid, trace, command, kind, after):
    # So that it is the look by name which keeps a twin away.
    grid.configure(unique_names=False)
    grid.fault(command, kind, after=after)
    assert hook.run_stage("s", [Job(command=trace.count)] * 3, FAST).success
    assert trace.runs() == ["job_0", "job_1", "job_2"]
    assert (len(grid.requests()), len(grid.works())) == (1, 3)


@pytest.mark.parametrize("unique_names", [True, False])
def test_a_late_twin_does_not_run(hook, grid, trace, unique_names):
    grid.configure(unique_names=unique_names)
    grid.hold()
    grid.fault("submit_work", "late")
    stage_id = hook.submit_stage("s", [Job(command=trace.count)], FAST)
    grid.lift()
    assert len(grid.works()) == (1 if unique_names else 2)
    grid.wait(lambda: hook.check_stage_status(stage_id) and len(grid.live_jobs()) == 1)
    grid.release()
    assert finish(hook, stage_id).success
    assert trace.runs() == ["job_0"]


def test_a_refused_work_fails_alone(hook, grid, trace):
    grid.fault("submit_work", "refused", after=1)
    result = hook.run_stage("s", [Job(command=trace.count)] * 3, Policy(FAST, retry_max=1))
    assert endings(result) == [("completed", None), ("failed", "rejected"), ("completed", None)]
    job = result.job_statuses[1]
    assert (job.return_code, job.stdout, job.outputs) == (-1, "", {})
    assert "The site refuses this call" in job.stderr
    assert trace.runs() == ["job_0", "job_2"]


def test_a_refused_workflow_fails_its_jobs(hook, grid):
    grid.fault("submit", "refused")
    result = hook.run_stage("s", [Job(command="true")], FAST)
    assert endings(result) == [("failed", "rejected")]
    assert "refused the workflow" in result.error_message


def test_an_error_halfway_through_submitting_orphans_nothing(connect, grid, monkeypatch):
    grid.hold()
    submit = Client.submit

    async def fail_second(self, what, **arguments):
        if grid.works():
            raise ZeroDivisionError
        return await submit(self, what, **arguments)

    monkeypatch.setattr(Client, "submit", fail_second)
    with pytest.raises(ZeroDivisionError):
        connect(grace_period=1).submit_stage("s", [Job(command="true")] * 3, FAST)
    assert (len(grid.works()), grid.live_jobs()) == (1, [])


def test_a_retry_attaches_to_what_a_dead_worker_sent_and_sends_the_rest(connect, grid, trace, monkeypatch):
    hook = connect(grace_period=2)
    jobs = [Job(command=f"{trace.count}; {trace.wait}")] * 3
    stage_id = unopened_stage(hook)
    submit = Client.submit

    async def die_after_one(self, what, **arguments):
        made = await submit(self, what, **arguments)
        if what == "work":
            raise ZeroDivisionError
        return made

    with monkeypatch.context() as patch:
        patch.setattr(Client, "submit", die_after_one)
        with pytest.raises(ZeroDivisionError):
            next_try(hook, stage_id, jobs)
    assert len(grid.works()) == 1
    next_try(hook, stage_id, jobs)
    trace.go()
    assert finish(hook, stage_id).success
    assert trace.runs() == ["job_0", "job_1", "job_2"]
    assert [request["commands"] for request in grid.requests()] == [["close"], ["close"]]


def test_a_second_run_of_a_stage_does_not_collide_with_the_first(hook, grid):
    grid.hold()
    for _ in range(2):
        hook.submit_stage("s", [Job(command="true")], FAST)
    works = grid.works()
    for field in ("name", "request_id", "sandbox"):
        assert len({work[field] for work in works}) == 2


@pytest.mark.parametrize(
    "settings",
    [{"abort_kills": False}, {"kill_permitted": False}, {"aborted_status": "Failed"}, {"hold": "idds"}],
    ids=str,
)
def test_a_cancel_cancels_however_the_site_behaves(hook, grid, trace, settings):
    grid.configure(**settings)
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], Policy(FAST, retry_max=1))
    if "hold" not in settings:
        grid.wait(trace.runs)
    assert hook.cancel_stage(stage_id)
    assert (grid.live_jobs(), trace.survivors()) == ([], [])
    assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")]


def test_a_cancel_that_the_site_denies_is_not_reported_as_done(hook, grid, caplog, monkeypatch):
    monkeypatch.setattr(type(hook), "log", logging.getLogger("hook"))
    grid.configure(kill_permitted=False, hold="panda")
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, FAST)
    assert not hook.cancel_job(stage_id, "job_0")
    assert len(grid.live_jobs()) == 2
    assert "not the task owner" in caplog.text


def test_a_task_that_jedi_has_yet_to_read_is_not_taken_for_anothers(hook, grid, caplog, monkeypatch):
    monkeypatch.setattr(type(hook), "log", logging.getLogger("hook"))
    grid.hold("jedi")
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, FAST)
    with ThreadPoolExecutor(1) as pool:
        cancelled = pool.submit(hook.cancel_job, stage_id, "job_0")
        grid.wait(lambda: grid.calls()["task/kill"] > 1)
        grid.hold()
        assert cancelled.result()
    assert len(grid.live_jobs()) == 1
    assert "does not let this user" not in caplog.text


def test_cancelling_the_only_live_job_leaves_the_workflow_open_for_the_next(hook, grid):
    grid.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, Policy(FAST, max_concurrent=1))
    assert hook.cancel_job(stage_id, "job_0")
    grid.release()
    assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled"), ("completed", None)]
    assert [request["commands"] for request in grid.requests()] == [["close"]]


def test_a_work_that_arrives_after_the_cancel_is_killed_too(connect, grid):
    hook = connect(grace_period=100)
    stage_id = unopened_stage(hook)
    grid.hold()
    grid.fault("submit_work", "late")
    next_try(hook, stage_id, [Job(command="true")])
    with ThreadPoolExecutor(1) as pool:
        cancelled = pool.submit(hook.cancel_stage, stage_id)
        grid.wait(lambda: grid.requests()[0]["commands"])
        grid.lift()
        assert cancelled.result()
    assert [work["task_status"] for work in grid.works()] == ["aborted"]


@pytest.mark.parametrize(("days", "endings_"), [([4, 4], [None, None]), ([8], ["node_failure", "rejected"])])
def test_the_sandbox_outlasts_the_caches_week_while_the_stage_is_watched(hook, grid, monkeypatch, days, endings_):
    grid.hold()
    stage_id = hook.submit_stage("s", [Job(command="true")] * 2, Policy(FAST, max_concurrent=1))
    passed = []
    monkeypatch.setattr(cache, "time", types.SimpleNamespace(time=lambda: time.time() + sum(passed) * 24 * 3600))
    for some in days:
        grid.age_cache(some)
        passed.append(some)
        grid.wait(lambda: hook.check_stage_status(stage_id) and grid.calls()["touch"] == len(passed))
    grid.release()
    assert [job.reason for job in finish(hook, stage_id).job_statuses] == endings_
