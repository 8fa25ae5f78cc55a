"""The processes of jobs. Each job is a session of its own, named by its first process."""

import collections
import contextlib
import mmap
import os
import re
import shutil
import signal
from typing import Dict, Iterable, List, NamedTuple

PAGE = os.sysconf("SC_PAGE_SIZE")
USR1, VTALRM = 1 << signal.SIGUSR1 - 1, 1 << signal.SIGVTALRM - 1
# As dash, bash, srun, Open MPI and MPICH put it.
KILLED_BY_USR1 = re.compile(
    rb"(^|: +[0-9]+ |tasks? [0-9,-]+: |exited on signal 10 \(|EXIT STRING: )User defined signal 1"
    rb"|Cancelled pending job step with signal 10",
    re.MULTILINE,
)
MAPPING = re.compile(
    rb"^[0-9a-f]+-(?:\S+ +){5}(.*)\n(?:.*\n)*?Pss: +(\d+).*\n(?:.*\n)*?Anonymous: +(\d+)", re.MULTILINE
)
TRAP = re.compile(b"trap.*USR1", re.IGNORECASE)


class Process(NamedTuple):
    pid: int
    parent: int
    resident: int
    #: Masks of signals.
    blocked: int
    caught: int
    is_srun: bool


def by_session() -> Dict[int, List[Process]]:
    found = collections.defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open("/proc/" + name + "/stat", "rb") as file:
            title, _, rest = file.read().rpartition(b")")
            fields = rest.split()
            sizes = int(fields[21]) * PAGE, int(fields[29]), int(fields[31])
            process = Process(int(name), int(fields[1]), *sizes, title.endswith(b"(srun"))
            found[int(fields[3])].append(process)
    return found


def own_memory(processes: Iterable[Process]) -> int:
    """Counts a shared page once, and none of a file, which can be read again. That is too slow to ask all the time."""
    total = 0
    for process in processes:
        for name, share, anonymous in MAPPING.findall(_read(process.pid, "smaps")):
            is_shared_memory = name.startswith((b"/dev/shm/", b"/dev/zero", b"/SYSV", b"/memfd:"))
            total += 1024 * (int(share) if is_shared_memory else min(int(share), int(anonymous)))
    return total


def listeners(processes: List[Process], spec: str) -> List[Process]:
    """Whom to warn, by the rule of the wrapper's ``hpc_listeners``. ``spec`` is the job's definition."""
    pids = {each.pid for each in processes}

    def outermost(process: Process, text: bytes = b"") -> List[Process]:
        if process.caught & USR1:
            is_ready, gives_way = True, bool(process.caught & VTALRM) and not _traps_usr1(process.pid, text)
        else:
            is_ready = bool(process.blocked & USR1) or b"sigtimedwait" in _read(process.pid, "wchan")
            gives_way = not is_ready
        children = [each for each in processes if gives_way and each.parent == process.pid]
        return [found for each in children for found in outermost(each)] or ([process] if is_ready else [])

    tops = [each for each in processes if each.parent not in pids]
    return [found for each in tops for found in outermost(each, os.fsencode(spec))] or processes


def _traps_usr1(pid: int, text: bytes) -> bool:
    if os.path.basename(os.path.realpath("/proc/%d/exe" % pid)) != "bash":
        return False
    return any(TRAP.search(each) for each in (text, _read(pid, "cmdline"), _read(pid, "fd/255")))


def _read(pid: int, name: str) -> bytes:
    path = "/proc/%d/%s" % (pid, name)
    with contextlib.suppress(OSError), open(path if os.path.isfile(path) else os.devnull, "rb") as file:
        return file.read()
    return b""


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def has_group(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except OSError:
        return False
    return True


def signal_session(session: int, number: int) -> None:
    """srun is never killed, since its tasks are not in the session and would run on. It kills them for a TERM."""
    found = by_session()[session]
    send([each.pid for each in found if not each.is_srun], number)
    send([each.pid for each in found if each.is_srun], signal.SIGTERM)
    if number == signal.SIGKILL and not any(each.is_srun for each in found):
        # Also what has been forked since.
        send([-session], number)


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
