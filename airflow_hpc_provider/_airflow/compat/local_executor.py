"""Airflow 3.3's local executor forgets a task as it hands it to a worker. This one remembers, as that of 3.4 does."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from airflow.executors.local_executor import LocalExecutor as AirflowLocalExecutor

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4


class _Remembering(AirflowLocalExecutor):
    """The scheduler fails a live task whose worker has exited, unless ``has_task`` says that another has it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        # A task keeps its key when it wakes, so two workers can have one key at once.
        self._workers_by_key = Counter[object]()

    def _process_workloads(self, workloads: Sequence[Any]) -> None:
        self._workers_by_key.update(workload.key for workload in workloads)
        super()._process_workloads(workloads)  # type: ignore[no-untyped-call]

    def change_state(self, key: Any, state: Any, info: Any = None, remove_running: bool = True) -> None:
        if remove_running:
            self._workers_by_key -= Counter([key])
        super().change_state(key, state, info, remove_running)

    def has_task(self, task_instance: Any) -> bool:
        return task_instance.key in self._workers_by_key or super().has_task(task_instance)


SafeLocalExecutor: Any = AirflowLocalExecutor if SINCE_3_4 else _Remembering
