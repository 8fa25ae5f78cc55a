"""Reads XComs across all DAGs, each with the state of its task."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from airflow.jobs.job import Job
from airflow.models import xcom
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from sqlalchemy import and_, or_, select

from airflow_hpc_provider._airflow.compat.database import TaskKey, key_columns, new_session
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._airflow.compat.version import SINCE_3_4


class Found(NamedTuple):
    task: TaskKey
    key: str
    text: str
    state: str | None
    #: The last sign of life of the worker or the triggerer that has the task.
    heartbeat: float


def texts(keys: list[str], field: str, since: float) -> list[Found]:
    """One field of each, which the database picks out. Of ended tasks, only what was written since that time."""
    task: Any = TaskInstance
    row: Any = getattr(xcom, "XComModelV2" if SINCE_3_4 else "XComModel")
    same = zip(key_columns(task), key_columns(task if SINCE_3_4 else row), strict=True)
    columns = row.key, row.value[field].as_string(), task.state, Job.latest_heartbeat, task.last_heartbeat_at
    query = (
        select(*key_columns(task), *columns)
        .select_from(row)
        .join(task, task.id == row.task_instance_id if SINCE_3_4 else and_(*(ours == its for ours, its in same)))
        .outerjoin(Trigger, Trigger.id == task.trigger_id)
        .outerjoin(Job, Job.id == Trigger.triggerer_id)
        .where(row.key.in_(keys))
        .where(or_(row.timestamp >= datetime.fromtimestamp(since, UTC), task.state.not_in(ENDED_STATES)))
    )
    with new_session() as session:
        return [
            Found(TaskKey(*place), key, text, state, beat.timestamp() if (beat := triggerer or worker) else 0)
            for *place, key, text, state, triggerer, worker in session.execute(query)
            if text
        ]


def keys_from(prefix: str) -> list[str]:
    """Those that go on with the number of a try. Unlike a pattern, they can be looked up in the index."""
    with new_session() as session:
        tries = select(TaskInstance.try_number).distinct()
        return [f"{prefix}{number}" for number in range(1, max(session.scalars(tries), default=0) + 1)]
