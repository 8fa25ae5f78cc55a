"""The grid runs what the real client submits, and can be read and steered over plain HTTP."""

import gzip
import json
import ssl
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import pytest

from tests.standins.panda import PandaGrid

EXAMPLE = Path(__file__).with_name("example")


@pytest.fixture(scope="module")
def shared_grid():
    with PandaGrid() as grid:
        yield grid


@pytest.fixture
def grid(shared_grid):
    yield shared_grid
    shared_grid.reset()


def work(name, function, options=(), **params):
    return {"name": name, "function": function, "params": params, **dict(options)}


def submit(grid, *works, auth="oidc", username=None):
    done = subprocess.run(
        [sys.executable, "submit.py"],
        input=json.dumps({"name": f"user.alice.{uuid.uuid4().hex}", "works": works, "username": username}),
        cwd=EXAMPLE,
        env=grid.client_env(auth=auth),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])["request_id"]


def post(grid, path, token=None, **body):
    headers = {
        "Authorization": f"Bearer {token or grid.token()}",
        "Origin": grid.vo,
        "Content-Type": "application/json",
    }
    tls = ssl.create_default_context(cafile=grid.ca_file)
    return httpx.post(grid.origin + path, headers=headers, verify=tls, trust_env=False, timeout=60, **body)


def relay(grid, command, token=None, **kwargs):
    body = gzip.compress(json.dumps({"command_name": command, "kwargs": json.dumps(kwargs)}).encode())
    return post(grid, "/server/panda/relay_idds_command", token, content=body)


def statuses(grid, request_id):
    _, rows = relay(grid, "get_requests", request_id=request_id, with_transform=True).json()
    return {row["transform_name"]: row["transform_status"]["attributes"]["_name_"] for row in rows}


def results(grid, request_id):
    _, messages = relay(grid, "get_messages", request_id=request_id, transform_id="null", internal_id="null").json()
    return {message["body"]["key"]: message["body"]["ret"][:3] for message in messages if message["body"]["key"]}


def test_works_really_run_and_a_cancel_ends_them(grid, tmp_path):
    pid_file = tmp_path / "pid"
    request_id = submit(
        grid,
        work("square", "square", x=7),
        work("fail", "fail", {"attempts": 2}, reason="no beam"),
        work("endless", "shell", command=f"setsid sleep 600 & echo $! > {pid_file}; wait"),
    )
    grid.wait(lambda: grid.live_jobs() == ["endless"] and pid_file.exists() and pid_file.read_text())

    assert statuses(grid, request_id) == {
        "square": "Finished",
        "fail": "Failed",
        "endless": "Transforming",
    }
    assert results(grid, request_id) == {
        "square": [True, {"square": 49}, None],
        "fail": [False, None, "no beam"],
    }
    square, fail, _ = grid.works()
    assert (square["task_parameters"]["coreCount"], square["task_parameters"]["ramCount"]) == (2, 1500)
    assert [job["transExitCode"] for job in fail["jobs"]] == ["255", "255"]
    assert grid.calls()["submit_work"] == 3
    # The workflow names no user, so its tasks are iDDS's.
    refusal = post(grid, "/api/v1/task/kill", json={"task_id": grid.works()[2]["workload_id"]}).json()
    assert refusal["message"] == "not the task owner or no production role"

    assert relay(grid, "abort_request", grid.token("bob"), request_id=request_id).json()[1][0][0] == -1
    assert relay(grid, "abort_request", request_id=request_id).json()[1][0][0] == 0
    grid.wait(lambda: not grid.live_jobs())
    assert not Path("/proc", pid_file.read_text().strip()).exists()
    assert grid.works()[2]["task_status"] == "aborting"
    assert statuses(grid, request_id)["endless"] == "Transforming"


def test_a_site_can_be_made_to_misbehave(grid):
    grid.hold()
    grid.configure(results="stomp", unique_names=False, aborted_status="Cancelled")
    grid.force("Quarantined", name="odd")
    grid.fault("submit_work", "lost")
    names = ["twin", "twin", "odd", "killed"]
    request_id = submit(grid, *(work(name, "square", x=2) for name in names), auth="x509", username="alice")
    assert grid.live_jobs() == ["twin", "twin", "killed"]

    assert post(grid, "/api/v1/task/kill", json={"task_id": grid.works()[3]["workload_id"]}).json()["success"]
    grid.release()
    grid.wait(lambda: not grid.live_jobs())
    assert statuses(grid, request_id) == {"twin": "Finished", "odd": "Quarantined", "killed": "Cancelled"}
    assert results(grid, request_id) == {}


@pytest.mark.parametrize("flaw", [{"lifetime": -60}, {"vo": "another"}])
def test_a_bad_token_is_refused(grid, flaw):
    assert relay(grid, "ping").json() == [True, {"Status": "OK"}]
    assert relay(grid, "ping", grid.token(**flaw)).status_code == 403
