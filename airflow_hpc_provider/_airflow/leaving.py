"""Airflow fails a task that wakes before the worker that deferred it is seen to exit. This keeps the two in order."""

import contextlib
import os
import subprocess
import time
from typing import Any

from airflow.sdk.configuration import conf

from airflow_hpc_provider._airflow import internals
from airflow_hpc_provider.models.ledger import Try

_MARGIN = 3
_MOST_FOR_LOAD = 30

# A Popen that is collected while its process runs gives a warning.
_outliving: list[subprocess.Popen[bytes]] = []


def make_exit_seen() -> None:
    """For a process that is about to end.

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
    return 0 if internals.is_resumed(ti) else round(time.time() - started, 1)


def seconds_to_hold(current: Try) -> float:
    """How long a trigger keeps its event back, so that the scheduler has had time to hear of the exit."""
    heartbeat: float = conf.getfloat("workers", "min_heartbeat_interval")
    hold = heartbeat + _MARGIN + min(max(2 * current.startup, 0), _MOST_FOR_LOAD)
    # The worker's clock may be ahead.
    return min(current.worked_at + hold - time.time(), hold)
