"""Jobs that come after others, and jobs in slices, on a scheduler in memory."""

import asyncio
import contextlib
import itertools
import random
from unittest import mock

import pytest

from airflow_hpc_provider._core.engine.state.store import load_ledger
from airflow_hpc_provider._core.engine.steps import orders
from airflow_hpc_provider._core.engine.views.report import stage_error
from airflow_hpc_provider._core.model.answers import Full, Rejected, Unknown
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider.exceptions import InvalidStage, OutcomeUnknown, OutOfMemory
from tests.engine.memory import Crash, MemoryScheduler, job, now
from tests.engine.test_decisions import outcomes

KINDS = [(), ("job",), ("job", "each"), ("job", "element", "each", "array")]


class Chaining(MemoryScheduler):
    """Starts a job when those that it waits for have succeeded, and otherwise leaves it in the queue for ever."""

    def __init__(self, kinds, **site):
        super().__init__(**site)
        self.dependencies = kinds

    async def submit(self, workspace, batches):
        answers = await super().submit(workspace, batches)
        for batch in batches:
            for at, run in enumerate(self._runs_of(batch.submission.token), 1):
                waits = batch.submission.after.items()
                parents = [self._runs_of(token)[each - 1] for token, elements in waits for each in elements or [at]]
                start = max([now(), *(each.until if each.ending.state == "completed" else 1e9 for each in parents)])
                run.began, run.until = start, start + run.until - run.began
        return answers

    def _runs_of(self, token):
        return [run for run in self.runs if run.id == token]

    def _observe(self, run):
        return Observation("queued") if now() < min(run.began, run.until) else super()._observe(run)

    def live(self, at=None):
        return [run for run in self.runs if (now() if at is None else at) < run.until]

    def started(self):
        return [run for run in self.runs if run.began < run.until <= now()]


def chains(count, first=lambda n: ()):
    return [
        each
        for n in range(count)
        for each in (
            job(*first(n), name=f"a{n}"),
            job(name=f"b{n}", after=f"a{n}"),
            job(name=f"c{n}", after=f"b{n}"),
        )
    ]


def one_chain(length):
    return [job(name=f"j{n}", after=[f"j{n - 1}"] if n else []) for n in range(length)]


def test_a_long_chain_is_queued_whole_and_stores_its_ledger_once_for_many_steps(in_skipping_time):
    cluster = Chaining(KINDS[-1])
    with mock.patch.object(cluster, "write", wraps=cluster.write) as write:
        assert in_skipping_time(cluster.run_try(one_chain(500), poll_interval=600)).success
    assert [run.began - cluster.runs[0].began for run in cluster.runs] == pytest.approx(range(0, 5000, 10))
    assert write.call_count < 30


@pytest.mark.parametrize("trouble", ["dies before", "dies after", "no answer", "refused", "full"])
@pytest.mark.parametrize("step", [1, 2, 7, 11])
def test_trouble_in_the_middle_of_a_chains_round_runs_each_step_once_and_in_order(in_skipping_time, trouble, step):
    cluster, sent = Chaining(KINDS[-1]), itertools.count()
    submit = cluster.submit

    async def troubled(workspace, batches):
        if next(sent) != step:
            return await submit(workspace, batches)
        if trouble in ("dies after", "no answer"):
            await submit(workspace, batches)
        if trouble.startswith("dies"):
            raise Crash
        answer = {"no answer": Unknown("Silence"), "refused": Rejected("No"), "full": Full("Full")}[trouble]
        return {batches[0].submission.token: answer}

    async def run():
        with contextlib.suppress(Crash):
            return await cluster.run_try(one_chain(12))
        return await cluster.run_try(one_chain(12))

    cluster.submit = troubled
    assert in_skipping_time(run()).success
    assert [run.slot for run in cluster.runs] == list(range(12))
    assert all(first.until <= second.began for first, second in itertools.pairwise(cluster.runs))


def test_like_chains_go_out_at_once_as_arrays_and_a_last_job_waits_for_all(in_skipping_time):
    cluster = Chaining(KINDS[-1])
    jobs = [*chains(300), job(after=[f"c{n}" for n in range(300)])]
    assert in_skipping_time(cluster.run_try(jobs)).success
    assert (cluster.calls["submit"], max(run.until for run in cluster.runs)) == (4, pytest.approx(40, abs=1))


@pytest.mark.parametrize("kinds", KINDS)
def test_a_retried_parents_descendants_spend_no_attempt_and_a_failed_ones_leave(in_skipping_time, kinds):
    cluster = Chaining(kinds)
    jobs = chains(3, lambda n: ["out_of_memory"] * n)
    result = in_skipping_time(cluster.run_try(jobs, retry_max=1))
    done, spared = ("completed", 1), ("upstream_failed", 0)
    assert outcomes(result) == [done, done, done, ("completed", 2), done, done, ("out_of_memory", 2), spared, spared]
    assert isinstance(stage_error(result), OutOfMemory)


