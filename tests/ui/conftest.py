import os
import shutil

import pytest
from airflow.sdk.execution_time import task_runner
from playwright.sync_api import expect, sync_playwright

from tests.ui.scene import Supervisor

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def xcom(monkeypatch):
    supervisor = Supervisor()
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", supervisor, raising=False)
    return supervisor


@pytest.fixture(scope="module")
def browser():
    """Playwright holds this thread's event loop, so it must not outlive the module."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no chromium on the PATH")
    expect.set_options(timeout=240_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server", *_QUIET])
