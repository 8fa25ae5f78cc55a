"""Reaches tasks and their state stores in Airflow's database, for the commands and the sweeper."""

import contextlib
import json
import threading
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from airflow import settings
from airflow.models.dag_version import DagVersion
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.taskinstance import TaskInstance, clear_task_instances
from airflow.models.trigger import Trigger, handle_event_submit
from airflow.sdk.execution_time.context import _get_worker_state_store_backend, _unwrap_external_ref
from airflow.state import TaskScope, get_state_backend
from airflow.state.metastore import MetastoreBackend
from airflow.triggers.base import TriggerEvent
from airflow.utils.session import create_session
from airflow.utils.sqlalchemy import with_row_locks
from sqlalchemy import case, null, select, text
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.orm import Session

from airflow_hpc_provider._airflow.compat.encryption import get_fernet
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._airflow.state_store import PREFIX, TaskStore
from airflow_hpc_provider._core.engine.state.store import LEDGER
from airflow_hpc_provider.exceptions import HpcError

if SINCE_3_4:
    from airflow.models.task_coordinates import public_map_index_expression

_IN_ONE_QUERY = 500
_SERVER_IDS = {"postgresql": "SELECT system_identifier FROM pg_control_system()", "mysql": "SELECT @@server_uuid"}

_Value = TypeVar("_Value")
_here = threading.Lock()


class TaskKey(NamedTuple):
    """The passes of a task through a loop (Airflow 3.4) share one key, and each has its own state store."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int

    @property
    def title(self) -> str:
        return f"{self.dag_id}.{self.task_id}" + ("" if self.map_index in (None, -1) else f"[{self.map_index}]")

    @property
    def title_with_run(self) -> str:
        return f"{self.title} of run {self.run_id}"


@dataclass(frozen=True)
class TaskRow:
    state: str | None
    try_number: int
    ended_at: float | None
    run_state: str
    max_tries: int


def stores(key: str = LEDGER, *, task: TaskKey | None = None, since: float = 0) -> list[tuple[TaskKey, TaskStore]]:
    """The state store of every task that may have ``key``, or only those of one task, or those written since a time."""
    row: Any = TaskStateStoreModel
    with new_session() as session:
        if isinstance(get_state_backend(), MetastoreBackend):
            query = select(row.value, *key_columns(row), *_place_columns(row)).where(row.key == PREFIX + key)
        else:
            # A site's own backend cannot be searched, only asked task by task.
            row = TaskInstance
            query = select(null(), *key_columns(row), *_place_columns(row)).where(row.try_number > 0)
        query = query.where(*_is(row, task)) if task else query
        query = query.where(row.updated_at >= datetime.fromtimestamp(since, UTC)) if since else query
        return [
            (
                TaskKey(dag, run, name, index),
                TaskStore(_Accessor(TaskScope(dag, run, name, *place), key, head), get_fernet),
            )
            for head, dag, run, name, index, *place in session.execute(query)
        ]


def task_rows(keys: Collection[TaskKey]) -> dict[TaskKey, TaskRow]:
    """Those of the tasks that exist, as they are now. Of a loop's passes, a live one counts, or else the last."""
    task, columns, found = TaskInstance, key_columns(TaskInstance), {}
    query = select(*columns, task.state, task.try_number, task.end_date, DagRun.state, task.max_tries)
    query = query.join(task.dag_run).order_by(case((task.state.in_(ENDED_STATES), 0), else_=1), task.end_date)
    with new_session() as session:
        for piece in in_pieces(sorted(keys)):
            some = zip(*piece, strict=True)
            near = [column.in_(set(values)) for column, values in zip(columns, some, strict=True)]
            for *key, state, number, ended, run_state, max_tries in session.execute(query.where(*near)):
                found[TaskKey(*key)] = TaskRow(state, number, ended and ended.timestamp(), run_state, max_tries)
    return {key: found[key] for key in keys if key in found}


def clear(task: TaskKey, *, dry_run: bool = False) -> list[str]:
    """Keeps the task's state store. Also clears the later tasks that it has held up, and gives all their ids."""
    with new_session() as session:
        own = session.scalars(select(TaskInstance).where(*_is(TaskInstance, task))).all()
        dag = DBDagBag().get_dag_for_run(dag_run=own[0].dag_run, session=session)
        known = dag is not None and dag.has_task(task.task_id)
        later = dag.get_task(task.task_id).get_flat_relative_ids(upstream=False) if dag and known else ()
        held_up = select(TaskInstance).filter_by(dag_id=task.dag_id, run_id=task.run_id, state="upstream_failed")
        tasks = [*own, *(each for each in session.scalars(held_up) if each.task_id in later)]
        ids = list(dict.fromkeys(each.task_id for each in tasks))
        if not dry_run:
            clear_task_instances(tasks, session)
    return ids


