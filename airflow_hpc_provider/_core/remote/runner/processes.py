"""The processes of jobs. Each job is a session of its own, named by its first process."""

import collections
import contextlib
import mmap
import os
import shutil
import signal
from typing import Dict, Iterable, List, NamedTuple

PAGE = os.sysconf("SC_PAGE_SIZE")


class Process(NamedTuple):
    pid: int
    parent: int
    resident: int
    handles_usr1: bool


def by_session() -> Dict[int, List[Process]]:
    found = collections.defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open("/proc/" + name + "/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            handled = int(fields[31]) >> (signal.SIGUSR1 - 1) & 1
            found[int(fields[3])].append(Process(int(name), int(fields[1]), int(fields[21]) * PAGE, bool(handled)))
    return found


def own_memory(processes: Iterable[Process]) -> int:
    """Counts a shared page once. That is too slow to ask all the time."""
    total = 0
    for process in processes:
        with contextlib.suppress(OSError), open("/proc/%d/smaps" % process.pid, "rb") as file:
            total += sum(int(line.split()[1]) * 1024 for line in file if line.startswith(b"Pss:"))
    return total


def listeners(processes: List[Process]) -> List[Process]:
    """The outermost that have a handler for USR1, which would kill the shells around them. Failing those, all."""
    ready = {each.pid for each in processes if each.handles_usr1}
    parents = {each.pid: each.parent for each in processes}

    def is_inner(pid: int) -> bool:
        return pid in parents and (parents[pid] in ready or is_inner(parents[pid]))

    return [each for each in processes if each.pid in ready and not is_inner(each.pid)] or processes


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def guard(lanes: int, scratch: str) -> memoryview:
    """Returns a table for the live sessions, which are killed when this process ends, however it does.

    A scheduler that finds a job's processes by group or by session would miss them.
    """
    table = memoryview(mmap.mmap(-1, 4 * lanes)).cast("i")
    reader, writer = os.pipe()
    if os.fork():
        os.close(reader)
        return table
    os.setsid()
    os.close(writer)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.read(reader, 1)
    for session in filter(None, table):
        send([-session] + [each.pid for each in by_session()[session]], signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
