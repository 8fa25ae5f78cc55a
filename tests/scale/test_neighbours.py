"""One stage's trouble, or one cluster's, is not the other tasks'."""

import asyncio
import os
import shutil
import time
from itertools import pairwise

import pytest

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._core.engine.decide.progress import progress_of, withdraw
from airflow_hpc_provider._core.engine.watch import watcher as watcher_module
from airflow_hpc_provider._core.engine.watch.trigger_event import take_event
from airflow_hpc_provider._core.model.faults import StageGone, UnknownFormat
from airflow_hpc_provider._core.model.observations import LogRequest
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.exceptions import ClusterUnreachable
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs.link import Link
from tests.rigs.waiting import wait_for
from tests.scale import stages
from tests.scale.conftest import in_a_triggerer


@pytest.fixture
def hook(slurm, make_hook):
    return make_hook(SlurmHook, stages.on_down(slurm, **QUICK))


def queued(hook, jobs=1, **policy):
    return stages.ledger_of(hook, hook.submit_stage("stage", stages.waiting_jobs(jobs), policy))


def look_together(hook, ledgers):
    async def look():
        looks = (hook._watcher.look(ledger, by=time.time()) for ledger in ledgers)
        return await asyncio.gather(*looks, return_exceptions=True)

    return portal.run(look())


def test_a_silent_cluster_does_not_hold_up_another(slurm, make_hook):
    with Link(slurm.sshd.port) as link:
        silent = queued(make_hook(SlurmHook, {**stages.on_down(slurm, **QUICK), "port": link.port}), poll_interval=0.2)
        hook = make_hook(SlurmHook, slurm.connection(**QUICK))
        healthy = stages.ledger_of(hook, hook.submit_stage("quick", [{"command": "true"}]))
        link.hang()

        async def watch():
            stuck, task = await stages.start_all(map(stages.trigger_for, [silent, healthy]))
            return await task, stuck.done()

        event, gave_up = in_a_triggerer(watch())

    take_event(healthy, event)
    assert progress_of(healthy).completed == 1
    assert not gave_up


def test_broken_stages_get_their_errors_and_the_others_their_looks(slurm, hook):
    ledgers = stages.clones(slurm, queued(hook), 8)
    shutil.rmtree(stages.folder_of(ledgers[1]))
    (stages.folder_of(ledgers[3]) / layout.MARKER).rename(stages.folder_of(ledgers[3]) / "format-1 (copy)\nof it")
    ledgers[6].submissions[0].slots = {0, "edited"}

    looks = look_together(hook, ledgers)

    errors = {at: type(look) for at, look in enumerate(looks) if isinstance(look, Exception)}
    assert errors == {1: StageGone, 3: UnknownFormat, 6: TypeError}
    assert [look[0].state for look in looks if isinstance(look, dict)] == ["queued"] * 5


def test_a_throttle_that_fails_for_one_stage_is_moved_for_the_others(slurm, hook):
    ledgers = [queued(hook, 5, max_concurrent=1) for _ in range(4)]
    for ledger in ledgers:
        ledger.rules.max_concurrent = 3
    ids = [ledger.submissions[0].native_id for ledger in ledgers]
    slurm.faults.fail("scontrol", "Access/permission denied", times=None, matching=f"JobId={ids[0]} ")

    looks = look_together(hook, ledgers)

    assert [type(look) for look in looks] == [dict] * 4
    assert [bool(ledger.throttle_refusal) for ledger in ledgers] == [True, False, False, False]
    assert [ledger.submissions[0].throttle for ledger in ledgers] == [1, 3, 3, 3]
    assert ["ArrayTaskThrottle=3" in slurm.run("scontrol", "show", "job", id_) for id_ in ids] == [False, *[True] * 3]


def test_a_cancel_that_hangs_does_not_keep_the_others_from_their_looks(slurm, hook):
    doomed, healthy = stages.clones(slurm, queued(hook), 2)
    withdraw(doomed, {0}, time.time())
    with slurm.faults.hang("scancel") as fault:
        cancelling = portal.start(hook._watcher.look(doomed))
        wait_for(lambda: fault.fired)
        assert [look_together(hook, [healthy])[0][0].state for _ in range(2)] == ["queued"] * 2
        assert not cancelling.done()
    cancelling.result(120)


def test_a_log_that_cannot_be_read_to_its_end_is_not_waited_for(hook, monkeypatch):
    monkeypatch.setattr(watcher_module, "_WAIT_FOR_LOGS", 0.5)
    ledger = queued(hook)
    log = stages.folder_of(ledger) / layout.log(0, 1, "stdout")
    log.parent.mkdir(parents=True)
    os.mkfifo(log)
    writer = os.open(log, os.O_RDWR)
    try:
        request = LogRequest(ledger.submissions[0], 0, "stdout", 0, 1000)
        assert portal.start(hook._watcher.read_logs(ledger, [request])).result(60) == [None]
        assert look_together(hook, [ledger])[0][0].state == "queued"
    finally:
        log.unlink()
        os.close(writer)


def test_a_stage_whose_looks_fail_does_not_quicken_the_polls(slurm, hook):
    ledger = queued(hook, poll_interval=2)
    ledger.handle["folder"] = "/unmounted/home/work/stage"

    for _ in range(3):
        with pytest.raises(ClusterUnreachable, match="file system"):
            portal.run(hook._watcher.look(ledger))

    assert min(later.time - earlier.time for earlier, later in pairwise(slurm.faults.calls("squeue"))) >= 1


def test_an_ending_brings_the_look_forward_and_costs_few_queries(slurm, make_hook, monkeypatch):
    # Left to the timetable, the first look would come long after this test's time limit.
    monkeypatch.setattr("airflow_hpc_provider._core.engine.decide.poll_schedule.FIRST_LOOK", 3600)
    hook = make_hook(SlurmHook, slurm.connection())

    assert hook.run_stage("short", [{"command": "sleep 4"}] * 2, {"poll_interval": 3600}).success
    assert len(slurm.faults.calls("squeue")) <= 4
