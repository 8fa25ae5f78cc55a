"""The throwaway Airflow, with what an operator's life can throw at it.

    with AirflowRig(connections={"cluster": cluster.connection()}) as airflow:
        airflow.write_dag("sweep.py", source)
        run = airflow.trigger("sweep", conf={...})
        airflow.wait_until_watched(run, "stage")        # deferred, and its trigger is running

        stalled = airflow.triggerers[0]
        stalled.pause()
        paused_at = time.time()
        airflow.start_triggerer()                       # takes over after HANDOVER_SECONDS
        airflow.wait_until_watched(run, "stage", since=paused_at)
        stalled.resume()

        airflow.mark(run, "stage", "failed")
        assert airflow.wait_for_run(run) == "failed"

Starting takes a quarter of a minute, so share one between tests (`pytest.mark.xdist_group` keeps them in one
process), give each test its own DAG and connection (`write_dag`, `add_connection`), and call
`reset_triggerers()` after a test that disturbs them. `ThrowawayAirflow` documents the arguments, and
`AirflowClient` the methods that read runs, tasks, XComs and logs.

Airflow keeps one log file for each try and triggerer, and empties it whenever that triggerer starts a trigger
for that try again, so `log()` may lack the lines of an earlier deferral.
"""

import contextlib
import itertools
import json
import re
import signal
import sqlite3
import textwrap
import time
from datetime import datetime

import httpx
import psutil

from airflow_hpc_provider.testing._airflow import ThrowawayAirflow

HANDOVER_SECONDS = 10
SETTINGS = {
    # The sweeper would hide a worker or a trigger that fails to cancel.
    "hpc.sweep_interval": 0,
    "triggerer.job_heartbeat_sec": 1,
    "triggerer.triggerer_health_check_threshold": HANDOVER_SECONDS,
    "workers.min_heartbeat_interval": 1,
    "scheduler.scheduler_idle_sleep_time": 1,
    "scheduler.task_instance_heartbeat_timeout": 45,
    "scheduler.task_instance_heartbeat_timeout_detection_interval": 2,
    "core.default_task_retry_delay": 1,
    "core.task_success_overtime": 240,
}


