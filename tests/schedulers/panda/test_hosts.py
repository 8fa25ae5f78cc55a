"""A cached file is on one of the servers that share a name."""

import itertools
import socket
import ssl
import time
import types

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.schedulers.panda import cache
from airflow_hpc_provider._core.schedulers.panda.hosts import one_server
from tests.contract.suite import FAST, finish
from tests.standins.panda.authority import ALIAS, DAY, MEMBERS


@pytest.fixture
def alias(grid, monkeypatch):
    """Its URL. Each reverse look-up gives the next member."""
    resolve, members = socket.getaddrinfo, itertools.cycle(MEMBERS)
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *rest, **more: resolve("127.0.0.1" if host == ALIAS else host, *rest, **more),
    )
    monkeypatch.setattr(socket, "getfqdn", lambda _="": next(members))
    return grid.url.replace("127.0.0.1", ALIAS)


def test_a_sandbox_is_sent_renewed_and_fetched_on_one_server(grid, connect, alias, monkeypatch):
    grid.hold()
    hook = connect(cache_url=alias)
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    passed = []
    monkeypatch.setattr(cache, "time", types.SimpleNamespace(time=lambda: time.time() + sum(passed) * DAY))
    for _ in range(2):
        grid.age_cache(4)
        passed.append(4)
        grid.wait(lambda: hook.check_stage_status(stage_id) and grid.calls()["touch"] == len(passed))
    grid.release()
    assert finish(hook, stage_id).success


def test_behind_a_balancer_the_name_is_kept(grid, connect, alias):
    url = grid.url.replace("127.0.0.1", MEMBERS[1])
    grid.hold()
    for balanced, host in ((False, MEMBERS[0]), (True, MEMBERS[1])):
        connect(cache_url=url, behind_load_balancer=balanced).submit_stage("s", [Job(command="true")], FAST)
        (path,) = grid.folder.glob(f"cache/*/{grid.works()[-1]['sandbox']}")
        assert path.parent.name.startswith(f"{host}:")


@pytest.mark.parametrize("reverse", ["localhost", "127.0.0.1"])
def test_a_name_that_the_server_is_not_certified_for_is_not_used(grid, alias, monkeypatch, reverse):
    monkeypatch.setattr(socket, "getfqdn", lambda _="": reverse)
    assert one_server(alias, ssl.create_default_context(cafile=grid.ca_file)) == alias
