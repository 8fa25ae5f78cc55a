"""Requests to the process above a worker or a triggerer, which is their way to Airflow."""

from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import DeleteXCom, GetTaskStates, TaskStatesResult
from airflow.sdk.execution_time.xcom import XCom

ENDED_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


def coordinates(task: dict[str, Any]) -> dict[str, Any]:
    return {key: task[key] for key in ("dag_id", "run_id", "task_id", "map_index")}


def runs_in_process() -> bool:
    """Under ``dag.test()``, where the way to Airflow is a global that each call removes until it returns."""
    return _way_to_airflow() == "InProcessSupervisorComms"


def is_supervised() -> bool:
    """In a worker's process of its own, which ends with the turn."""
    return _way_to_airflow() == "CommsDecoder"


def task_state(task: dict[str, Any]) -> str | None:
    """The task's state right now. Blocks, and raises if Airflow cannot say."""
    run, name, index = task["run_id"], task["task_id"], task["map_index"]
    reply = task_runner.SUPERVISOR_COMMS.send(
        GetTaskStates(dag_id=task["dag_id"], task_ids=[name], run_ids=[run], map_index=index)
    )
    if not isinstance(reply, TaskStatesResult):
        raise LookupError(f"Airflow did not give the task's state: {reply}")
    # A task that is not there any more has been deleted with its run.
    state: str | None = reply.task_states.get(run, {}).get(name if index < 0 else f"{name}_{index}", "removed")
    return state


def push_xcom(task: dict[str, Any], key: str, value: Any) -> None:
    """Works in a triggerer too. Blocks. ``do_xcom_push=False`` holds back all but our private keys."""
    if not key.startswith("_") and not task.get("do_xcom_push", True):
        return
    XCom.set(key=key, value=value, **coordinates(task))


def pop_xcom(task: dict[str, Any], key: str) -> Any:
    value = XCom.get_one(key=key, **coordinates(task))
    if value is not None:
        XCom.delete(key=key, **coordinates(task))
    return value


def delete_plain_xcom(task: dict[str, Any], key: str) -> None:
    """One that no XCom backend holds. ``BaseXCom.delete`` would log an error if there is none."""
    task_runner.SUPERVISOR_COMMS.send(DeleteXCom(key=key, **coordinates(task)))


def _way_to_airflow() -> str:
    return type(getattr(task_runner, "SUPERVISOR_COMMS", None)).__name__
