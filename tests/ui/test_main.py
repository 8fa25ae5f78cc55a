import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from airflow_hpc_provider.testing._daemon import is_listening
from tests.rigs.waiting import wait_for

COMMAND = [sys.executable, "-m", "airflow_hpc_provider.ui"]
DAG = """
from datetime import datetime

from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("hello", schedule="@once", start_date=datetime(2024, 1, 1)):
    SlurmOperator(task_id="greet", conn_id="cluster", command="echo from the cluster")
"""


@pytest.mark.xdist_group("own_airflow")
@pytest.mark.timeout(600)
def test_the_printed_login_works_a_dag_runs_on_the_cluster_and_ctrl_c_leaves_nothing(tmp_path):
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

            with httpx.Client(base_url=said["Address"], trust_env=False, timeout=120) as http:
                login = http.post("auth/token", json={"username": said["Login"], "password": said["Password"]})
                http.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
                address = "api/v2/dags/~/dagRuns?state=success&state=failed"
                [run] = wait_for(lambda: http.get(address).json()["dag_runs"], timeout=400, interval=1)
                assert run["state"] == "success"
                assert "<title>HPC</title>" in http.get("hpc-tab/index.html").text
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