@pytest.mark.parametrize(("retry_max", "last"), [(0, ("upstream_failed", 1)), (1, ("completed", 2))])
def test_a_parents_bad_output_voids_what_came_after_it(in_skipping_time, retry_max, last):
    jobs = [job(name="a", unusable=1), job(after="a")]
    result = in_skipping_time(Chaining(KINDS[-1]).run_try(jobs, retry_max=retry_max))
    assert outcomes(result)[1] == last


def test_a_child_that_has_failed_gets_a_new_attempt_when_a_user_reruns_its_parent(in_skipping_time):
    cluster = Chaining(KINDS[-1])
    jobs = [job(name="a"), job("exit_code", after="a"), job(seconds=500)]

    async def run():
        stage = asyncio.create_task(cluster.run_try(jobs))
        await asyncio.sleep(200)
        ledger = load_ledger(cluster)
        orders.give(cluster, orders.Order(id="1", action="rerun", names=["a"], stage_id=ledger.stage_id, try_number=1))
        return await stage

    assert outcomes(in_skipping_time(run())) == [("completed", 2), ("completed", 2), ("completed", 1)]


GATHERER = job(name="joint", inputs={"jobs": "part_*", "source": "value", "min_success_ratio": 0.5})


def test_a_job_that_has_gathered_runs_again_when_a_user_reruns_its_parent_in_a_retry(in_skipping_time):
    cluster = MemoryScheduler()
    jobs = [job(name="part_good"), job("exit_code", "exit_code", name="part_bad", seconds=500), GATHERER]

    async def run():
        await cluster.run_try(jobs)
        retry = asyncio.create_task(cluster.run_try(jobs))
        await asyncio.sleep(100)
        stage_id = load_ledger(cluster).stage_id
        orders.give(cluster, orders.Order(id="1", action="rerun", names=["part_good"], stage_id=stage_id, try_number=2))
        return await retry

    assert outcomes(in_skipping_time(run())) == [("completed", 2), ("exit_code", 2), ("completed", 2)]


@pytest.mark.parametrize("stopped", ["joint", "last"])
def test_a_stopped_job_keeps_no_value_that_lacks_a_parent_which_has_since_completed(in_skipping_time, stopped):
    cluster = MemoryScheduler()
    parts = [job(name="part_good"), job("exit_code", name="part_bad", seconds=500)]
    jobs = [*parts, GATHERER, job(name="last", after="joint")]

    async def run():
        await cluster.run_try(jobs)
        retry = asyncio.create_task(cluster.run_try(jobs))
        await asyncio.sleep(100)
        stage_id = load_ledger(cluster).stage_id
        orders.give(cluster, orders.Order(id="1", action="stop", names=[stopped], stage_id=stage_id, try_number=2))
        return await retry

    completed = [(each.name, each.attempts) for each in in_skipping_time(run()).job_statuses if not each.reason]
    assert completed == [("part_good", 1), ("part_bad", 2), *[("joint", 2)] * (stopped == "last")]


def test_a_search_does_not_reuse_a_job_that_gathered_without_a_parent(in_skipping_time):
    cluster = MemoryScheduler()

    def search(*endings):
        parts = [job(name="part_good"), job(*endings, name="part_bad")]
        rounds = {0: parts, 2: [GATHERER], 3: [job(name="last")]}
        return lambda progress: [] if progress.live else rounds.get(len(progress.params), [])

    async def run():
        await cluster.run_try([], propose=search("exit_code"))
        before = len(cluster.runs)
        result = await cluster.run_try([], propose=search("exit_code"), clear=True, reuse=True, retry_max=1)
        return result.success, len(cluster.runs) - before

    # The part fails once more and completes, and then the job that gathers runs with it.
    assert in_skipping_time(run()) == (True, 3)


