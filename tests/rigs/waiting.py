"""Waiting for a condition instead of for a fixed time."""

import time


def wait_for(condition, timeout=120, message=None, interval=0.1):
    """Call `condition` until it gives something true, and return that.

    `message` says what was awaited. It may be a function, called only on failure, to show the last state.
    """
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            what = message() if callable(message) else message or condition
            raise AssertionError(f"Still waiting after {timeout} s for: {what}")
        time.sleep(interval)
    return value
