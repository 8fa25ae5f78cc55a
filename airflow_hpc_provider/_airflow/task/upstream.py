"""The task in an ``output_file``: it makes the edge when the DAG is parsed, and gives the results on the worker."""

import weakref
from collections.abc import Iterator
from typing import Any

from airflow.sdk import XComArg

from airflow_hpc_provider._airflow.compat.references import ResolveMixin, relevant_map_indexes
from airflow_hpc_provider.exceptions import InvalidStage

# By the DAG's id(), which is all that a mapped task has in common with the operator that runs for it.
_taken: dict[int, set[str]] = {}


class UpstreamTask(ResolveMixin):
    """It renders as the task's id. An ``XComArg`` would pull the whole result for each job, at each waking."""

    def __init__(self, upstream: Any) -> None:
        tasks: list[Any] = (
            [task for task, _ in upstream.iter_references()] if isinstance(upstream, XComArg) else [upstream]
        )
        if len(tasks) != 1 or not _result_key(tasks[0]):
            raise InvalidStage(
                f"output_file and output_files take a task of this provider, not {upstream!r:.100}. Give the operator, "
                "or what calling the decorated function returns."
            )
        self._task = task = tasks[0]
        if not (task.partial_kwargs.get("do_xcom_push", True) if task.is_mapped else task.do_xcom_push):
            raise InvalidStage(f"Task {task.task_id!r} tells where its files are through XCom. Remove do_xcom_push.")
        if dag := task.get_dag():
            if id(dag) not in _taken:
                weakref.finalize(dag, _taken.pop, id(dag), None)
            _taken.setdefault(id(dag), set()).add(task.task_id)

    def __repr__(self) -> str:
        return str(self._task.task_id)

    def iter_references(self) -> Iterator[tuple[Any, str]]:
        yield self._task, str(_result_key(self._task))

    def resolve(self, context: Any) -> str:
        return repr(self)


def is_taken_from(task: Any) -> bool:
    """Whether its DAG names it in an ``output_file`` or ``output_files``."""
    return task.task_id in _taken.get(id(task.get_dag()), ())


def results_of(context: Any, task_id: str) -> dict[int, dict[str, Any]]:
    """By map index, for those of its instances that have a result. One that stands alone has -1."""
    ti = context["ti"]
    task = ti.task.get_dag().task_dict.get(task_id)
    if not (key := _result_key(task)):
        raise InvalidStage(f"This DAG has no task {task_id!r} of this provider to take files from.")
    states = ti.get_task_states(ti.dag_id, task_ids=[task_id], run_ids=[ti.run_id]).get(ti.run_id, {})
    # A task that has been cleared keeps its XComs until it runs again.
    ended = (name for name, state in states.items() if state in ("success", "failed"))
    indexes = sorted(-1 if name == task_id else int(name.rpartition("_")[2]) for name in ended)
    beside = relevant_map_indexes(ti, task) if indexes != [-1] else None
    if beside is not None:
        indexes = [each for each in indexes if each in (beside if isinstance(beside, range) else [beside])]
    pulled = {index: ti.xcom_pull(task_id, key=key, map_indexes=index) for index in indexes}
    return {-1 if isinstance(beside, int) else index: result for index, result in pulled.items() if result}


def _result_key(task: Any) -> str | None:
    kind = task.operator_class if getattr(task, "is_mapped", False) else type(task)
    return getattr(kind, "_result_key", None)
