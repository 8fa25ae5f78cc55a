import subprocess
import sys

WORKER = """
import os, time
from airflow_hpc_provider._airflow.leaving import make_exit_seen
make_exit_seen()
os.close(1)
time.sleep(1)
os._exit(0)
"""


def test_a_worker_that_is_slow_to_die_has_exited_when_its_output_closes():
    with subprocess.Popen([sys.executable, "-c", WORKER], stdout=subprocess.PIPE) as worker:
        worker.stdout.read()
        assert worker.poll() == 0
