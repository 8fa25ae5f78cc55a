"""One packed job, from its start to its exit record. Its own small files stay on the node."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from typing import Callable, Dict, List, Optional, Tuple

from . import listings, processes
from .journal import Journal
from .queues import Queue

BASH = shutil.which("bash") or "/bin/bash"
START = 'exec 9<&0 </dev/null; . "$1/payload.sh"'
FINISH = """
IFS= read -r hpc_spec; eval "$hpc_spec"; hpc_revision=$1 hpc_job=$2 hpc_code=$3 hpc_prefix=${0%.payload} hpc_outcome=0
. "$1/outputs.sh"
hpc_has_outputs || hpc_outcome=3
hpc_inputs_are_intact || hpc_outcome=4
[ -z "$hpc_scratch" ] || hpc_come_back $(($4 && hpc_code + hpc_outcome)) "$5"
[ "$hpc_code" = "$3" ] || hpc_outcome=5
hpc_set_aside
hpc_list_outputs >"$hpc_prefix.listing" || exit 1
[ -z "$hpc_dir" ] || hpc_release "$hpc_code"
exit "$hpc_outcome"
"""
FINISHED = {0: "completed", 3: "missing_output", 4: "changed_input", 5: "exit_code"}
#: In a record, for a working folder that was left empty.
REMOVED = "-"
KILL_AFTER = 10
# A scheduler signals an allocation's processes one by one, so a job can die a moment before we are told why.
# If only its child has been hit, it can even exit with 0. Its verdict waits for so many seconds at most.
SIGNAL_LAG, EXIT_LAG = 1, 0.25
# Output is held in memory up to this size. A log that grows larger than the second keeps its file.
BUFFERED, FOLDED = 256 * 1024, 16 * 1024**2
MOST_OBJECTIVES = 1024**2 + 1


class Stream:
    """Standard output or error. While a job runs on, it has the file that it would have without packing."""

    def __init__(self, pipe: int, path: str) -> None:
        self.pipe, self.size, self._path = pipe, 0, path
        self._buffer, self._written = bytearray(), False
        #: None until the job is warned. Then, whether a shell or a launcher has said that this killed a program.
        self.tells_of_kill: Optional[bool] = None

    def pull(self) -> bool:
        """False at its end."""
        data = os.read(self.pipe, 65536)
        self._buffer += data
        self.size += len(data)
        if self.tells_of_kill is False:
            self.tells_of_kill = bool(processes.KILLED_BY_USR1.search(self._buffer[-len(data) - 50 :]))
        if len(self._buffer) > BUFFERED:
            self.write_out()
        return bool(data)

    def say(self, text: str) -> None:
        self._buffer += ("airflow-hpc: %s\n" % text).encode(errors="replace")
        self.size += 1

    def write_out(self) -> None:
        if self._buffer:
            # The job may have deleted its folder, or filled the disk, which must not stop the others.
            with contextlib.suppress(OSError), open(self._path, "ab" if self._written else "wb") as file:
                file.write(self._buffer)
            self._buffer, self._written = bytearray(), True

    def fold(self, journal: Journal, title: str, keep_file: bool) -> str:
        """Returns its place in the runner's log; a size of -1 if it is in its own file."""
        if self.size > FOLDED or (keep_file and self.size):
            self.write_out()
            journal.send_home(self._path, "/".join(self._path.split("/")[-3:]))
            return "0 -1"
        if self._written:
            with contextlib.suppress(OSError), open(self._path, "rb", opener=_at_once) as file:
                self._buffer[:0] = file.read(FOLDED)
                os.unlink(self._path)
        if self._buffer:
            journal.keep("log", ("\n==> %s <==\n" % title).encode(errors="replace"))
        return journal.keep("log", bytes(self._buffer))


