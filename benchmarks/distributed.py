"""python -m benchmarks.distributed

Runs stages on PostgreSQL with CeleryExecutor on Redis. Two workers and two triggerers each have a home and a
temporary folder of their own, and share only the DAGs. While the jobs run, a worker is killed and its files deleted.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from cryptography.fernet import Fernet

from airflow_hpc_provider.testing._airflow import ThrowawayAirflow
from airflow_hpc_provider.testing._daemon import LOOPBACK, find_programs, is_listening, reserve_port
from benchmarks import packages
from tests.rigs.databases import postgresql, serve
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

_TASKS = 4
_PATIENCE = 900
_WORKERS, _TRIGGERERS = ("worker-1", "worker-2"), ("triggerer-1", "triggerer-2")
_DAG = r'''
import os

from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

AWKWARD = r"""
printf 'before\0after \377\n'
echo '{"nan": NaN, "infinite": -Infinity, "huge": 1e999}' >"$HPC_OBJECTIVES"
until [ -e GATE ]; do sleep 1; done
"""
UNSTORABLE = r"""printf %s '"nul \u0000 and half a pair \ud800"' >"$HPC_OBJECTIVES" """
JOBS = [{"name": "awkward", "command": AWKWARD}, {"name": "unstorable", "command": UNSTORABLE}]


def collected(context, result):
    context["task"].log.info("Collected by process %d", os.getpid())


with DAG("spread"):
    SlurmOperator.partial(
        task_id="stage", conn_id="cluster", jobs=JOBS, policy={"min_success_ratio": 0.5}, post_execute=collected
    ).expand(stage_name=[f"stage{number}" for number in range(TASKS)])
'''


class SpreadAirflow(ThrowawayAirflow):
    def kill(self, name):
        self._components.pop(name).close()
        shutil.rmtree(self.home / name)

    def logged(self, name, index):
        """What one worker or triggerer has logged for a mapped task, in its own home."""
        files = (self.home / name).glob(f"logs/dag_id=spread/*/*/map_index={index}/*")
        return "".join(file.read_text(errors="replace") for file in files)

    def _start(self):
        super()._start()
        for name in _WORKERS:
            self._spawn(name, "celery", "worker", "--skip-serve-logs", "--celery-hostname", name)
        self._spawn(_TRIGGERERS[1], "triggerer", "--skip-serve-logs")
        for name in _WORKERS:
            worker = self._components[name]
            worker.wait_until(lambda log=worker.log: " ready." in log.read_text(errors="replace"))

    def _spawn(self, name, *arguments):
        name = _TRIGGERERS[0] if name == "triggerer" else name
        if name not in (*_WORKERS, *_TRIGGERERS):
            return super()._spawn(name, *arguments)
        home, shared = self.home / name, self.env
        (home / "tmp").mkdir(parents=True)
        self.env = {**shared, "AIRFLOW_HOME": str(home), "HOME": str(home), "TMPDIR": str(home / "tmp")}
        try:
            return super()._spawn(name, *arguments)
        finally:
            self.env = shared


def main():
    path = os.pathsep.join(filter(None, [str(packages.celery_path()), os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="distributed-")))
        database, broker = postgresql(stack, folder), _start_redis(stack, folder)
        cluster = stack.enter_context(SlurmRig())
        # The key travels in the connection, so that no file is shared for it.
        connection = cluster.connection(private_key=cluster.sshd.key_file.read_text())
        del connection["extra"]["key_file"]
        gate = cluster.folder / "gate"
        (folder / "dags").mkdir()
        (folder / "dags" / "spread.py").write_text(_DAG.replace("GATE", str(gate)).replace("TASKS", str(_TASKS)))
        config = {
            "core.executor": "CeleryExecutor",
            "core.fernet_key": Fernet.generate_key().decode(),
            "database.sql_alchemy_conn": database,
            "celery.broker_url": broker,
            "celery.result_backend": broker,
            "celery.worker_concurrency": 2,
            "celery.operation_timeout": 60,
            "triggerer.capacity": _TASKS // 2,
            "triggerer.triggerer_health_check_threshold": 120,
        }
        options = {"connections": {"cluster": connection}, "config": config, "env": {"PYTHONPATH": path}}
        airflow = stack.enter_context(SpreadAirflow(folder / "dags", **options))
        _demonstrate(airflow, cluster, gate)


def _demonstrate(airflow, cluster, gate):
    run, indexes = airflow.trigger("spread"), range(_TASKS)

    def who(names, index, pattern):
        def found():
            airflow.check()
            return next((name for name in names if re.search(pattern, airflow.logged(name, index))), None)

        return wait_for(found, _PATIENCE, lambda: f"{pattern!r} in {[airflow.logged(n, index) for n in names]}", 1)

    submitters = [who(_WORKERS, index, "Submitted ") for index in indexes]
    watchers = [who(_TRIGGERERS, index, "trigger .* starting") for index in indexes]
    airflow.kill(submitters[0])
    gate.touch()
    state = airflow.wait_for_run(run, _PATIENCE)
    _require(state == "success", f"The run failed: {[airflow.logged(name, 0) for name in _WORKERS]}")

    print("| Task | Submitted by | Watched by | Collected by |\n| --- | --- | --- | --- |")
    for index in indexes:
        print(f"| {index} | {submitters[index]} | {watchers[index]} | {who(_WORKERS, index, 'Collected by')} |")
        awkward, unstorable = airflow.xcom(run, "stage", map_index=index)["job_statuses"]
        numbers = {"nan": "NaN", "infinite": "-Infinity", "huge": "Infinity"}
        _require(awkward["objectives"] == numbers, f"The objectives have changed: {awkward}")
        _require(re.fullmatch(r"before.*after .+\n", awkward["stdout"]), f"The log has changed: {awkward}")
        _require(unstorable["reason"] == "bad_output", f"What JSONB cannot hold was not refused: {unstorable}")
    _require(len(cluster.faults.calls("sbatch")) == _TASKS, "A stage was submitted twice")
    print(f"\n{submitters[0]} was killed, and its files deleted, while the jobs ran. {_TASKS} stages, {_TASKS} sbatch.")
    print(f"From JSONB: objectives {json.dumps(awkward['objectives'])}, stdout {json.dumps(awkward['stdout'])}")
    print(f"A job whose objectives JSONB cannot hold failed alone: {unstorable['message']}")


def _require(condition, complaint):
    if not condition:
        sys.exit(complaint)


def _start_redis(stack, folder):
    port, password, settings = reserve_port(stack), secrets.token_hex(16), folder / "redis.conf"
    settings.touch(0o600)
    settings.write_text(f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\n')
    command = [find_programs({"redis-server": "redis-server"})["redis-server"], settings]
    serve(stack, command, folder / "redis.log").wait_until(lambda: is_listening(port))
    return f"redis://:{password}@{LOOPBACK}:{port}/0"


if __name__ == "__main__":
    main()
