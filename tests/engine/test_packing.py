"""Packed stages at moments that a real cluster cannot be held in. No fault strikes but the test's own."""

import asyncio
import json

import pytest

from airflow_hpc_provider._core.engine.state.store import LEDGER
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.model.ledger import Ledger
from tests.engine.simulation.clock import now
from tests.engine.simulation.cluster import Cluster
from tests.engine.simulation.dice import Dice
from tests.engine.simulation.process import Killed, Process
from tests.engine.simulation.scheduler import archives_in_memory
from tests.engine.simulation.task import Task
from tests.engine.simulation.truth import Truth

JOBS = [{"name": f"j{n}", "command": "version-0"} for n in range(4)]
PACK = {"cpus": 2}


@pytest.fixture
def play(in_skipping_time):
    """Runs `story(task)`, and gives its result and the number of runs."""

    def run(story, *, shares_files, between_turns):
        dice = Dice(0)
        dice.storm, truth = 0, Truth(dice)
        truth.versions, truth.policy = {job["name"]: job["command"] for job in JOBS}, {"retry_max": 0}
        site = {"throttles": False, "dependencies": (), "shares_files": shares_files}
        task = Task(cluster := Cluster(dice, truth, 100), site, lambda: between_turns(task))

        async def main():
            async with asyncio.timeout(5000), asyncio.TaskGroup() as group:
                life = group.create_task(cluster.live_on())
                result = await story(task)
                life.cancel()
            return result, truth.count

        with archives_in_memory():
            return in_skipping_time(main())

    return run


def end_the_first_try(task):
    if task.number == 1:
        raise Killed


async def first_try(task, declaration):
    with pytest.raises(Killed):
        await task.run_try(lambda: declaration)


def test_jobs_from_a_queue_whose_reply_was_lost_run_once(play):
    def lose_the_reply(task):
        ledger = json.loads(task.stored[LEDGER])
        if not task.cluster.truth.count:
            del ledger["submissions"][0]["native_id"]
            ledger["current"]["not_before"] = ledger["current"]["worked_at"] + 200
        task.stored[LEDGER] = json.dumps(ledger)

    async def story(task):
        return await task.run_try(lambda: Declaration(JOBS, policy={"pack": PACK}))

    result, runs = play(story, shares_files=True, between_turns=lose_the_reply)
    assert (sorted(each.objectives["run"] for each in result.job_statuses), runs) == ([1, 2, 3, 4], 4)


@pytest.mark.parametrize("seen_to_end", [False, True])
def test_cancelling_dealt_jobs_after_their_end_is_confirmed_and_keeps_their_work(play, seen_to_end):
    async def story(task):
        await first_try(task, declaration := Declaration(JOBS, policy={"pack": PACK}))
        await asyncio.sleep(200)
        tracker = Process(task, "worker", Ledger.load(json.loads(task.stored[LEDGER]))).tracker
        if seen_to_end:
            await tracker.look()
        assert await tracker.cancel()
        task.stored[LEDGER] = json.dumps(tracker.ledger.dump())
        return await task.run_try(lambda: declaration)

    result, runs = play(story, shares_files=False, between_turns=end_the_first_try)
    assert (result.success, runs) == (True, 4)


def test_a_retry_runs_proposed_jobs_though_the_dag_no_longer_packs(play):
    def propose(progress):
        return [] if progress.params else JOBS

    async def story(task):
        await first_try(task, Declaration([], policy={"pack": PACK}, propose=propose))
        result = await task.run_try(lambda: Declaration([], propose=propose))
        assert any("waits for a clear" in line for line in task.dice.lines)
        return result

    result, runs = play(story, shares_files=True, between_turns=end_the_first_try)
    assert (result.success, runs) == (True, 4)


async def allocation_with_runs(task, count):
    while task.cluster.truth.count < count:
        await asyncio.sleep(0.1)
    return task.cluster.live[0]


def forget_the_allocation(task):
    """As if the worker had died just before it asked for one."""
    ledger = json.loads(task.stored[LEDGER])
    del ledger["submissions"][1:]
    task.stored[LEDGER] = json.dumps(ledger)
    task.cluster.stop(task.cluster.live[0], "cancelled")


def test_a_retry_runs_the_dealt_jobs_of_an_allocation_that_died_before_it(play):
    async def story(task):
        await first_try(task, declaration := Declaration(JOBS, policy={"pack": PACK}))
        allocation = await allocation_with_runs(task, 1)
        allocation.payload.lose_node()
        await asyncio.sleep(200)
        return await task.run_try(lambda: declaration)

    result, _ = play(story, shares_files=False, between_turns=end_the_first_try)
    assert result.success


def test_a_retry_deals_a_queue_whose_first_job_was_edited(play):
    async def story(task):
        await first_try(task, Declaration(JOBS, policy={"pack": PACK}))
        forget_the_allocation(task)
        edited = [{**JOBS[0], "command": "version-1"}, *JOBS[1:]]
        return await task.run_try(lambda: Declaration(edited, policy={"pack": PACK}))

    result, runs = play(story, shares_files=False, between_turns=end_the_first_try)
    assert (result.success, runs) == (True, 4)


@pytest.mark.parametrize("stopped_by", ["a requeue", "a clear"])
def test_jobs_that_a_stopped_allocation_had_completed_run_once_though_its_events_show_late(play, stopped_by):
    async def story(task):
        declaration = Declaration(JOBS, policy={"pack": PACK, "poll_interval": 5}, reuse_completed=True)
        await first_try(task, declaration)
        allocation = await allocation_with_runs(task, 3)
        allocation.payload.packs.runs[allocation.slot]["0"].stale_until = now() + 60
        if stopped_by == "a clear":
            task.clears += 1
        else:
            allocation.payload.terminate()
            allocation.stopping = "requeued"
        task.cluster.truth.may_cancel = True
        return (await task.run_try(lambda: declaration)).success, task.cluster.truth.duplicates

    assert play(story, shares_files=True, between_turns=end_the_first_try)[0] == (True, [])


def test_a_job_whose_start_died_with_a_preempted_node_is_not_taken_for_unstarted(play):
    async def story(task):
        await first_try(task, declaration := Declaration(JOBS, policy={"pack": PACK, "retry_max": 1}))
        allocation = await allocation_with_runs(task, 1)
        allocation.payload.lose_node()
        allocation.stopping = "preempted"
        await asyncio.sleep(200)
        return (await task.run_try(lambda: declaration)).success, task.cluster.truth.duplicates

    assert play(story, shares_files=True, between_turns=end_the_first_try)[0] == (True, [])


def test_a_new_try_that_meets_an_outage_still_settles_a_cancelled_queue_whose_reply_was_lost(play):
    async def story(task):
        await first_try(task, declaration := Declaration(JOBS, policy={"pack": PACK}))
        forget_the_allocation(task)
        (queue,) = (ledger := json.loads(task.stored[LEDGER]))["submissions"]
        queue["cancelling"], queue["native_id"] = queue["slots"], None
        task.stored[LEDGER], task.cluster.down_until = json.dumps(ledger), now() + 20
        return await task.run_try(lambda: declaration)

    result, runs = play(story, shares_files=True, between_turns=end_the_first_try)
    assert (result.success, runs) == (True, 4)
