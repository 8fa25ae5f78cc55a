"""The Local scheduler's commands, for any Python from 3.6 on.

    local_queue.py submit TOKEN_DIR SETTINGS_JSON
    local_queue.py list TOKEN_DIR...
    local_queue.py cancel TOKEN_DIR [ELEMENT...]

Each submission gets a detached dispatcher, which starts its jobs as CPUs come free and journals their states.
Whether a process lives is read from the file locks that it holds, never from a process id, which is reused.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from typing import IO, Any, Dict, Iterator, List, Optional, Set, Tuple

TICK = 0.05
KILL_AFTER = 5
LIVE = ("queued", "running")


def try_lock(path: str, mode: int = fcntl.LOCK_EX) -> Optional[IO[str]]:
    file = open(path, "a")  # noqa: SIM115 - the lock lasts until the caller closes it
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: str) -> bool:
    if not os.path.exists(path):
        return False
    file = try_lock(path, fcntl.LOCK_SH)
    if file is not None:
        file.close()
    return file is None


def words_of(path: str) -> List[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except FileNotFoundError:
        return []


def processes() -> Iterator[Tuple[int, int, int, int]]:
    """Yield the id, parent, group and resident bytes of every live process."""
    if not os.path.exists("/proc/self/stat"):
        for line in subprocess.check_output(["ps", "-Ao", "pid=,ppid=,pgid=,rss=,stat="]).splitlines():
            pid, parent, group, resident, state = line.split()
            if not state.startswith(b"Z"):
                yield int(pid), int(parent), int(group), int(resident) * 1024
        return
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open("/proc/{}/stat".format(name), "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if fields[0] != b"Z":
                yield int(name), int(fields[1]), int(fields[2]), int(fields[21]) * os.sysconf("SC_PAGE_SIZE")


def mark_of(folder: str, element: int) -> str:
    return "{}.{}".format(os.path.basename(folder), element)


def family(leader: int, mark: str) -> Dict[int, int]:
    """The resident bytes of a job's processes. Those that left its tree still carry its mark."""
    table = list(processes())
    wanted = "HPC_LOCAL_JOB={}".format(mark).encode()
    members: Set[int] = set()
    for pid, _, group, _ in table:
        if group == leader:
            members.add(pid)
            continue
        with contextlib.suppress(OSError), open("/proc/{}/environ".format(pid), "rb") as file:
            if wanted in file.read().split(b"\0"):
                members.add(pid)
    known = 0
    while known < len(members):
        known = len(members)
        members.update([pid for pid, parent, _, _ in table if parent in members])
    return {pid: resident for pid, _, _, resident in table if pid in members}


def signal_family(leader: int, mark: str, number: int) -> bool:
    members = family(leader, mark)
    for pid in members:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
    return bool(members)


def kill_family(leader: int, mark: str) -> None:
    for _ in range(100):
        if not signal_family(leader, mark, signal.SIGKILL):
            return
        time.sleep(TICK)


class Run:
    def __init__(self, folder: str, element: int, cpus: List[IO[str]], owner: str, script: str) -> None:
        self.mark = mark_of(folder, element)
        self.cpus = cpus
        self.started = time.time()
        self.verdict: Optional[str] = None
        self.stopped = self.measured = 0.0
        # The wrapper inherits the lock on its log, which shows it alive even if the dispatcher dies.
        with open("{}/{}.log".format(folder, element), "a") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            env = dict(os.environ, HPC_LOCAL_JOB=self.mark, HPC_LOCAL_ID=owner, HPC_LOCAL_ELEMENT=str(element))
            self.process = subprocess.Popen(["bash", script], stdout=log, stderr=log, env=env, start_new_session=True)

    def stop(self, verdict: str) -> None:
        if self.verdict is None:
            self.verdict, self.stopped = verdict, time.time()
            signal_family(self.process.pid, self.mark, signal.SIGTERM)
        elif time.time() > self.stopped + KILL_AFTER:
            kill_family(self.process.pid, self.mark)

    def excess(self, walltime: Optional[int], memory: Optional[int]) -> Optional[str]:
        if walltime and time.time() > self.started + walltime:
            return "timeout"
        if memory and time.time() > self.measured + 1:
            self.measured = time.time()
            if sum(family(self.process.pid, self.mark).values()) > memory:
                return "out_of_memory"
        return None

    def reap(self) -> Optional[Tuple[str, int]]:
        """Once it has ended: its state and its peak memory, with nothing of it left running."""
        pid, status, usage = os.wait4(self.process.pid, os.WNOHANG)
        if not pid:
            return None
        self.process.returncode = status
        kill_family(pid, self.mark)
        for cpu in self.cpus:
            cpu.close()
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return self.verdict or ("exit_code" if status else "completed"), peak