def test_a_changed_parent_runs_its_descendants_again_and_no_others(in_skipping_time):
    cluster, jobs = MemoryScheduler(), chains(2)

    async def run():
        await cluster.run_try(jobs)
        jobs[1] = job(name="b0", after="a0", seconds=11)
        return await cluster.run_try(jobs, clear=True, reuse=True)

    assert in_skipping_time(run()).success
    assert len(cluster.runs) == 8


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_the_promises(in_skipping_time, seed):
    dice = random.Random(seed)
    cluster = Chaining(dice.choice(KINDS), cap=dice.choice([None, None, 3, 8]))
    parents = [dice.sample(range(n), min(n, dice.choice([0, 1, 1, 2]))) for n in range(16)]
    failures = [dice.choice([0, 0, 0, 0, 1, 2]) for _ in parents]
    jobs = [
        job(*["exit_code"] * failures[n], name=f"j{n}", seconds=dice.randint(1, 90), after=[f"j{p}" for p in own])
        for n, own in enumerate(parents)
    ]

    async def run():
        result = await cluster.run_try(jobs, retry_max=1, max_concurrent=dice.choice([None, None, 2]))
        return result, cluster.live(), cluster.started()

    result, left, started = in_skipping_time(run())
    expected = []
    for n, own in enumerate(parents):
        if any(expected[each][0] != "completed" for each in own):
            expected.append(("upstream_failed", 0))
        else:
            expected.append(("exit_code", 2) if failures[n] == 2 else ("completed", failures[n] + 1))
    assert (outcomes(result), left) == (expected, [])
    assert len(started) == sum(attempts for _, attempts in expected)
    done = {run.slot: run.until for run in started if run.ending.state == "completed"}
    assert all(done[parent] <= run.began for run in started for parent in parents[run.slot])


@pytest.mark.parametrize("seed", range(60))
def test_crashes_and_lost_replies_run_no_job_twice_or_early_and_leave_none_waiting(in_skipping_time, seed):
    dice = random.Random(seed)
    cluster = Chaining(dice.choice(KINDS), cap=dice.choice([None, None, 4]))
    parents = [dice.sample(range(n), min(n, dice.choice([0, 1, 1, 2]))) for n in range(12)]
    jobs = [
        job(
            *["exit_code"] * dice.choice([0, 0, 1]),
            name=f"j{n}",
            seconds=dice.randint(1, 90),
            after=[f"j{p}" for p in own],
        )
        for n, own in enumerate(parents)
    ]
    declared = dice.choice([12, 6])
    write, submit = cluster.write, cluster.submit

    def propose(progress):
        return jobs[len(progress.params) :][:2]

    def failing_write(key, text):
        if dice.random() < 0.95:
            write(key, text)
            if dice.random() < 0.95:
                return
        raise Crash

    async def failing_submit(workspace, batches):
        answers = await submit(workspace, batches) if dice.random() < 0.85 else {}
        if not answers or dice.random() < 0.15:
            raise OutcomeUnknown("The reply was lost")
        return answers

    cluster.write, cluster.submit = failing_write, failing_submit

    async def run():
        while True:
            with contextlib.suppress(Crash):
                result = await cluster.run_try(jobs[:declared], propose=propose if declared < 12 else None, retry_max=1)
                return result, cluster.live(), cluster.started()
            await asyncio.sleep(dice.choice([0, 60]))

    result, left, started = in_skipping_time(run())
    assert (result.success, len(result.job_statuses), left) == (True, 12, [])
    done = [run for run in started if run.ending.state == "completed"]
    assert sorted(run.slot for run in done) == list(range(12))
    ends = {run.slot: run.until for run in done}
    assert all(ends[parent] <= run.began for run in started for parent in parents[run.slot])


@pytest.mark.parametrize(
    ("jobs", "policy", "complaint"),
    [
        ([job(name="a", after="b"), job(name="b", after="a")], {}, "'a' after 'b' after 'a'"),
        ([job(name="a", after="a")], {}, "wait for each other"),
        ([job(inputs={"job": "b", "source": "x"})], {}, "no job of that name"),
        ([job(name="a"), job(inputs={"job": "a", "source": "../x"})], {}, "outside the job's working folder"),
        ([job()], {"retry_on": ["upstream_failed"]}, "never retried"),
        ([job()], {"continue_on": [0]}, "exit code from 1 to 255"),
        ([job()], {"warn_before": "5m"}, "resources.walltime"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_sent(in_skipping_time, jobs, policy, complaint):
    cluster = MemoryScheduler()
    with pytest.raises(InvalidStage, match=complaint):
        in_skipping_time(cluster.run_try(jobs, **policy))
    assert not cluster.runs


def test_slices_and_retries_are_counted_apart_and_by_exit_code(in_skipping_time):
    cluster = MemoryScheduler()
    jobs = [job("85", "timeout", "75", "85"), job("85", "1"), job(*["85"] * 5)]
    policy = {"continue_on": [85, "timeout"], "max_slices": 4, "retry_max": 1, "retry_on": ["75"], "poll_interval": 600}
    result = in_skipping_time(cluster.run_try(jobs, **policy))
    assert outcomes(result) == [("completed", 5), ("exit_code", 2), ("exit_code", 4)]
    assert [each["reason"] for each in result.job_statuses[0].history] == ["exit_code", "timeout", *["exit_code"] * 2]
    assert max(run.until for run in cluster.runs if run.slot == 2) < 80
