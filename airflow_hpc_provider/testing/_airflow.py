"""A real Airflow on loopback, in a home of its own."""

import contextlib
import json
import os
import secrets
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from airflow_hpc_provider.testing._airflow_client import AirflowClient
from airflow_hpc_provider.testing._daemon import LOOPBACK, Daemon, Throwaway, is_listening, reserve_port

_AIRFLOW = (sys.executable, "-P", "-m", "airflow")

_SETTINGS = {
    "core.executor": "airflow_hpc_provider.executors.local.LocalExecutor",
    "core.parallelism": 8,
    "core.load_examples": False,
    "core.dags_are_paused_at_creation": False,
    "core.hostname_callable": "socket.gethostname",
    "core.min_serialized_dag_update_interval": 0,
    "scheduler.scheduler_idle_sleep_time": 0.5,
    "scheduler.trigger_timeout_check_interval": 2,
    # Notice a new or changed file at once, and leave the others alone.
    "dag_processor.refresh_interval": 1,
    "dag_processor.bundle_refresh_check_interval": 1,
    "dag_processor.min_file_process_interval": 3600,
    # A busy laptop is slow, not broken.
    "core.dagbag_import_timeout": 180,
    "dag_processor.dag_file_processor_timeout": 240,
    "workers.execution_api_timeout": 60,
}


class ThrowawayAirflow(AirflowClient, Throwaway):
    """A context manager: API server, scheduler, DAG processor and triggerer, on SQLite.

    ::

        with ThrowawayAirflow(dags, connections={"cluster": cluster.connection()}) as airflow:
            run = airflow.trigger("campaign", conf={"size": 20})
            assert airflow.wait_for_run(run) == "success"
            print(airflow.xcom(run, "sweep", "objectives"), airflow.log(run, "sweep"))

    Once entered it has ``url``, ``username``, ``password``, ``home`` (with a log for each component),
    ``dags_folder`` and ``env``. The caller's ``AIRFLOW*`` variables are ignored. Leaving kills every
    process that Airflow started, detached ones included.

    :param dags_folder: by default an empty folder in the home.
    :param connections: ``{conn_id: connection as JSON}``.
    :param config: Airflow settings, as ``{"core.parallelism": 32}``.
    :param env: more variables for every component.
    :param home: a folder to use and keep; by default a temporary one.
    :param port: the API server's; by default a free one.
    :param busy: runs will be started or changed while tasks run. On SQLite such a change stalls the server's event
        loop until the database is free, which deadlocks with a worker's write, so workers get a server of their own.
    """

    username = "admin"
    _url_prefix = ""

    def __init__(
        self,
        dags_folder: str | Path | None = None,
        *,
        connections: Mapping[str, Mapping[str, Any]] | None = None,
        config: Mapping[str, object] | None = None,
        env: Mapping[str, str] | None = None,
        home: Path | None = None,
        port: int | None = None,
        busy: bool = True,
    ) -> None:
        self._busy = busy
        self._dags_folder = dags_folder
        self._connections = connections or {}
        self._config = config or {}
        self._extra_env = env or {}
        self._home = home
        self._port = port
        self._components: dict[str, Daemon] = {}

    def _open(self) -> None:
        if self._port and is_listening(self._port):
            raise RuntimeError(f"Port {self._port} is in use. Choose another for Airflow.")
        self._prepare()
        self._start()

    def cli(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run an ``airflow`` command in this home."""
        done = subprocess.run(
            [*_AIRFLOW, *arguments], env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if check and done.returncode:
            output = (done.stdout + done.stderr)[-4000:]
            raise RuntimeError(f"`airflow {' '.join(arguments)}` exited with {done.returncode}:\n{output}")
        return done

    def check(self) -> None:
        for component in self._components.values():
            component.check()

    def _prepare(self) -> None:
        home = self._home or self._stack.enter_context(tempfile.TemporaryDirectory(prefix="airflow-"))
        self.home = Path(home).resolve()
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.dags_folder = Path(self._dags_folder or self.home / "dags").resolve()
        if self._dags_folder is None:
            self.dags_folder.mkdir(exist_ok=True)
        self.port = self._port or reserve_port(self._stack)
        self.url = f"http://{LOOPBACK}:{self.port}{self._url_prefix}"
        self.password = secrets.token_hex(8)
        passwords = self.home / "passwords.json"
        passwords.touch(mode=0o600)
        passwords.write_text(json.dumps({self.username: self.password}))
        # With a write-ahead log, readers do not make the one writer wait.
        with contextlib.closing(sqlite3.connect(self.home / "airflow.db")) as database:
            database.execute("PRAGMA journal_mode=WAL")
        settings = {
            **_SETTINGS,
            "core.dags_folder": self.dags_folder,
            "core.simple_auth_manager_users": f"{self.username}:admin",
            "core.simple_auth_manager_passwords_file": passwords,
            "database.sql_alchemy_conn": f"sqlite:///{self.home}/airflow.db?timeout=60",
            "api.host": LOOPBACK,
            "api.port": self.port,
            "api.base_url": f"{self.url}/",
            "api_auth.jwt_secret": secrets.token_urlsafe(64),
            **self._config,
        }
        no_proxy = ",".join(filter(None, [LOOPBACK, os.environ.get("no_proxy", os.environ.get("NO_PROXY"))]))
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")},
            "AIRFLOW_HOME": str(self.home),
            "no_proxy": no_proxy,
            **{f"AIRFLOW__{key.replace('.', '__').upper()}": str(value) for key, value in settings.items()},
            **{f"AIRFLOW_CONN_{key.upper()}": json.dumps(value) for key, value in self._connections.items()},
            **self._extra_env,
        }

    def _start(self) -> None:
        self.cli("db", "migrate")
        server = self._spawn("api-server", "api-server")
        workers_server, workers_port = server, self.port
        if self._busy:
            workers_port = reserve_port(self._stack)
            workers_url = f"http://{LOOPBACK}:{workers_port}{self._url_prefix}/execution/"
            self.env["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"] = workers_url
            arguments = ("--apps", "execution", "--port", str(workers_port))
            workers_server = self._spawn("execution-api", "api-server", *arguments)
        self._spawn("dag-processor", "dag-processor")
        # The log servers would listen on every interface.
        self._spawn("scheduler", "scheduler", "--skip-serve-logs")
        self._spawn("triggerer", "triggerer", "--skip-serve-logs")
        server.wait_until(lambda: is_listening(self.port))
        workers_server.wait_until(lambda: is_listening(workers_port))
        # No kept-alive connections: the server may close one just as a request goes out.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = self._stack.enter_context(
            httpx.Client(base_url=self.url, timeout=120, limits=limits, trust_env=False)
        )
        login = self.http.post("/auth/token", json={"username": self.username, "password": self.password})
        self.http.headers["Authorization"] = f"Bearer {login.raise_for_status().json()['access_token']}"
        self._wait(self._is_healthy, lambda: f"Airflow to be healthy: {self.api('GET', '/monitor/health')}")

    def _is_healthy(self) -> bool:
        health = self.api("GET", "/monitor/health")
        return all(health[part]["status"] == "healthy" for part in ("scheduler", "triggerer", "dag_processor"))

    def _spawn(self, name: str, *arguments: str) -> Daemon:
        component = Daemon([*_AIRFLOW, *arguments], env=self.env, log=self.home / f"{name}.log")
        self._stack.callback(component.close)
        self._components[name] = component
        return component
