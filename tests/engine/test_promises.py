"""The engine through random crashes, lost replies, late twins, requeues, caps, clears and outages."""

import asyncio
import os
import random

import pytest

from airflow_hpc_provider._core.engine.store import load_ledger
from airflow_hpc_provider._core.engine.try_setup import Declaration
from tests.engine.simulation import Cluster, Task

SEEDS = int(os.environ.get("HPC_TEST_SEEDS", "300"))


@pytest.fixture
def simulate(monkeypatch, in_skipping_time):
    def run(seed, **options):
        monkeypatch.setattr(random, "uniform", random.Random(seed).uniform)
        return in_skipping_time(campaign(random.Random(seed), **options))

    return run


async def campaign(chance, guard=True):
    """Tries until every job has completed, and returns each broken promise."""
    cluster = Cluster(chance, chance.random() < 0.6, guard, cap=chance.choice([None, None, 3, 6]))
    cluster.forbids_updates = chance.random() < 0.3
    policy = {
        "retry_max": chance.randrange(3),
        "max_concurrent": chance.choice([None, 1, 3, 5]),
        "fail_fast": chance.random() < 0.2,
    }
    jobs = [{"name": f"j{n}", "command": "v1", "resources": {"cpus": 1 + n % 2}} for n in range(chance.randint(1, 10))]
    reuse = chance.random() < 0.5
    task, broken = Task(cluster), cluster.violations
    life = asyncio.create_task(cluster.live_on())
    clears, before_clear = 0, []
    async with asyncio.timeout(200_000):
        while True:
            cluster.calm = task.number > 12
            result = await task.run_try(Declaration(jobs, None, policy, reuse_completed=reuse))
            if task.max_tries > clears:
                clears, before_clear = task.max_tries, list(cluster.elements)
            if result is not None:
                broken += wrong_verdicts(cluster, result, jobs, [] if reuse else before_clear, load_ledger(task))
                broken += [f"{each.name} is left {each.state}" for each in cluster.live() if cluster.owns(each)]
                if result.success:
                    break
            if cluster.chance(0.2):
                jobs = chance.sample(jobs, len(jobs))
                jobs[0] = {**jobs[0], "command": f"v{task.number}"}
            await asyncio.sleep(chance.choice([0, 5, 100]))
    await asyncio.sleep(100)
    broken += [f"{each.name} ran after its task" for each in cluster.live() if each.ran]
    if cluster.most_running > (policy["max_concurrent"] or len(jobs)):
        broken.append(f"{cluster.most_running} ran at once")
    life.cancel()
    return broken, task.lines


def wrong_verdicts(cluster, result, jobs, outdated, ledger):
    for status, job in zip(result.job_statuses, jobs, strict=True):
        runs = [each for each in cluster.elements if each.name == job["name"] and each.id == status.native_id]
        truly = any(each.ran and each.state == "completed" for each in runs)
        if (status.status == "completed") != truly:
            yield f"{status.name} is called {status.status}, but is {[each.state for each in runs]}"
        elif truly and runs[0].command.decode().strip() != job["command"]:
            yield f"{status.name} has the result of another command"
        elif truly and any(each is runs[0] for each in outdated):
            yield f"{status.name} has a result from before the clear"
    for slot in ledger.slots:
        attempts = sum(slot in sub.tried for sub in ledger.submissions if sub.try_number == ledger.current.number)
        if attempts > ledger.rules.retry_max + 1:
            yield f"slot {slot} had {attempts} attempts in one try"


def test_promises_hold_through_random_faults(simulate):
    happened = []
    for seed in range(SEEDS):
        broken, lines = simulate(seed)
        assert not broken, (seed, lines)
        happened += lines
    story = "\n".join(happened)
    for event in (
        "crashed",
        "cleared",
        "whose reply was lost",
        "answers again",
        "fed in",
        "attaching to",
        "fail_fast",
        "Forbidden",
    ):
        assert event in story


def test_without_the_guard_a_twin_is_caught_running(simulate):
    assert any("twice" in " ".join(simulate(seed, guard=False)[0]) for seed in range(SEEDS))