class Triggerer:
    """One `airflow triggerer`, with the child process that runs its triggers."""

    def __init__(self, daemon, database, forget):
        self._daemon = daemon
        self._database = database
        self._forget = forget
        self.log = daemon.log

    def processes(self):
        """As `psutil.Process`, for measuring."""
        return self._daemon.processes()

    def died_of_a_clear(self):
        """Airflow's triggerer exits if a task is cleared just as it stores that task's event."""
        return not self._daemon.is_alive() and "StaleDataError: UPDATE statement on table 'task_instance'" in (
            self.log.read_text()
        )

    def stop(self):
        """Shut it down in good order, as a deployment does, and wait."""
        self._forget(self)
        self.resume()
        self._daemon.terminate()

    def kill(self):
        """SIGKILL. Its triggers move to another triggerer after HANDOVER_SECONDS."""
        self._forget(self)
        # Frozen first, so that neither half sees the other die.
        self.pause()
        self._daemon.close()

    def pause(self):
        """SIGSTOP, but not in the middle of a write, which would lock all of Airflow out of SQLite."""
        with contextlib.closing(sqlite3.connect(self._database, timeout=60)) as database:
            database.execute("BEGIN IMMEDIATE")
            self._signal(signal.SIGSTOP)

    def resume(self):
        """SIGCONT."""
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class AirflowRig(ThrowawayAirflow):
    """`url_prefix="/team"` serves Airflow under that path. `triggerers` lists those not stopped or killed."""

    _pause = 1

    def __init__(self, dags_folder=None, *, url_prefix="", config=None, **options):
        super().__init__(dags_folder, config={**SETTINGS, **(config or {})}, **options)
        self._url_prefix = url_prefix.rstrip("/")
        self._serial = itertools.count(2)
        self.triggerers = []

    def add_connection(self, conn_id, connection):
        """Store a connection in the database, replacing any with that id."""
        if self._find(f"/connections/{conn_id}"):
            self.api("DELETE", f"/connections/{conn_id}")
        extra = json.dumps(connection.get("extra", {}))
        self.api("POST", "/connections", {**connection, "connection_id": conn_id, "extra": extra})

    def write_dag(self, filename, source):
        """Add or replace a file in `dags_folder`, and wait until Airflow has parsed this text (dedented)."""
        source = textwrap.dedent(source)
        stale_errors = self._import_errors(filename)
        draft = self.dags_folder / f"{filename}.draft"
        draft.write_text(source)
        draft.replace(self.dags_folder / filename)

        def parsed():
            for error in self._import_errors(filename):
                if error not in stale_errors:
                    raise RuntimeError(f"Airflow cannot import {filename}:\n{error['stack_trace']}")
            for dag in self._list("/dags", "dags"):
                if dag["relative_fileloc"] == filename:
                    if (self._find(f"/dagSources/{dag['dag_id']}") or {}).get("content") == source:
                        return True
                    # A change made while the file was being parsed would go unnoticed.
                    with contextlib.suppress(httpx.HTTPStatusError):
                        self.api("PUT", f"/parseDagFile/{dag['file_token']}")
            return False

        self._wait(parsed, lambda: f"{filename} to be parsed")

    def mark(self, run, task_id, state, map_index=-1):
        """Mark a task "failed", "success" or "skipped", as a user does in the UI."""
        suffix = f"/{map_index}" if map_index >= 0 else ""
        self.api("PATCH", f"{run.path}/taskInstances/{task_id}{suffix}", {"new_state": state})

    def mark_run(self, run, state):
        self.api("PATCH", run.path, {"state": state})

    def pause(self, *dag_ids):
        """And wait until the scheduler has let go of their runs: it exits if one is deleted that it has in hand."""

        def heartbeat():
            return _seconds(self.api("GET", "/monitor/health")["scheduler"]["latest_scheduler_heartbeat"])

        for dag_id in dag_ids:
            self.api("PATCH", f"/dags/{dag_id}", {"is_paused": True})
        paused_at = time.time()
        self._wait(lambda: heartbeat() > paused_at, lambda: "the scheduler to finish its round")

    def clear(self, run, task_id, map_index=-1, **options):
        """Clear a task in any state. `options` are the API's, such as `run_on_latest_version=True`."""
        body = {
            "dry_run": False,
            "only_failed": False,
            "reset_dag_runs": True,
            "dag_run_id": run.run_id,
            "task_ids": [[task_id, map_index] if map_index >= 0 else task_id],
        }
        self.api("POST", f"/dags/{run.dag_id}/clearTaskInstances", {**body, **options})

    def failed_it_while_queued(self, run, task_id):
        """A clear gives a task a new id. If it is being queued just then, its worker has the old one, and fails."""
        task = re.escape(f"{run.dag_id}.{task_id} {run.run_id} [queued]")
        return bool(re.search(f"{task}.* finished with state failed", self._components["scheduler"].log.read_text()))

    def state_store(self, run, task_id, map_index=-1):
        """The task state store, as `{key: value}`."""
        path = f"{run.path}/taskInstances/{task_id}/state-store"
        return {row["key"]: row["value"] for row in self._list(path, "task_state_store", map_index=map_index)}

    def wait_until_watched(self, run, task_id, map_index=-1, try_number=0, since=0):
        """Wait until the task is deferred and its trigger has started, after `since` (a `time.time()`).

        Being deferred is not enough: a trigger that no triggerer has picked up gets no `on_kill`.
        """

        def watched():
            task = self.wait_for_task(run, task_id, "deferred", map_index=map_index, try_number=try_number)
            return task["trigger"] and any(
                re.fullmatch(r"trigger .* starting", str(record.get("event")))
                and _seconds(record["timestamp"]) >= max(since, _seconds(task["trigger"]["created_date"]))
                for record in self.log_records(run, task_id, map_index, task["try_number"])
            )

        self._wait(watched, lambda: f"a trigger to start for {task_id}:\n{self.log(run, task_id, map_index)}")

    def worker(self, run, task_id, map_index=-1):
        """Wait until the task runs on a worker, and return its `psutil.Process`. Its parent reports on it."""

        def found():
            task = self.task(run, task_id, map_index)
            ours = self._components["scheduler"].processes()
            return task.get("state") == "running" and next((p for p in ours if p.pid == task["pid"]), None)

        return self._wait(found, lambda: f"{task_id} to run; it is {self.task_state(run, task_id, map_index)}")

    def kill_worker(self, run, task_id, map_index=-1, *, signal_number=signal.SIGKILL, supervisor=False):
        """Wait until the task runs on a worker, and signal its process. Hold it there first, with a fault.

        `supervisor=True` first kills the process that reports on it, as when a machine is lost. Airflow then
        takes 45 s to notice, and has one worker fewer.
        """
        process = self.worker(run, task_id, map_index)
        if supervisor:
            process.parent().kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)

    def start_triggerer(self):
        """Start one more, wait until Airflow knows it, and return it."""

        def known():
            return {job["id"] for job in self._list("/jobs", "jobs", job_type="TriggererJob")}

        before = known()
        self._spawn(f"triggerer-{next(self._serial)}", "triggerer", "--skip-serve-logs")
        self._wait(lambda: known() - before, lambda: "the new triggerer to register")
        return self.triggerers[-1]

    def reset_triggerers(self):
        """Leave exactly one, running."""
        for extra in self.triggerers[1:]:
            extra.stop()
        if self.triggerers:
            self.triggerers[0].resume()
        else:
            self.start_triggerer()

    def _spawn(self, name, *arguments):
        daemon = super()._spawn(name, *arguments)

        def forget(triggerer):
            self.triggerers.remove(triggerer)
            del self._components[name]

        if arguments[0] == "triggerer":
            self.triggerers.append(Triggerer(daemon, self.home / "airflow.db", forget))
        return daemon

    def _import_errors(self, filename):
        return [error for error in self._list("/importErrors", "import_errors") if error["filename"] == filename]


def _seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()
