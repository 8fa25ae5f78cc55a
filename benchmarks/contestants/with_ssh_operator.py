"""Airflow's SSHRemoteJobOperator around `sbatch --wait`, a task a job, without the cost of Airflow's own tasks."""

import asyncio
import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from airflow.providers.ssh.operators.ssh_remote_job import SSHRemoteJobOperator
from airflow.sdk.exceptions import TaskDeferred

from benchmarks.event_loop import measure
from tests.scale.stages import first_event

# As many as a default sshd lets log in at once.
_WORKERS = 8


def submit(site, count):
    _defer(site, [f"sbatch --wait -p down --wrap 'echo {number}'" for number in range(count)])


def complete(site, count):
    commands = [
        f"out=$(mktemp -p ~); sbatch -Q --wait -o $out --wrap 'echo {n}' >/dev/null; cat $out" for n in range(count)
    ]

    async def run():
        loop, conn_id = asyncio.get_running_loop(), _connection(site)

        async def task(pool, command):
            return await first_event(await loop.run_in_executor(pool, _execute, conn_id, site, command))

        with ThreadPoolExecutor(_WORKERS) as pool:
            return await asyncio.gather(*(task(pool, command) for command in commands))

    return [int(Path(event["log_file"]).read_text()) for event in asyncio.run(run())]


def watch(site, count, seconds):
    triggers = _defer(site, [f"sleep {3 * seconds + 120}"] * count)
    return asyncio.run(measure(triggers, seconds, spacing=0.05))


def _defer(site, commands):
    conn_id = _connection(site)
    with ThreadPoolExecutor(_WORKERS) as pool:
        return list(pool.map(lambda command: _execute(conn_id, site, command), commands))


def _connection(site):
    conn_id = f"bench_{secrets.token_hex(4)}"
    extra = {"key_file": site["extra"]["key_file"], "no_host_key_check": True}
    os.environ[f"AIRFLOW_CONN_{conn_id.upper()}"] = json.dumps({**site, "conn_type": "ssh", "extra": extra})
    return conn_id


def _execute(conn_id, site, command):
    folder = f"{site['extra']['work_dir']}/ssh"
    operator = SSHRemoteJobOperator(
        task_id="job", ssh_conn_id=conn_id, command=command, remote_base_dir=folder, do_xcom_push=False
    )
    try:
        operator.execute({"ti": SimpleNamespace(dag_id="bench", task_id="job", run_id="run", try_number=1)})
    except TaskDeferred as deferral:
        return deferral.trigger
    raise RuntimeError("The operator did not defer")
