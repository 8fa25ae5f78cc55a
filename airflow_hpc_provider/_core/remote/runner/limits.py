"""Holds packed jobs to their time and memory."""

import signal
import time
from typing import Dict, List

from . import processes
from .jobs import SIGNAL_LAG, Job

SHOW_LOGS_AFTER = 5


def keep_time(job: Job, found: List[processes.Process], told_at: float, deadline: float) -> bool:
    """True if it has been cut off ahead of the allocation's ``deadline``. That was told to end at ``told_at``, or 0."""
    now, plan, margin = time.time(), job.queue.plan, job.queue.margin
    age = now - job.started_at
    for stream in job.streams if age > SHOW_LOGS_AFTER else ():
        stream.write_out()
    if now > job.kill_at:
        job.signal(signal.SIGKILL)
    elif told_at:
        # Most schedulers have signalled it themselves.
        if now > told_at + SIGNAL_LAG:
            job.stop("cut")
    elif any(0 < limit < age for limit in (plan["timeout"], plan["walltime"] - margin)):
        job.timed_out = job.timed_out or (not job.stopped_for and 0 < plan["timeout"] < age)
        job.stop("timeout")
    elif margin and now > deadline - margin:
        job.stop("cut")
        return True
    elif not job.stopped_for and job.has_stalled():
        job.stop("stalled")
    elif 0 < plan["warn_after"] < age and not job.warned and found:
        job.warn(found)
    return False


def keep_memory(jobs: Dict[Job, List[processes.Process]], memory: int) -> None:
    """A job that asked for none may use what the others leave, and the largest of those goes first."""
    left = 0.95 * memory or float("inf")
    sizes = {job: sum(each.resident for each in found) for job, found in jobs.items()}
    is_full = sum(sizes.values()) > left
    for job in [job for job, size in sizes.items() if is_full or 0 < job.queue.need.memory < size]:
        sizes[job] = processes.own_memory(jobs[job])
    for job in sorted(sizes, key=lambda job: (not job.queue.need.memory, sizes[job])):
        job.peak = max(job.peak, sizes[job])
        if sizes[job] > (job.queue.need.memory or left):
            job.stop("out_of_memory", at_once=True)
        else:
            left -= sizes[job]
