"""Airflow can fail a task that wakes before its scheduler has heard that the worker which deferred it has exited.

Whether it does depends on the executor. Where it may, a trigger holds its event back, which makes that rare.
"""

import contextlib
import os
import re
import subprocess
import time
from typing import Any

from airflow.sdk import conf

from airflow_hpc_provider._airflow.compat import supervisor, task_history
from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._core.model.ledger import Try

OUR_EXECUTOR = "airflow_hpc_provider.executors.local.LocalExecutor"
LOCAL_EXECUTOR = ("LocalExecutor", "airflow.executors.local_executor.LocalExecutor")
_SAFE_EXECUTORS = {
    OUR_EXECUTOR,
    *(LOCAL_EXECUTOR if SINCE_3_4 else ()),
    # It asks only after a task's newest worker.
    "CeleryExecutor",
    "airflow.providers.celery.executors.celery_executor.CeleryExecutor",
    # For a pod that has ended well, it reports the task's own state.
    "KubernetesExecutor",
    "airflow.providers.cncf.kubernetes.executors.kubernetes_executor.KubernetesExecutor",
}
_MARGIN = 3
_MOST_FOR_LOAD = 30

# A Popen that is collected while its process runs gives a warning.
_outliving: list[subprocess.Popen[bytes]] = []


def unsafe_executors() -> list[str]:
    """Those of this Airflow's executors that are not known to be free of the race."""
    # The setting's fullest form is "A,alias:B;team=C".
    entries = re.split("[,;]", conf.get("core", "executor", fallback=""))
    names = (re.split("[=:]", entry)[-1].strip() for entry in entries)
    return [name for name in names if name not in _SAFE_EXECUTORS]


def make_exit_seen() -> None:
    """For a worker that is about to defer.

    Its supervisor checks for the exit as the last socket closes, which can be an instant too soon, and then sleeps
    until the next heartbeat. So a child keeps our standard output open for a moment after we have gone.
    """
    with contextlib.suppress(OSError):
        # The other end closes with this process.
        reading, _ = os.pipe()
        _outliving.append(subprocess.Popen(["sh", "-c", "read _; sleep 0.2"], stdin=reading, stderr=subprocess.DEVNULL))


def startup_seconds(ti: Any) -> float:
    """How long this worker has taken to reach its task: our only sign of how busy Airflow is."""
    started: float = ti.start_date.timestamp()
    # A resumed task keeps the date of its first start.
    return 0 if task_history.is_resumed(ti) else round(time.time() - started, 1)


def seconds_to_hold(current: Try) -> float:
    """How long a trigger keeps its event back, so that the scheduler has had time to hear of the exit."""
    if supervisor.runs_in_process() or not unsafe_executors():
        return 0
    heartbeat: float = conf.getfloat("workers", "min_heartbeat_interval")
    hold = heartbeat + _MARGIN + min(max(2 * current.startup, 0), _MOST_FOR_LOAD)
    # The worker's clock may be ahead.
    return min(current.worked_at + hold - time.time(), hold)
