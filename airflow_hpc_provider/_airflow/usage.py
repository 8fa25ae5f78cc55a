"""What this Airflow's tasks have asked for and used."""

from collections.abc import Callable, Iterator

from airflow_hpc_provider._airflow.compat import database
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._core.engine.views.usage import USAGE, Entry, usage_in
from airflow_hpc_provider._core.model.faults import UnknownFormat

# Entries go by the cluster's clock, which may be ahead of the database's.
_CLOCKS_APART = 86400


def entries_since(since: float, damaged: Callable[[TaskKey, str], object]) -> Iterator[tuple[TaskKey, Entry]]:
    for task, store in database.stores(USAGE, since=max(since - _CLOCKS_APART, 0)):
        try:
            entries = usage_in(store).entries
        except (UnknownFormat, ValueError):
            damaged(task, f"The figures of {task.title_with_run} are damaged, and left out.")
            continue
        yield from ((task, each) for each in entries if each.ended_at >= since)
