import json
import os
import socket
import threading
from pathlib import Path
from urllib.parse import urljoin

import httpx
import pytest
from airflow.sdk.execution_time import task_runner
from playwright.sync_api import expect

from tests.rigs.airflow import AirflowRig
from tests.ui.browsing import CHROMIUM, chromium, signed_in
from tests.ui.scene import Supervisor


@pytest.fixture
def xcom(monkeypatch):
    supervisor = Supervisor()
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", supervisor, raising=False)
    return supervisor


@pytest.fixture(scope="module")
def browser():
    """Playwright holds this thread's event loop, so it must not outlive the module."""
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no chromium on the PATH")
    expect.set_options(timeout=240_000)
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def statsd():
    """The port of a StatsD server, and the lines that it has received."""
    lines = []
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))

        def listen():
            while packet := server.recv(65536):
                lines.extend(line for line in packet.decode().splitlines() if ".hpc." in line)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        yield server.getsockname()[1], lines
        server.sendto(b"", server.getsockname())
        listener.join(10)


@pytest.fixture(scope="package")
def airflow(statsd):
    """Served under a prefix, and with users of every kind."""
    config = {"metrics.statsd_on": True, "metrics.statsd_host": "127.0.0.1", "metrics.statsd_port": statsd[0]}
    config["core.auth_manager"] = "restricting.Restricting"
    users = "no_dag:viewer,no_xcom:viewer,no_log:viewer,viewer:viewer,other_team:user"
    config["core.simple_auth_manager_users"] = f"{AirflowRig.username}:admin,{users}"
    env = {"PYTHONPATH": str(Path(__file__).parents[1] / "rigs" / "plugins")}
    with AirflowRig(url_prefix="/team/a", config=config, env=env) as rig:
        yield rig


@pytest.fixture
def page(browser, airflow):
    context = signed_in(browser, airflow, viewport={"width": 1500, "height": 1100})
    page, errors, foreign = context.new_page(), [], []
    page.on("pageerror", lambda error: "hpc-tab" in (error.stack or "") and errors.append(error))
    # Airflow 3.3.0's own page asks for its version without the prefix.
    ours = (airflow.url, "blob:", urljoin(airflow.url, "/api/v2/version"))
    page.on("request", lambda request: request.url.startswith(ours) or foreign.append(request.url))
    yield page
    context.close()
    assert (errors, foreign) == ([], [])


@pytest.fixture
def sign_in(airflow):
    """Gives a user's token."""

    def token(user):
        login = {"username": user, "password": json.loads((airflow.home / "passwords.json").read_text())[user]}
        return httpx.post(f"{airflow.url}/auth/token", json=login, trust_env=False, timeout=120).json()["access_token"]

    return token
