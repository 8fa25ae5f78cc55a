"""Stages that grow, on a scheduler in memory."""

import asyncio
import json
from unittest import mock

import pytest

from airflow_hpc_provider import Prune, StopStage
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state import pages
from airflow_hpc_provider.exceptions import InvalidStage
from tests.engine.memory import Crash, MemoryScheduler, job


def search(total, width, told=None, **fields):
    def propose(progress):
        if told is not None:
            told.extend(each.name for each in progress.fresh)
        first = len(progress.params)
        count = min(width - len(progress.live), total - first)
        return [job(name=f"t{n}", seconds=10 + n % 7, **fields) for n in range(first, first + count)]

    return propose


def test_each_ending_is_told_once_and_answered_without_gathering(in_skipping_time):
    cluster, told = MemoryScheduler(), []
    result = in_skipping_time(cluster.run_try([], propose=search(40, 8, told), poll_interval=600))
    assert sorted(told) == sorted(each.name for each in result.job_statuses)
    assert len(cluster.runs) == 40
    assert max(len(cluster.live(run.began)) for run in cluster.runs) == 8
    assert cluster.runs[-1].began < 100


@pytest.mark.parametrize("after_writing", [False, True])
def test_a_crash_at_any_write_loses_and_doubles_nothing(in_skipping_time, monkeypatch, after_writing):
    monkeypatch.setattr(pages, "_OPEN_BELOW", 2)

    async def run(fatal):
        cluster, told, writes = MemoryScheduler(), [], iter(range(10**6))
        write = cluster.write

        def dying(key, text):
            is_fatal = next(writes) == fatal
            if after_writing or not is_fatal:
                write(key, text)
            if is_fatal:
                raise Crash

        cluster.write = dying
        try:
            await cluster.run_try([job(name="first")], propose=search(5, 2, told))
            return False
        except Crash:
            result = await cluster.run_try([job(name="first")], propose=search(5, 2, told))
        assert (result.success, len(result.job_statuses), len(cluster.runs)) == (True, 5, 5), fatal
        assert set(told) == {"first", "t1", "t2", "t3", "t4"}
        return True

    async def at_each():
        fatal = 0
        while await run(fatal):
            fatal += 1
        return fatal

    assert in_skipping_time(at_each()) > 20


def test_an_error_in_propose_keeps_the_work_and_a_retry_reruns_no_reported_failure(in_skipping_time):
    cluster, told = MemoryScheduler(), []

    def propose(progress):
        if progress.ended:
            raise ZeroDivisionError
        return [job("exit_code", name="t0")]

    async def run():
        with pytest.raises(ZeroDivisionError):
            await cluster.run_try([], propose=propose)
        return await cluster.run_try([], propose=search(2, 1, told))

    result = in_skipping_time(run())
    assert [(each.name, each.status) for each in result.job_statuses] == [("t0", "failed"), ("t1", "completed")]
    assert (told, len(cluster.runs)) == (["t0", "t1"], 2)


@pytest.mark.parametrize(("reuse", "runs"), [(False, 8), (True, 6)])
def test_a_clear_forgets_proposals_and_can_reuse_those_that_come_again(in_skipping_time, reuse, runs):
    cluster, told = MemoryScheduler(), []

    async def run():
        await cluster.run_try([job("exit_code", name="first")], propose=search(3, 1))
        return await cluster.run_try(
            [job("exit_code", name="first")], propose=search(5, 1, told), clear=True, reuse=reuse
        )

    assert len(in_skipping_time(run()).job_statuses) == 5
    assert (told, len(cluster.runs)) == (["first", "t1", "t2", "t3", "t4"], runs)
    assert sum(key.startswith("results-") for key in cluster.stored) == 1


