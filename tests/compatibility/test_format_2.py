"""A stage that grows, as it was stored just after a proposal. The sample is never rewritten."""

import asyncio
import json
from pathlib import Path

from tests.engine.memory import MemoryScheduler, job


def test_its_reports_and_added_jobs_are_taken_up():
    cluster, told = MemoryScheduler(min_poll_interval=0.01), []
    sample = json.loads(Path(__file__).with_name("ledger-2.json").read_text())
    cluster.stored = {key: json.dumps(value) for key, value in sample.items()}

    def propose(progress):
        told.extend(each.name for each in progress.fresh)

    first = job(name="first", seconds=0)
    result = asyncio.run(cluster.run_try([first], propose=propose, continue_on=[85], poll_interval=0.01))
    assert [(each.name, each.reason, each.attempts) for each in result.job_statuses] == [
        ("first", None, 1),
        ("sliced", None, 2),
        ("broken", "exit_code", 1),
        ("child", None, 1),
        ("orphan", "upstream_failed", 0),
    ]
    assert (told, len(cluster.runs)) == (["orphan", "child"], 1)
