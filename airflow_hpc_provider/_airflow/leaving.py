"""Airflow fails a task that wakes before the worker that deferred it is seen to exit. This keeps the two in order."""

import contextlib
import os
import subprocess
import time

from airflow.sdk.configuration import conf

_MARGIN = 3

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


def seconds_to_hold(worked_at: float) -> float:
    """How long a trigger keeps its event back, so that the scheduler has had time to hear of that exit."""
    hold = conf.getfloat("workers", "min_heartbeat_interval") + _MARGIN
    # The worker's clock may be ahead.
    return min(worked_at + hold - time.time(), hold)
