import asyncio
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from airflow.providers.ssh.hooks.ssh import SSHHookAsync

from airflow_hpc_provider.testing import SlurmCluster
from tests.rigs.waiting import wait_for


@pytest.fixture(scope="module")
def cluster():
    with SlurmCluster() as running:
        yield running


def start_stubborn_job(cluster, folder):
    """Return the processes of a job that ignores TERM, and of its detached child."""
    pids = folder / "pids"
    script = f"trap '' TERM; (env -i setsid sleep 600 & echo $! >{pids}); echo $$ >>{pids}; sleep 600"
    cluster.run("sbatch", "--wrap", script)
    return processes_in(pids)


def processes_in(file):
    wait_for(lambda: file.exists() and len(file.read_text().split()) == 2)
    return [psutil.Process(int(pid)) for pid in file.read_text().split()]


def test_airflows_ssh_hook_runs_a_job_with_the_connection(cluster, monkeypatch):
    connection = cluster.connection(min_poll_interval=1)
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(connection))
    command = 'sbatch --wait --quiet -p gpu --gpus 2 -o out --wrap "printenv CUDA_VISIBLE_DEVICES"; cat ~/out'

    assert asyncio.run(SSHHookAsync("cluster").run_command(command)) == (0, "0,1\n", "")
    assert connection["conn_type"] == "slurm"
    assert connection["extra"]["min_poll_interval"] == 1


def test_jobs_share_the_node_except_in_the_down_partition(cluster):
    cluster.run("sbatch", "-J", "share", "-p", "down", "--wrap", "true")
    cluster.run("sbatch", "-J", "share", "--array", "1-3", "--wrap", "sleep 600")

    def states():
        return sorted(cluster.run("squeue", "-h", "-r", "-n", "share", "-o", "%P:%T").split())

    wait_for(lambda: states() == ["batch:RUNNING"] * 3 + ["down:PENDING"], message=states)


def test_a_job_over_its_memory_is_killed(cluster, tmp_path):
    hog = f"{sys.executable} -c 'import time; held = b\"x\" * 200_000_000; time.sleep(600)'"
    with pytest.raises(subprocess.CalledProcessError):
        cluster.run("sbatch", "--wait", "--mem=20M", "-o", tmp_path / "log", "--wrap", hog)
    assert "memory limit" in (tmp_path / "log").read_text()


def test_a_failed_command_shows_what_slurm_said(cluster):
    with pytest.raises(subprocess.CalledProcessError, match="time limit is invalid"):
        cluster.run("sbatch", "--time=8-0", "--wrap", "true")


def test_leaving_removes_jobs_and_files_and_spares_another_cluster(cluster, tmp_path):
    with SlurmCluster() as second:
        processes = start_stubborn_job(second, tmp_path)
        folder = Path(second.connection()["extra"]["work_dir"]).parent
        assert folder.exists()

    assert not any(process.is_running() for process in processes)
    assert not folder.exists()
    assert "UP" in cluster.run("scontrol", "ping")


def test_nothing_outlives_a_killed_owner(tmp_path):
    program = f"""
import pathlib, time
from tests.testing.test_slurm_cluster import SlurmCluster, start_stubborn_job
with SlurmCluster() as cluster:
    start_stubborn_job(cluster, pathlib.Path({str(tmp_path)!r}))
    print(cluster.connection()["extra"]["work_dir"], flush=True)
    time.sleep(600)
"""
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", program], cwd=root, stdout=subprocess.PIPE, text=True) as owner:
        folder = Path(owner.stdout.readline().strip()).parent
        processes = psutil.Process(owner.pid).children(recursive=True)
        assert {"slurmctld", "sleep"} <= {process.name() for process in processes}
        owner.send_signal(signal.SIGKILL)

    wait_for(lambda: not any(is_live(process) for process in processes))
    shutil.rmtree(folder)


def is_live(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_missing_parts_are_named_with_their_packages(monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, path: None if name == "munged" else which(name, path=path))
    with (
        pytest.raises(FileNotFoundError, match=r"Cannot find munged\..*apt-get install munge$"),
        SlurmCluster(),
    ):
        pass


def test_the_fixture_works_as_a_plugin(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["airflow_hpc_provider.testing.fixtures"]')
    (tmp_path / "test_it.py").write_text('def test(slurm_cluster): assert "gpu" in slurm_cluster.run("sinfo")')
    result = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in result.stdout


def test_importing_does_not_need_pytest():
    program = "import sys; sys.modules['pytest'] = None; import airflow_hpc_provider.testing"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
