"""Driving an Airflow on this machine through its REST API and its log files."""

import abc
import json
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import httpx

T = TypeVar("T")
TIMEOUT = 240.0


class Run(NamedTuple):
    dag_id: str
    run_id: str

    @property
    def path(self) -> str:
        return f"/dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}"


class AirflowClient(abc.ABC):
    """Its waits raise ``TimeoutError``, saying how things stood. ``map_index`` picks a mapped task."""

    home: Path
    dags_folder: Path
    http: httpx.Client
    _pause = 0.3

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if a component of Airflow has died."""

    def api(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        """Call ``/api/v2<path>`` and return its JSON."""
        reply = self.http.request(method, f"/api/v2{path}", json=body, params=query)
        if reply.is_error:
            message = f"{method} {path} gave {reply.status_code}: {reply.text}"
            raise httpx.HTTPStatusError(message, request=reply.request, response=reply)
        return reply.json() if reply.content else None

    def wait_for_dag(self, dag_id: str) -> None:
        """Wait until the DAG is parsed. Raises at once if a file that mentions it cannot be imported."""

        def parsed() -> bool:
            if self._find(f"/dags/{dag_id}"):
                return True
            for error in self._list("/importErrors", "import_errors"):
                file = self.dags_folder / error["filename"]
                if file.is_file() and (file.stem == dag_id or dag_id in file.read_text(errors="replace")):
                    raise RuntimeError(f"Airflow cannot import {file}:\n{error['stack_trace']}")
            return False

        self._wait(parsed, lambda: f"DAG {dag_id!r}; import errors: {self.api('GET', '/importErrors')}")

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None) -> Run:
        """Start a run, as soon as the DAG is parsed."""
        self.wait_for_dag(dag_id)
        run = Run(dag_id, f"run_{uuid.uuid4().hex[:8]}")
        body = {"dag_run_id": run.run_id, "logical_date": None, "conf": conf or {}}
        self.api("POST", f"/dags/{dag_id}/dagRuns", body)
        return run

    def run_state(self, run: Run) -> str:
        return str(self.api("GET", run.path)["state"])

    def wait_for_run(self, run: Run, timeout: float = TIMEOUT) -> str:
        """Wait for the run to end, and return ``"success"`` or ``"failed"``."""
        return self._wait(
            lambda: state if (state := self.run_state(run)) in ("success", "failed") else None,
            lambda: f"{run} to end: { {task['task_id']: task['state'] for task in self.tasks(run)} }",
            timeout,
        )

    def tasks(self, run: Run) -> list[dict[str, Any]]:
        """Every task instance, as the API gives it: ``task_id``, ``state``, ``try_number`` and so on."""
        return self._list(f"{run.path}/taskInstances", "task_instances")

    def task(self, run: Run, task_id: str, map_index: int = -1) -> dict[str, Any]:
        """One task instance; empty if a mapped task has not been expanded yet."""
        suffix = f"/{map_index}" if map_index >= 0 else ""
        return self._find(f"{run.path}/taskInstances/{task_id}{suffix}") or {}

    def task_state(self, run: Run, task_id: str, map_index: int = -1) -> str | None:
        return self.task(run, task_id, map_index).get("state")

    def wait_for_task(
        self,
        run: Run,
        task_id: str,
        *states: str,
        map_index: int = -1,
        try_number: int = 0,
        timeout: float = TIMEOUT,
    ) -> dict[str, Any]:
        """Wait until the task is in one of ``states``, in try ``try_number`` or later, and return it.

        Raises at once, with the task's log, if it ends in another state.
        """

        def reached() -> dict[str, Any] | None:
            task = self.task(run, task_id, map_index)
            if task.get("state") in states and task["try_number"] >= try_number:
                return task
            if task.get("state") in ("success", "failed", "skipped", "upstream_failed"):
                raise RuntimeError(f"Gave up waiting for {awaited()}")
            return None

        def awaited() -> str:
            state, log = self.task_state(run, task_id, map_index), self.log(run, task_id, map_index)
            return f"{task_id} to be {' or '.join(states)}. It is {state}, and its log ends:\n{log[-6000:]}"

        return self._wait(reached, awaited, timeout)

    def xcom(self, run: Run, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        """The value as plain JSON, or None if there is none."""
        path = f"{run.path}/taskInstances/{task_id}/xcomEntries/{quote(key, safe='')}"
        entry = self._find(path, map_index=map_index, stringify=False)
        return entry["value"] if entry else None

    def xcoms(self, run: Run, task_id: str, map_index: int = -1) -> dict[str, Any]:
        entries = self._list(f"{run.path}/taskInstances/{task_id}/xcomEntries", "xcom_entries", map_index=map_index)
        return {entry["key"]: self.xcom(run, task_id, entry["key"], map_index) for entry in entries}

    def log_records(
        self, run: Run, task_id: str, map_index: int = -1, try_number: int | None = None
    ) -> list[dict[str, Any]]:
        """What the worker and the triggers logged, in order, for one try or for all."""
        folder = self.home / "logs" / f"dag_id={run.dag_id}" / f"run_id={run.run_id}" / f"task_id={task_id}"
        if map_index >= 0:
            folder /= f"map_index={map_index}"
        # What follows the last newline is still being written.
        records = [
            json.loads(line)
            for file in folder.glob(f"attempt={try_number or '*'}.log*")
            for line in file.read_bytes().split(b"\n")[:-1]
            if line.startswith(b"{")
        ]
        return sorted(records, key=lambda record: record.get("timestamp", ""))

    def log(self, run: Run, task_id: str, map_index: int = -1, try_number: int | None = None) -> str:
        """The messages of ``log_records``, and the exceptions that came with them."""
        lines = []
        for record in self.log_records(run, task_id, map_index, try_number):
            lines.append(str(record.get("event", "")))
            lines += [f"{error['exc_type']}: {error['exc_value']}" for error in record.get("error_detail") or ()]
        return "\n".join(lines)

    def failures(self, run: Run) -> str:
        """Each failed task's log, and the scheduler's errors about the run, which no task's log shows."""
        failed = [(task["task_id"], task["map_index"]) for task in self.tasks(run) if task["state"] == "failed"]
        lines = (self.home / "scheduler.log").read_text(errors="replace").splitlines()
        errors = [line for line in lines if run.run_id in line and "[error" in line]
        return "\n".join([*(f"Task {task[0]} failed:\n{self.log(run, *task)}" for task in failed), *errors])

    def _find(self, path: str, **query: Any) -> Any:
        try:
            return self.api("GET", path, **query)
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.NOT_FOUND:
                return None
            raise

    def _list(self, path: str, key: str, **query: Any) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        while True:
            page = self.api("GET", path, limit=100, offset=len(items), **query)
            items += page[key]
            if not page[key] or len(items) >= page["total_entries"]:
                return items

    def _wait(self, found: Callable[[], T | None], awaited: Callable[[], str], timeout: float = TIMEOUT) -> T:
        deadline = time.monotonic() + timeout
        while not (value := found()):
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"Waited {timeout:g} s for {awaited()}")
            time.sleep(self._pause)
        return value
