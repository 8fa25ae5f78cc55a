"""All that the commands need of Airflow beyond its public interface: above all, reading its database."""

import argparse
import contextlib
import json
import os
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow.configuration import conf
from airflow.models.dag_version import DagVersion
from airflow.models.dagrun import DagRun
from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.taskinstance import TaskInstance
from airflow.providers_manager import ProvidersManager
from airflow.sdk.execution_time.context import _get_worker_state_store_backend, _unwrap_external_ref
from airflow.state import TaskScope, get_state_backend
from airflow.state.metastore import MetastoreBackend
from airflow.utils.cli import action_cli
from airflow.utils.session import create_session
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from airflow_hpc_provider._airflow.state import PREFIX, TaskStore
from airflow_hpc_provider.engine.store import LEDGER
from airflow_hpc_provider.exceptions import HpcError

_CONTEXT = "_AIRFLOW_PROCESS_CONTEXT"
_IN_ONE_QUERY = 500


class TaskKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int


@dataclass(frozen=True)
class TaskRow:
    state: str | None
    try_number: int
    ended_at: float | None
    run_state: str


@contextlib.contextmanager
def as_server() -> Iterator[None]:
    """Otherwise a hook would not see the connections in the database."""
    ProvidersManager().initialize_providers_configuration()
    before = os.environ.get(_CONTEXT)
    os.environ[_CONTEXT] = "server"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_CONTEXT]
        else:
            os.environ[_CONTEXT] = before


def audited(command: Callable[[argparse.Namespace], None]) -> Callable[[argparse.Namespace], None]:
    """Enters each call in Airflow's audit log."""
    logged: Callable[[argparse.Namespace], None] = action_cli(check_db=False)(command)
    return logged


def base_url() -> str:
    return conf.get("api", "base_url", fallback="")


def stores() -> dict[TaskKey, TaskStore]:
    """The state store of every task that may have a ledger, for reading."""
    row, task = TaskStateStoreModel, TaskInstance
    with _session() as session:
        if isinstance(get_state_backend(), MetastoreBackend):
            heads = select(row.dag_id, row.run_id, row.task_id, row.map_index, row.value)
            found = {TaskKey(*key): head for *key, head in session.execute(heads.where(row.key == PREFIX + LEDGER))}
        else:
            # A site's own backend cannot be searched, only asked task by task.
            tried = select(task.dag_id, task.run_id, task.task_id, task.map_index).where(task.try_number > 0)
            found = {TaskKey(*key): None for key in session.execute(tried)}
    return {key: TaskStore(_Reader(key, head)) for key, head in found.items()}


def task_rows(keys: Collection[TaskKey]) -> dict[TaskKey, TaskRow]:
    """Those of the tasks that exist, as they are now."""
    task, found = TaskInstance, {}
    query = select(task.dag_id, task.run_id, task.task_id, task.map_index)
    query = query.add_columns(task.state, task.try_number, task.end_date, DagRun.state).join(task.dag_run)
    ordered = sorted(keys)
    with _session() as session:
        for start in range(0, len(ordered), _IN_ONE_QUERY):
            dags, runs, names, indexes = map(set, zip(*ordered[start : start + _IN_ONE_QUERY], strict=True))
            near = task.dag_id.in_(dags), task.run_id.in_(runs), task.task_id.in_(names), task.map_index.in_(indexes)
            for *key, state, number, ended, run_state in session.execute(query.where(*near)):
                found[TaskKey(*key)] = TaskRow(state, number, ended and ended.timestamp(), run_state)
    return {key: found[key] for key in keys if key in found}


def dag_versions(ids: Collection[str]) -> dict[str, str]:
    """The DAG's id, for those of the versions that this database has."""
    wanted = []
    for text in ids:
        with contextlib.suppress(ValueError):
            wanted.append(uuid.UUID(text))
    found: dict[str, str] = {}
    with _session() as session:
        for start in range(0, len(wanted), _IN_ONE_QUERY):
            some = DagVersion.id.in_(wanted[start : start + _IN_ONE_QUERY])
            rows = session.execute(select(DagVersion.id, DagVersion.dag_id).where(some))
            found.update((str(version), dag_id) for version, dag_id in rows)
    return found


class _Reader:
    """Stands in for the accessor that a task has."""

    def __init__(self, task: TaskKey, head: str | None) -> None:
        self._task = task
        self._head = head

    def get(self, key: str) -> Any:
        text = self._head if key == PREFIX + LEDGER else None
        if text is None:
            with _session() as session:
                text = get_state_backend().get(TaskScope(*self._task), key, session=session)
        value = None if text is None else json.loads(text)
        backend = _get_worker_state_store_backend()
        if backend is not None and isinstance(value, dict) and (reference := _unwrap_external_ref(value)):
            return backend.deserialize_task_state_store_from_ref(reference)
        return value


@contextlib.contextmanager
def _session() -> Iterator[Any]:
    try:
        with create_session() as session:
            yield session
    except (SQLAlchemyError, RuntimeError) as error:
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
        raise HpcError(
            f"Airflow's database cannot be read: {cause}. Run this where the scheduler runs, with its configuration."
        ) from None
