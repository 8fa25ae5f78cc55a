"""200 mapped tasks at once in a real Airflow, against an sshd with OpenSSH's default limits."""

import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.tables import judged, table
from tests.rigs.airflow import AirflowRig
from tests.rigs.slurm import SlurmRig

_TASKS = 200
_DAG = f"""
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("mapped", max_active_tasks={_TASKS}):
    SlurmOperator.partial(task_id="job", conn_id="cluster", retries=0).expand(
        command=[f"echo {{n}}" for n in range({_TASKS})]
    )
"""
# Airflow's own defaults of 32 workers and a heartbeat every 5 s; and patience, since they all share this machine.
CONFIG = {
    "core.parallelism": 32,
    # Its plugin imports the provider once, and not in each worker.
    "core.plugins_folder": Path(__file__).parents[1] / "tests/rigs/plugins",
    "scheduler.task_instance_heartbeat_timeout": 600,
    "triggerer.triggerer_health_check_threshold": 300,
    "workers.min_heartbeat_interval": 5,
}


def mapped():
    return table(
        ["Transport", f"Tasks that passed, of {_TASKS}", "`sbatch`", "`squeue`", "Logins", "Seconds"],
        *(_run(transport, most) for transport, most in (("ssh", _TASKS + 1), ("openssh", 5))),
    )


def _run(transport, most_logins):
    with SlurmRig() as cluster:
        with AirflowRig(connections={"cluster": cluster.connection(transport=transport)}, config=CONFIG) as airflow:
            airflow.write_dag("mapped.py", _DAG)
            began, run = time.monotonic(), airflow.trigger("mapped")
            airflow.wait_for_run(run, 3600)
            seconds = time.monotonic() - began
            passed = Counter(task["state"] for task in airflow.tasks(run))["success"]
            if passed < _TASKS:
                print(airflow.failures(run), file=sys.stderr)
        calls = [len(cluster.faults.calls(command)) for command in ("sbatch", "squeue")]
        logins = f"at most {most_logins}: {judged(cluster.logins(), most=most_logins, digits=0)}"
    return [f"`{transport}`", judged(passed, least=_TASKS, digits=0), *calls, logins, round(seconds)]