class Job:
    def __init__(self, root: str, queue: Queue, slot: int, scratch: str, lane: int, gpus: List[str]) -> None:
        self.queue, self.slot, self.lane, self.gpus = queue, slot, lane, gpus
        self.started_at = self.ended_at = self.judge_at = time.time()
        self.streams: List[Stream] = []
        self.code, self.cpu_seconds, self.peak = 0, 0.0, 0
        #: The outcome for which we stopped it.
        self.stopped_for: Optional[str] = None
        self.kill_at, self.warned, self.timed_out = float("inf"), False, False
        self._root, self._definition = root, queue.definition(slot)
        self._home, self._scratch = "%s/jobs/%d" % (root, slot), "%s/%s-%d" % (scratch, queue.token, slot)
        self._work = self._home + "/work"
        self._process: Optional["subprocess.Popen[bytes]"] = None
        #: It has exited, and a shell sees to its files, which may take long.
        self.is_finishing = False
        self._finish_code: Optional[int] = None

    @property
    def session(self) -> int:
        return self._process.pid if self._process else 0

    def start(self, variables: Dict[str, object]) -> bool:
        plan, ends = self.queue.plan, []
        for suffix in ("out", "err"):
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            self.streams.append(Stream(reader, "%s/%d.%s" % (self._home, plan["attempt"], suffix)))
            ends.append(writer)
        variables.update(HPC_ATTEMPT=plan["attempt"], HPC_SLICE=plan["slice"])
        variables.update(HPC_OBJECTIVES=self._scratch + ".objectives.json", HPC_PARAMS=self._scratch + ".params.json")
        exports = " ".join("%s=%s" % (key, shlex.quote(str(value))) for key, value in variables.items())
        try:
            self._make_folders()
            # In a file, because its variables may be secrets.
            with open(self._scratch + ".spec", "wb") as spec:
                spec.write(
                    os.fsencode("export %s; hpc_token=%s %s\n" % (exports, self.queue.token, self._definition["spec"]))
                )
            self._run(START, ends[0], ends[1])
        except OSError as error:
            self.streams[1].say("the job could not be started: %s" % error)
            self.code = 1
        finally:
            for writer in ends:
                os.close(writer)
        return self._process is not None

    def _run(self, script: str, out: int, err: int, *more: str) -> None:
        words = [BASH, "-c", script, self._scratch + ".payload", self.queue.revision, self._home, *more]
        with open(self._scratch + ".spec", "rb") as spec:
            self._process = subprocess.Popen(
                words, stdin=spec, stdout=out, stderr=err, cwd=self._work, start_new_session=True
            )

    def stop(self, outcome: str, at_once: bool = False) -> None:
        if self.stopped_for is None and not self.is_finishing:
            self.stopped_for, self.kill_at = outcome, time.time() + KILL_AFTER
            self.signal(signal.SIGKILL if at_once else signal.SIGTERM)

    def warn(self, found: List[processes.Process]) -> None:
        self.warned = True
        for stream in self.streams:
            stream.tells_of_kill = False
        processes.send([each.pid for each in processes.listeners(found, self._definition["spec"])], signal.SIGUSR1)

    @property
    def died_of_warning(self) -> bool:
        return self.warned and (self.code == 128 + signal.SIGUSR1 or any(each.tells_of_kill for each in self.streams))

    def signal(self, number: int) -> None:
        processes.send([each.pid for each in processes.by_session()[self.session]], number)

    def exited(self, status: int, cpu_seconds: float) -> None:
        assert self._process
        self._process.returncode = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        if self.is_finishing:
            self.is_finishing, self._finish_code = False, self._process.returncode
            if self._finish_code not in FINISHED:
                self.judge_at = time.time() + SIGNAL_LAG
            return
        self.code, self.ended_at, self.cpu_seconds = self._process.returncode, time.time(), cpu_seconds
        # As a scheduler does with what a job leaves behind.
        processes.send([-self.session], signal.SIGKILL)
        if self.stopped_for:
            self.signal(signal.SIGKILL)
        elif self.code > 128:
            self.judge_at = self.ended_at + SIGNAL_LAG
        else:
            # Less for short jobs, of which many would otherwise be in doubt at once.
            self.judge_at = self.ended_at + min(EXIT_LAG, (self.ended_at - self.started_at) / 2)
        if self._needs_finishing():
            with contextlib.suppress(OSError):
                self._finish_code = 1
                self._run(FINISH, subprocess.DEVNULL, subprocess.DEVNULL, *map(str, self._ending()))
                self.is_finishing = True

    def _ending(self) -> Tuple[int, int, int]:
        """For ``FINISH``. A job that its allocation has cut off runs again whatever the policy."""
        scratch = self.queue.plan["scratch"] or {}
        may_repeat = scratch.get("may_repeat") or self.stopped_for == "cut" or self.code == 128 + signal.SIGTERM
        margin = scratch.get("margin", 0) if self.stopped_for == "timeout" and not self.timed_out else 0
        return self.code or int(bool(self.stopped_for or self.died_of_warning)), int(may_repeat), margin

    def _needs_finishing(self) -> bool:
        """Otherwise all that is in its folder is its own, and nobody else's."""
        notes = (self._home + "/before", self._home + "/links", self._scratch + ".problem")
        finish = self._definition.get("finish")
        return finish is True or bool(finish and any(map(os.path.exists, notes)))

    def record(self, journal: Journal, keep_logs: bool, later: Callable[[Callable[[], None]], None]) -> str:
        """Writes all that is known of its end, and returns the outcome."""
        listing, outcome = self._outputs(journal)
        missing, changed = outcome == "missing_output", outcome == "changed_input"
        if not outcome:
            self.streams[1].say("its outputs could not be listed; is its folder gone, or the disk full?")
        if outcome in ("", "exit_code"):
            self.code = self.code or 1
        outcome = self.stopped_for or ("exit_code" if self.code and not changed else outcome)
        objectives, size = b"", -1
        with contextlib.suppress(OSError), open(self._scratch + ".objectives.json", "rb", opener=_at_once) as file:
            objectives, size = file.read(MOST_OBJECTIVES), os.fstat(file.fileno()).st_size
        head = "1 code=%d term=%d timeout=%d missing=%d restarts=0 parts=1 run=0 objectives=%d start=%.3f end=%.3f"
        told = outcome in ("cancelled", "cut")
        head %= (self.code, told, self.timed_out, missing, size, self.started_at, self.ended_at)
        head += " changed\n" if changed else "\n"
        folder = self._work[len(self._root) + 1 :] if self._work.startswith(self._root + "/") else self._work
        folder = "jobs/%d/work" % self.slot if journal.returned else folder
        with contextlib.suppress(OSError):
            if "dir" not in self._definition and not os.listdir(self._work):
                folder = REMOVED
        record = os.fsencode("%s0m%.3fs\n\n%s\0" % (head, self.cpu_seconds, folder)) + listing
        places = [journal.keep("results", record), journal.keep("results", objectives)]
        for stream, name in zip(self.streams, ("stdout", "stderr")):  # noqa: B905
            title = "%s, attempt %d, %s" % (self._definition["name"], self.queue.plan["attempt"], name)
            places.append(stream.fold(journal, title, keep_logs and outcome != "completed"))
        times = "%.3f %.3f" % (self.started_at, self.ended_at)
        # A job that is to run again, or a parent's link, must not meet a late removal of the same folder.
        if outcome == "completed" and "dir" not in self._definition:
            later(self._tidy)
        else:
            self._tidy()
        journal.tell(["end", self.queue.token, self.slot, outcome, self.code, times, self.peak, *places])
        return outcome

    def _tidy(self) -> None:
        more = () if self._finish_code is None else (".listing", ".problem", ".scratch", ".listed")
        for suffix in (".spec", ".payload", ".params.json", ".objectives.json", *more):
            with contextlib.suppress(OSError):
                os.unlink(self._scratch + suffix)
        with contextlib.suppress(OSError):
            os.rmdir(self._home + "/work")
        with contextlib.suppress(OSError):
            os.rmdir(self._home)

    def _make_folders(self) -> None:
        for folder in (self._home, self._work)[: 1 if "dir" in self._definition else 2]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
        if "dir" in self._definition:
            self._work = _from_home(self._definition["dir"])
            os.makedirs(self._work, exist_ok=True)

    def _outputs(self, journal: Journal) -> Tuple[bytes, str]:
        """The end of its record, and the outcome that its files give it."""
        if self._finish_code is None:
            listing, outcome = listings.of(self._work, self._definition.get("outputs", ()))
        else:
            listing, outcome = b"", FINISHED.get(self._finish_code, "")
            with contextlib.suppress(OSError), open(self._scratch + ".listing", "rb") as file:
                listing = file.read() if outcome else b""
        for path in listings.files_in(listing) if journal.returned else ():
            journal.send_home(os.path.join(self._work, path), os.path.normpath("jobs/%d/work/%s" % (self.slot, path)))
        return listing + b"end\0", outcome


def _at_once(path: str, flags: int) -> int:
    """A job may have put a pipe there."""
    return os.open(path, flags | os.O_NONBLOCK)


def _from_home(folder: str) -> str:
    home = os.path.expanduser("~")
    return os.path.normpath(os.path.join(home, "." + folder[1:] if (folder + "/")[:2] == "~/" else folder))