@pytest.mark.parametrize("beside", [[], [job(name="slow", seconds=9999)]], ids=["alone", "beside a live job"])
def test_fail_fast_ends_a_search_at_its_first_final_failure(in_skipping_time, beside):
    cluster, told = MemoryScheduler(), []

    def propose(progress):
        told.extend(each.name for each in progress.fresh)
        endings = {"first": ["node_failure"], "second": ["node_failure"] * 2, "third": []}
        name = list(endings)[len(progress.ended)]
        return [] if name in progress.params else [job(*endings[name], name=name)]

    result = in_skipping_time(cluster.run_try(beside, propose=propose, fail_fast=True, retry_max=1))
    assert {each.name: each.status for each in result.job_statuses} == {
        **{each["name"]: "cancelled" for each in beside},
        "first": "completed",
        "second": "failed",
    }
    assert (result.success, told, cluster.calls["cancel"]) == (False, ["first"], len(beside))


def test_fail_fast_is_refused_where_later_proposals_could_make_up_for_any_failure(in_skipping_time):
    with pytest.raises(InvalidStage, match="never out of reach"):
        in_skipping_time(MemoryScheduler().run_try([], propose=pytest.fail, fail_fast=True, min_success_ratio=0.5))


def test_a_stop_outlasts_a_retry_and_its_cancelled_jobs_are_not_judged(in_skipping_time):
    cluster = MemoryScheduler()

    def propose(progress):
        if progress.ended:
            raise StopStage
        return [job(), job(seconds=9999)]

    async def run():
        await cluster.run_try([], propose=propose)
        return await cluster.run_try([], propose=pytest.fail)

    result = in_skipping_time(run())
    assert (result.success, [each.status for each in result.job_statuses]) == (True, ["completed", "cancelled"])
    assert len(cluster.runs) == 2


@pytest.mark.parametrize(
    ("proposed", "complaint"),
    [
        ([job(name="first")], "'first' is used 2 times"),
        ([job(after="nobody")], "no job of that name"),
        ([{"comand": "x"}], "Did you mean 'command'"),
        (job(), "Return a list"),
        ([job()] * 50_000, "at most 50,000 jobs"),
    ],
)
def test_a_bad_proposal_is_refused_whole(in_skipping_time, proposed, complaint):
    cluster = MemoryScheduler()
    with pytest.raises(InvalidStage, match=complaint):
        in_skipping_time(cluster.run_try([job(name="first")], propose=lambda _: proposed))
    assert not cluster.runs


def test_the_ledger_and_the_writing_for_a_job_do_not_grow_with_the_stage(in_skipping_time):
    small, large = MemoryScheduler(), MemoryScheduler()

    async def run():
        await asyncio.gather(small.run_try([], propose=search(64, 1)), large.run_try([], propose=search(320, 1)))

    in_skipping_time(run())
    assert large.calls["bytes"] / 320 < 1.1 * small.calls["bytes"] / 64
    ledger = json.loads(large.stored["ledger"])
    assert len(ledger["submissions"]) <= 2


def test_the_worker_that_prunes_a_job_also_fills_its_place(in_skipping_time):
    cluster = MemoryScheduler()

    def propose(progress):
        if not progress.params:
            return [job(name="poor", seconds=9999), job(name="quick")]
        if "poor" in progress.live:
            return [Prune("poor")]
        return [] if "next" in progress.params else [job(name="next")]

    with mock.patch.object(Stage, "_watch", autospec=True, side_effect=Stage._watch) as watch:
        result = in_skipping_time(cluster.run_try([], propose=propose))
    assert [each.reason for each in result.job_statuses] == ["pruned", None, None]
    assert watch.call_count == 2


def test_a_job_that_was_cancelled_while_running_and_left_no_times_costs_its_walltime(in_skipping_time):
    def propose(progress):
        rounds = {0: [("long", 90), ("short", 20)], 2: [] if progress.live else [("next", 1)]}
        fresh = rounds.get(len(progress.params), [])
        jobs = [job(name=name, seconds=seconds, resources={"walltime": "100s"}) for name, seconds in fresh]
        return jobs + [Prune("long")] * (progress.live == ["long"])

    result = in_skipping_time(MemoryScheduler().run_try([], propose=propose, max_core_hours=250 / 3600))
    assert [each.reason for each in result.job_statuses] == ["pruned", None, "over_budget"]