class Dispatcher:
    def __init__(self, folder: str, owner: str, settings: Dict[str, Any]) -> None:
        self.folder, self.owner, self.settings = folder, owner, settings
        self.waiting = list(range(1, settings["count"] + 1))
        self.runs: Dict[int, Run] = {}
        self.turn: Optional[IO[str]] = None

    def note(self, element: int, state: str, started: float = 0, peak: int = 0) -> None:
        # With the disk full or the folder gone, the jobs that run must still be looked after.
        with contextlib.suppress(OSError), open(self.folder + "/journal", "a") as journal:
            journal.write("{},{},{},{};\n".format(element, state, started, peak))

    def take_cpus(self) -> Optional[List[IO[str]]]:
        """Only the holder of the turn takes CPUs, so that a wide job is not starved by narrow ones."""
        self.turn = self.turn or try_lock(self.settings["locks"] + "/turn")
        if self.turn is None:
            return None
        taken = []
        for number in range(self.settings["machine"]):
            cpu = try_lock("{}/{}".format(self.settings["locks"], number))
            if cpu is not None:
                taken.append(cpu)
            if len(taken) == self.settings["cpus"]:
                return taken
        for cpu in taken:
            cpu.close()
        return None

    def start_what_fits(self) -> None:
        throttle = words_of(self.folder + "/throttle")
        limit = int(throttle[0]) if throttle else self.settings["throttle"]
        while self.waiting and (limit is None or len(self.runs) < limit):
            cpus = self.take_cpus()
            if cpus is None:
                return
            run = self.runs[self.waiting[0]] = Run(
                self.folder, self.waiting[0], cpus, self.owner, self.settings["script"]
            )
            element = self.waiting.pop(0)
            self.note(element, "running", run.started)
            self.pass_turn()
        self.pass_turn()

    def pass_turn(self) -> None:
        if self.turn is not None:
            self.turn.close()
            self.turn = None

    def step(self) -> None:
        asked = set(words_of(self.folder + "/cancel")) if os.path.isdir(self.folder) else {"all"}
        if asked:
            for element in [each for each in self.waiting if asked & {"all", str(each)}]:
                self.waiting.remove(element)
                self.note(element, "cancelled")
        for element, run in list(self.runs.items()):
            ending = run.reap()
            if ending:
                del self.runs[element]
                self.note(element, ending[0], run.started, ending[1])
            elif asked & {"all", str(element)}:
                run.stop("cancelled")
            else:
                verdict = run.verdict or run.excess(self.settings["walltime"], self.settings["memory"])
                if verdict:
                    run.stop(verdict)
        try:
            self.start_what_fits()
        except OSError as error:
            # A job that ends gives back what the next one lacks, such as a process or an open file.
            self.pass_turn()
            if self.waiting and not self.runs:
                self.note(self.waiting.pop(0), "errno_{}".format(error.errno))

    def serve(self) -> None:
        while self.waiting or self.runs:
            self.step()
            young = any(time.time() < run.started + 2 for run in self.runs.values())
            time.sleep(TICK / 5 if young else TICK * (2 if self.runs or self.turn else 6))


def submit(folder: str, settings_json: str) -> None:
    settings = json.loads(settings_json)
    settings["machine"] = settings["machine"] or (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    if settings["cpus"] > settings["machine"]:
        sys.exit("it asks for {cpus} CPUs, and this machine has {machine}".format(**settings))
    settings["locks"] = "{}/.cpus-{}".format(folder.rsplit("/", 3)[0], os.uname().nodename)
    os.makedirs(settings["locks"], exist_ok=True)
    owner = str(os.getpid())
    with open(folder + "/dispatcher", "a") as alive:
        fcntl.flock(alive, fcntl.LOCK_SH)
        with open(folder + "/count", "w") as count:
            count.write(str(settings["count"]))
        try:
            os.symlink(owner, folder + "/owner")
        except FileExistsError:
            print("Submitted local job", os.readlink(folder + "/owner"))
            return
        if os.fork():
            print("Submitted local job", owner)
            return
        os.setsid()
        os.chdir("/")
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nothing, descriptor)
        Dispatcher(folder, owner, settings).serve()


def has_dispatcher(folder: str) -> bool:
    if not os.path.exists(folder + "/dispatcher"):
        return False
    lock = try_lock(folder + "/dispatcher")
    if lock is not None:
        lock.close()
    return lock is None


def states(folder: str) -> Dict[int, List[str]]:
    # Liveness is read first: a dispatcher that is gone has by then written all that it ever will.
    dispatching = has_dispatcher(folder)
    count = int((words_of(folder + "/count") or ["0"])[0])
    found = {element: ["queued", "0", "0"] for element in range(1, count + 1)}
    for entry in words_of(folder + "/journal"):
        if entry.endswith(";") and entry.count(",") == 3:
            element, *state = entry[:-1].split(",")
            found[int(element)] = state
    return {
        element: state
        for element, state in found.items()
        if dispatching or state[0] not in LIVE or is_locked("{}/{}.log".format(folder, element))
    }


def list_jobs(*folders: str) -> None:
    print("LOCAL JOBS")
    for folder in folders:
        if os.path.islink(folder + "/owner"):
            owner = os.readlink(folder + "/owner")
            for element, state in states(folder).items():
                print(owner, "hpc-" + os.path.basename(folder), element, *state)


def cancel(folder: str, *elements: str) -> None:
    if has_dispatcher(folder):
        with open(folder + "/cancel", "a") as file:
            file.write(" ".join(elements or ["all"]) + "\n")
        return
    for element, state in states(folder).items():
        if state[0] in LIVE and (not elements or str(element) in elements):
            kill_family(-1, mark_of(folder, element))
            Dispatcher(folder, "", {"count": 0}).note(element, "cancelled")


if __name__ == "__main__":
    COMMANDS: Dict[str, Any] = {"submit": submit, "list": list_jobs, "cancel": cancel}
    COMMANDS[sys.argv[1]](*sys.argv[2:])
