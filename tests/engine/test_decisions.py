"""What the engine does next, on a scheduler in memory and a clock that skips."""

import asyncio
from pathlib import Path

import pytest

from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import UnknownFormat, UnreadableReply
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import ClusterUnreachable
from tests.engine.memory import MemoryScheduler, job, now

GB = 1024**3


def outcomes(result):
    return [(each.reason or each.status, each.attempts) for each in result.job_statuses]


def test_only_the_failures_in_retry_on_are_retried_and_only_so_often(in_skipping_time):
    jobs = [job(), job("exit_code"), job("exit_code", "exit_code", "exit_code"), job("out_of_memory")]
    result = in_skipping_time(MemoryScheduler().run_try(jobs, retry_max=2, retry_on=["exit_code"]))
    assert outcomes(result) == [("completed", 1), ("completed", 2), ("exit_code", 3), ("out_of_memory", 1)]


def test_a_retry_doubles_what_ran_out_up_to_the_ceiling(in_skipping_time):
    cluster = MemoryScheduler()
    hungry = job("out_of_memory", "timeout", "out_of_memory", resources={"memory": "1GB", "walltime": "1h"})
    assert in_skipping_time(cluster.run_try([hungry], retry_max=3, max_memory="3GB", max_walltime="1d")).success
    asked = [(run.request.memory // GB, run.request.walltime // 3600) for run in cluster.runs]
    assert asked == [(1, 1), (2, 1), (2, 2), (3, 2)]


def test_jobs_are_kept_back_for_max_concurrent(in_skipping_time):
    cluster = MemoryScheduler()
    assert in_skipping_time(cluster.run_try([job(seconds=10 + n) for n in range(9)], max_concurrent=2)).success
    assert max(len(cluster.live(run.began)) for run in cluster.runs) == 2


def test_fail_fast_cancels_the_rest_with_one_command(in_skipping_time):
    cluster = MemoryScheduler()
    result = in_skipping_time(cluster.run_try([job("exit_code"), job(seconds=9999), job(seconds=9999)], fail_fast=True))
    assert (outcomes(result), cluster.calls["cancel"]) == ([("exit_code", 1), ("cancelled", 1), ("cancelled", 1)], 1)


def test_jobs_of_one_submission_each_show_their_own_error(in_skipping_time):
    jobs = [job("node_failure:the disk died"), job("node_failure:the power failed"), job("node_failure")]
    result = in_skipping_time(MemoryScheduler().run_try(jobs))
    assert [each.message for each in result.job_statuses] == ["the disk died", "the power failed", "lost its node"]


@pytest.mark.parametrize("site", [{"tells_room": True}, {}, {"max_submitted": 50}], ids=["told", "learned", "set"])
def test_queue_is_kept_full_under_a_cap_with_few_submissions(in_skipping_time, site):
    cluster = MemoryScheduler(cap=50, **site)
    result = in_skipping_time(cluster.run_try([job(seconds=20 + n % 40) for n in range(2000)]))
    assert set(outcomes(result)) == {("completed", 1)}
    moments = range(int(cluster.runs[-1].began))
    assert sum(len(cluster.live(at)) for at in moments) / len(moments) > 40
    assert cluster.calls["submit"] < 250


def test_room_that_the_users_other_jobs_leave_is_found(in_skipping_time):
    cluster = MemoryScheduler(cap=2)

    async def run():
        asyncio.get_running_loop().call_later(100, setattr, cluster, "cap", 30)
        return await cluster.run_try([job(seconds=9000)] * 40)

    assert in_skipping_time(run()).success
    assert len(cluster.live(500)) == 30


@pytest.mark.parametrize(
    ("trouble", "raised", "after"),
    [(ClusterUnreachable("down"), ClusterUnreachable, 86400), (UnreadableReply("'<html>'"), UnknownFormat, 600)],
)
def test_an_outage_is_waited_out_for_a_day_and_garbage_for_minutes(in_skipping_time, trouble, raised, after):
    cluster = MemoryScheduler()
    cluster.trouble = trouble

    async def run():
        with pytest.raises(raised, match=str(trouble)):
            await cluster.run_try([job()])
        return now()

    assert after <= in_skipping_time(run()) < after + 120
    assert sum(str(trouble) in line for line in cluster.lines) == 1


@pytest.mark.parametrize(("pause", "blind", "runs"), [(0, False, 1), (2000, False, 1), (0, True, 2)])
def test_a_retry_looks_for_a_lost_job_before_it_runs_it_again(in_skipping_time, pause, blind, runs):
    cluster = MemoryScheduler()
    jobs = [job(seconds=1000)]

    async def run():
        cluster.blind = True
        assert outcomes(await cluster.run_try(jobs)) == [("lost", 1)]
        await asyncio.sleep(pause)
        cluster.blind = blind
        return await cluster.run_try(jobs)

    assert (in_skipping_time(run()).success, len(cluster.runs)) == (not blind, runs)


def test_a_retry_keeps_what_completed_and_reruns_the_rest(in_skipping_time):
    cluster = MemoryScheduler()
    jobs = [job(), job("exit_code")]

    async def run():
        await cluster.run_try(jobs)
        return await cluster.run_try(jobs)

    assert outcomes(in_skipping_time(run())) == [("completed", 1), ("completed", 2)]


def test_a_cancel_counts_only_the_jobs_that_it_stopped(in_skipping_time):
    class Late(MemoryScheduler):
        async def cancel(self, cancels):
            self.runs[0].until = now()
            await super().cancel(cancels)

    site = Late()

    async def play():
        tracker = Tracker(Watcher(site), Ledger(stage_name="s", scheduler="memory"), site)
        stage = Stage(tracker, site, Storage(Path(), Path))
        await stage.run(lambda: Declaration([job(seconds=1000)] * 3), until=lambda: True)
        await tracker.cancel()

    in_skipping_time(play())
    assert site.lines[-1] == "Cancelled 2 job(s) on Memory, confirmed."
