"""exchanges.json holds what panda-server 1.0.4 answered. Jobs' records lack hosts, commands, files and most nulls."""

import asyncio
import json
import ssl
from pathlib import Path

import httpx
import pytest

from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.panda.polling import check_tasks, explain
from airflow_hpc_provider._core.schedulers.panda.replies import Work
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.settings import Connection
from airflow_hpc_provider._core.schedulers.panda.states import Facts, observe

EXCHANGES = json.loads(Path(__file__).with_name("exchanges.json").read_text())
ABORTED, OUT_OF_MEMORY, ABORTING, RUNNING, UNKNOWN = 1, 9, 12, 13, 999
ABSENT, CACHED = (each["arguments"]["file_name"] for each in EXCHANGES if "touch" in each["path"])


class Recorded(Server):
    """Answers only what the real one was asked, word for word."""

    def __init__(self):
        super().__init__(Connection(Endpoint("panda", host="127.0.0.1", password="token", extra={"vo": "vo"})))

    async def _api(self, method, path, host=None, **options):
        asked = {"method": method, "path": path, "arguments": options["json" if method == "POST" else "params"]}
        (reply,) = (each["reply"] for each in EXCHANGES if asked.items() <= each.items())
        return reply


def facts_of(task, status, **known):
    row = {"transform_name": "w", "transform_id": 1, "transform_workload_id": task}
    return Facts(Work.model_validate(row | {"transform_status": {"attributes": {"_name_": status}}}), **known)


@pytest.mark.parametrize(("task", "state"), [(ABORTED, "cancelled"), (ABORTING, "cancelled"), (UNKNOWN, "queued")])
def test_a_task_is_over_once_its_job_is_cancelled(task, state):
    facts = facts_of(task, "Transforming")
    asyncio.run(check_tasks(Recorded(), [facts]))
    assert observe(facts, cancelling=True).state == state


def test_a_task_that_is_aborting_is_live_until_then():
    assert facts_of(ABORTING, "Transforming", task_status="aborting").is_live


def test_the_pilots_error_is_read_from_the_jobs_record():
    facts = facts_of(OUT_OF_MEMORY, "Failed", task_status="failed")
    asyncio.run(explain(Recorded(), [facts]))
    seen = observe(facts)
    assert seen.state == "out_of_memory"
    assert "pilot error 1212: Payload ran out of memory" in seen.note


def test_kills_and_renewals():
    assert asyncio.run(Recorded().kill_task(RUNNING)) is None
    assert "aborted status" in asyncio.run(Recorded().kill_task(ABORTED))
    assert [asyncio.run(Recorded().touch_sandbox(name, "")) for name in (CACHED, ABSENT)] == [True, False]


@pytest.mark.parametrize(
    "exchange",
    [each for each in EXCHANGES if {UNKNOWN, ABSENT} & set(map(each["arguments"].get, ["task_id", "file_name"]))],
    ids=lambda each: each["path"],
)
def test_the_stand_in_says_the_same_of_what_it_does_not_have(grid, exchange):
    reply = httpx.request(
        exchange["method"],
        f"{grid.origin}/api/v1/{exchange['path']}",
        headers={"Authorization": f"Bearer {grid.token()}", "Origin": grid.vo, "Accept": "application/json"},
        verify=ssl.create_default_context(cafile=grid.ca_file),
        **{"json" if exchange["method"] == "POST" else "params": exchange["arguments"]},
    )
    assert reply.json() == exchange["reply"]
