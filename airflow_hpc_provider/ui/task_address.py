"""Which task instance a route is about."""

from typing import Annotated

from fastapi import Depends, HTTPException

from airflow_hpc_provider._airflow.compat import database
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import load_ledger

#: A run's id may hold a slash, so all but the DAG's, which permissions go by, are in the query or the body.
PREFIX = "/api/dags/{dag_id}"


def _task(dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> TaskKey:
    return TaskKey(dag_id, run_id, task_id, map_index)


Task = Annotated[TaskKey, Depends(_task)]


def logs_of(task: TaskKey, stage_id: str) -> StageLogs:
    """As a worker last stored them, with nothing loaded. The id tells the passes of a loop, and a clear, apart."""
    for _, store in database.stores(task=task):
        if (ledger := load_ledger(store)) and ledger.stage_id == stage_id:
            return StageLogs(store, ledger, read_only=True)
    raise HTTPException(404, "The task no longer has this stage. Reload the page.")