def wake(task: TaskKey, event: dict[str, Any]) -> int | None:
    """As if its trigger had sent that. Gives the trigger's id, or None if it is not deferred."""
    with new_session() as session:
        if found := _deferred(task, session):
            trigger_id: int = found.trigger_id
            handle_event_submit(TriggerEvent(event), task_instance=found, session=session)
            return trigger_id
    return None


def has_left_trigger(task: TaskKey, trigger_id: int) -> bool:
    """SQLite gives a removed trigger's id to the next, which a busy triggerer takes for the one that it still runs.

    Such a trigger gets another id here. False until that can be told, which is when the task has deferred again.
    """
    with new_session() as session:
        if session.bind.dialect.name != "sqlite":
            return True
        found = _deferred(task, session)
        if found and found.trigger_id == trigger_id:
            table: Any = Trigger.__table__
            row = session.execute(select(table).where(table.c.id == trigger_id)).mappings().one()
            twin = session.execute(table.insert().values({**row, "id": None, "triggerer_id": None}))
            found.trigger_id = twin.lastrowid
        return bool(found)


def _deferred(task: TaskKey, session: Session) -> Any:
    query = select(TaskInstance).where(*_is(TaskInstance, task), TaskInstance.state == "deferred")
    return session.scalars(with_row_locks(query, session=session, of=TaskInstance)).first()


@contextlib.contextmanager
def one_at_a_time(task: TaskKey) -> Iterator[None]:
    """Across API servers, by a lock on the ledger's row. SQLite has no such lock, and one server."""
    row: Any = TaskStateStoreModel
    with _here, Session(settings.engine) as session:
        session.execute(
            with_row_locks(select(row.key).where(*_is(row, task), row.key == PREFIX + LEDGER), session=session)
        )
        yield


def dag_versions(ids: Collection[str], since: float = 0) -> dict[str, str]:
    """The DAG's id, for those of the versions that this database has, and that were made since that time."""
    wanted = []
    for each in ids:
        with contextlib.suppress(ValueError):
            wanted.append(uuid.UUID(each))
    found: dict[str, str] = {}
    query = select(DagVersion.id, DagVersion.dag_id, DagVersion.created_at)
    with new_session() as session:
        for some in in_pieces(wanted):
            rows = session.execute(query.where(DagVersion.id.in_(some)))
            found.update((str(version), dag_id) for version, dag_id, made in rows if made.timestamp() >= since)
    return found


def identity() -> list[str]:
    """What a copy of the database does not share: its address, or at least its server or file."""
    with new_session() as session:
        url, server = session.get_bind().url, None
        if url.get_backend_name() == "sqlite":
            return [str(file := Path(url.database).resolve()), str(file.stat().st_ino)]
        try:
            with session.begin_nested():
                server = session.scalar(text(_SERVER_IDS[url.get_backend_name()]))
        except DBAPIError as error:
            # A managed server may refuse to tell.
            if error.connection_invalidated:
                raise
    return list(map(str, [url.host or url.query.get("host"), url.port, url.database, server]))


def in_pieces(values: Collection[_Value]) -> Iterator[list[_Value]]:
    """Each few enough for one query."""
    listed = list(values)
    return (listed[start : start + _IN_ONE_QUERY] for start in range(0, len(listed), _IN_ONE_QUERY))


def key_columns(model: Any) -> tuple[Any, ...]:
    map_index = public_map_index_expression(model) if SINCE_3_4 else model.map_index
    return model.dag_id, model.run_id, model.task_id, map_index


def _is(model: Any, task: TaskKey) -> list[Any]:
    return [column == value for column, value in zip(key_columns(model), task, strict=True)]


def _place_columns(model: Any) -> tuple[Any, ...]:
    """What a ``TaskScope`` takes after the task's id."""
    return (model.region_index, model.region_id) if SINCE_3_4 else (model.map_index,)


class _Accessor:
    """Stands in for the accessor that a task has."""

    def __init__(self, scope: TaskScope, key: str, head: str | None) -> None:
        self._scope = scope
        self._known = {PREFIX + key: head}

    def get(self, key: str) -> Any:
        text = self._known.get(key)
        if text is None:
            with new_session() as session:
                text = get_state_backend().get(self._scope, key, session=session)
        value = None if text is None else json.loads(text)
        backend = _get_worker_state_store_backend()
        if backend is not None and isinstance(value, dict) and (reference := _unwrap_external_ref(value)):
            return backend.deserialize_task_state_store_from_ref(reference)
        return value

    def delete(self, key: str) -> None:
        with new_session() as session:
            get_state_backend().delete(self._scope, key, session=session)

    def set(self, key: str, value: Any, retention: timedelta) -> None:
        with new_session() as session:
            expiry = datetime.now(UTC) + retention
            get_state_backend().set(self._scope, key, json.dumps(value), expires_at=expiry, session=session)


@contextlib.contextmanager
def new_session() -> Iterator[Any]:
    try:
        with create_session() as session:
            yield session
    except (SQLAlchemyError, RuntimeError) as error:
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
        raise HpcError(
            f"Airflow's database cannot be read: {cause}. Run this where the scheduler runs, with its configuration."
        ) from None
