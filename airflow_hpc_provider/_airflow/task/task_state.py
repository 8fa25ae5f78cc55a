"""What has become of a task while our code was running for it."""

import contextlib
import enum
from typing import Any

from airflow_hpc_provider._airflow.compat import supervisor, task_history
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES

# Clearing a running task looks like a retry to the next try, and the worker has by then lost the use of the
# state store. It can still push an XCom, and a try is told the keys that were wiped for it.
_CLEARED = "hpc_cleared"
_BETWEEN_TURNS = frozenset({"up_for_retry", "scheduled", "queued", "deferred"})


class TaskState(enum.Enum):
    #: Also when Airflow cannot say.
    RUNNING = enum.auto()
    #: A user, or the run's time limit, has ended it.
    ENDED = enum.auto()
    CLEARED = enum.auto()
    #: Airflow has given this worker up for lost, and the jobs are the next try's.
    SUPERSEDED = enum.auto()


def state_of(task: dict[str, Any]) -> TaskState:
    """As a worker finds it. Blocks, and leaves word of a clear for the next try."""
    try:
        state = supervisor.task_state(task)
    except Exception:
        return TaskState.RUNNING
    if state == "restarting":
        with contextlib.suppress(Exception):
            supervisor.push_xcom(task, _CLEARED, True)
    if state in (None, "restarting"):
        return TaskState.CLEARED
    if state in ENDED_STATES:
        return TaskState.ENDED
    return TaskState.SUPERSEDED if state in _BETWEEN_TURNS else TaskState.RUNNING


def take_word_of_clear(ti: object, task: dict[str, Any]) -> bool:
    """Whether the last try was cleared while it ran. Only the first try to ask is told."""
    if task_history.is_resumed(ti):
        # Airflow wipes nothing for such a try.
        return bool(supervisor.pop_xcom(task, _CLEARED))
    return _CLEARED in task_history.wiped_xcom_keys(ti)
