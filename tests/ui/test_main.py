import os
import signal
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

from airflow_hpc_provider.testing._daemon import is_listening

COMMAND = [sys.executable, "-m", "airflow_hpc_provider.ui"]
DAG = """
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("hello", schedule="@once", start_date=__import__("datetime").datetime(2024, 1, 1)):
    SlurmOperator(task_id="greet", conn_id="cluster", command="echo from the cluster")
"""


@pytest.mark.timeout(600)
def test_the_printed_login_leads_to_the_tab_and_ctrl_c_leaves_nothing(browser, tmp_path):
    (tmp_path / "hello.py").write_text(DAG)
    with subprocess.Popen([*COMMAND, "--dags", tmp_path], stdout=subprocess.PIPE, text=True) as server:
        try:
            said = {}
            while "Cluster" not in said:
                line = server.stdout.readline()
                assert line, f"It ended after saying {said}"
                label, _, value = line.strip().partition(":")
                said[label] = value.strip()
            assert said["Address"].startswith("http://127.0.0.1:")
            started = psutil.Process(server.pid).children(recursive=True)

            page = browser.new_page()
            page.set_default_timeout(180_000)
            page.goto(said["Address"])
            page.locator("input[name=username]").fill(said["Login"])
            page.locator("input[name=password]").fill(said["Password"])
            page.locator("button[type=submit]").click()
            page.get_by_role("link", name="Dags", exact=True).first.wait_for()
            while not (runs := page.request.get(f"{said['Address']}api/v2/dags/~/dagRuns").json()["dag_runs"]):
                page.wait_for_timeout(500)
            page.goto(f"{said['Address']}dags/hello/runs/{runs[0]['dag_run_id']}/tasks/greet/plugin/hpc")
            expect(page.frame_locator("iframe[title=HPC]").locator("#job pre")).to_have_text("from the cluster")
            page.close()
        finally:
            os.kill(server.pid, signal.SIGINT)

    assert server.returncode == 0
    assert not is_listening(int(said["Address"].rstrip("/").rpartition(":")[2]))
    alive = psutil.wait_procs(started, timeout=30)[1]
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_a_missing_folder_is_refused_before_anything_starts(tmp_path):
    done = subprocess.run([*COMMAND, "--dags", tmp_path / "none"], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (2, "")
    assert "none is not a folder. Name one that holds DAG files with --dags." in done.stderr
