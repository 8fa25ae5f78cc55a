"""One packed job, from its start to its exit record. Its own small files stay on the node."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

from . import folders, listings, processes
from .journal import Journal
from .loans import Loan
from .queues import Queue
from .shares import Share
from .stalls import Silence
from .streams import Stream, at_once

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
HERE = os.environ.get("SLURMD_NODENAME") or os.uname().nodename.replace(" ", "")
SUBMITTED_FROM, TEMPORARY = folders.submitted_from(os.environ), folders.temporary(os.environ)
KILL_AFTER = 10
# Nodes remove the temporary files that have not been used for some days.
TOUCH_EVERY = 3600
# A scheduler signals an allocation's processes one by one, so a job can die a moment before we are told why.
# If only its child has been hit, it can even exit with 0. Its verdict waits for so many seconds at most.
SIGNAL_LAG, EXIT_LAG = 1, 0.25
MOST_OBJECTIVES = 1024**2 + 1


class Job:
    def __init__(self, root: str, queue: Queue, slot: int, scratch: str, lane: int, share: Share, exports: str) -> None:
        """``scratch`` is for its own small files. ``exports`` is shell text that sets the variables for its share."""
        self.scratch = scratch
        self.queue, self.slot, self.lane, self.share, self.exports = queue, slot, lane, share, exports
        #: If it has several nodes.
        self.loan: Optional[Loan] = None
        self.started_at = self.ended_at = self.judge_at = self._touched_at = time.time()
        self.streams: List[Stream] = []
        self.writers: List[int] = []
        #: Its first process, or 0 while that is not known.
        self.session = 0
        self.code, self.cpu_seconds, self.peak = 0, 0.0, 0
        #: The outcome for which we stopped it.
        self.stopped_for: Optional[str] = None
        self.kill_at, self.warned, self.timed_out = float("inf"), False, False
        self._root, self._definition = root, queue.definition(slot)
        self._home, self._prefix = "%s/jobs/%d" % (root, slot), "%s/%s-%d" % (scratch, queue.token, slot)
        self._temporary = {key: "%s/job-%d.%d" % (at, slot, queue.plan["attempt"]) for key, at in TEMPORARY.items()}
        if queue.plan["nodes"] > 1:
            self._prefix, self._temporary = "%s/%s" % (self._home, queue.token), {}
        self.has_own_folder = "dir" in self._definition
        self.work = _from_home(self._definition["dir"]) if self.has_own_folder else self._home + "/work"
        self._folders = dict.fromkeys(SUBMITTED_FROM, self.work)
        self._folders.update(self._temporary)
        #: What it shares with the calls that can start from one warm process.
        warm = self._definition.get("warm", "")
        self.warm_spec: str = self._definition["spec"][:warm] if isinstance(warm, int) else warm
        self._process: Optional["subprocess.Popen[bytes]"] = None
        self._litter = [".params.json", ".objectives.json"]
        #: It has exited, and a shell sees to its files, which may take long.
        self.is_finishing = False
        self._finish_code: Optional[int] = None
        self._silence = Silence(queue.plan["stall_after"]) if queue.plan.get("stall_after") else None
        self.nodes = HERE

    @property
    def variables(self) -> Dict[str, str]:
        """Those that are its own, and not its share's."""
        return {
            "HPC_ATTEMPT": str(self.queue.plan["attempt"]),
            "HPC_SLICE": str(self.queue.plan["slice"]),
            "HPC_OBJECTIVES": self._prefix + ".objectives.json",
            "HPC_PARAMS": self._prefix + ".params.json",
            "HPC_REPORTS": self._reports,
            **self._folders,
        }

    @property
    def _reports(self) -> str:
        return "%s/reports/%d.%d" % (self._root, self.slot, self.queue.plan["attempt"] - self.queue.plan["slice"] + 1)

    def has_stalled(self) -> bool:
        if self._silence is None or not self._silence.is_due:
            return False
        sizes, places = [each.size for each in self.streams], [self.work]
        with contextlib.suppress(OSError):
            sizes.append(os.path.getsize(self._reports))
        with contextlib.suppress(OSError), open(self._prefix + ".scratch", errors="surrogateescape") as file:
            places.append(file.read())
        return self._silence.is_too_long(sizes, places)

    def keep_files(self) -> None:
        if time.time() > self._touched_at + TOUCH_EVERY:
            self._touched_at = time.time()
            for suffix in self._litter:
                with contextlib.suppress(OSError):
                    os.utime(self._prefix + suffix)

    def open(self) -> None:
        for suffix in ("out", "err"):
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            self.streams.append(Stream(reader, "%s/%d.%s" % (self._home, self.queue.plan["attempt"], suffix)))
            self.writers.append(writer)

    def make_folders(self) -> None:
        for folder in (self.scratch, self._home, self.work)[: 2 if self.has_own_folder else 3]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
        if self.has_own_folder:
            os.makedirs(self.work, exist_ok=True)
        for folder in self._temporary.values():
            os.makedirs(folder, 0o700, exist_ok=True)

    def start(self) -> None:
        self._write_spec()
        self._run(START, self.writers[0], self.writers[1])
        self.close_writers()

    def write_for_warm_start(self) -> None:
        if self._needs_preparing:
            self._write_spec("hpc_warm=prepare ")
        else:
            write_file(self._prefix + ".params.json", self._definition["params"])

    def request(self) -> Dict[str, Any]:
        """For ``warm_calls.py``."""
        own = {"HPC_JOB_NAME": self._definition["name"], "HPC_JOB_INDEX": str(self._definition["index"])}
        variables = dict(self.variables, PWD=self.work, **own)
        for key in self._folders:
            # Its own env or setup has the last word.
            if key in self.warm_spec and re.search(r"\b%s=" % key, self.warm_spec):
                del variables[key]
        return {
            "variables": variables,
            "work": self.work,
            "source": self._home + "/source",
            "prepare": self._needs_preparing and payload_words(self._prefix, self.queue.revision, self._home),
            "spec": self._prefix + ".spec",
            "has_files": self._needs_preparing or self.has_own_folder,
        }

    def close_writers(self) -> None:
        while self.writers:
            os.close(self.writers.pop())

    @property
    def _needs_preparing(self) -> bool:
        return "params" not in self._definition or self.queue.plan["attempt"] > 1

    def _write_spec(self, more: str = "") -> None:
        """In a file, because its variables may be secrets."""
        own = self._definition
        text = "%s%s%shpc_token=%s %s" % (self.exports, exported(self.variables), more, self.queue.token, own["spec"])
        self._litter += [".spec", ".payload"]
        write_file(self._prefix + ".spec", text)

    def _run(self, script: str, out: int, err: int, *more: str) -> None:
        words = [*payload_words(self._prefix, self.queue.revision, self._home, script), *more]
        spec = os.open(self._prefix + ".spec", os.O_RDONLY)
        try:
            self._process = subprocess.Popen(
                words, stdin=spec, stdout=out, stderr=err, cwd=self.work, start_new_session=True
            )
        finally:
            os.close(spec)
        self.session = self._process.pid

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
        if self.session:
            processes.signal_session(self.session, number)

    def exited(self, status: int, cpu_seconds: float) -> None:
        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        if self._process:
            self._process.returncode = code
        if self.is_finishing:
            self.is_finishing, self._finish_code = False, code
            if self._finish_code not in FINISHED:
                self.judge_at = time.time() + SIGNAL_LAG
            return
        self.code, self.ended_at, self.cpu_seconds = code, time.time(), cpu_seconds
        # As a scheduler does with what a job leaves behind.
        if self.stopped_for or (self.session and processes.has_group(self.session)):
            self.signal(signal.SIGKILL)
        if self.stopped_for:
            self.judge_at = self.ended_at
        elif self.code > 128:
            self.judge_at = self.ended_at + SIGNAL_LAG
        else:
            # Less for short jobs, of which many would otherwise be in doubt at once.
            self.judge_at = self.ended_at + min(EXIT_LAG, (self.ended_at - self.started_at) / 2)
        if self.session and self._needs_finishing():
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
        notes = (self._home + "/before", self._home + "/links", self._prefix + ".problem")
        finish = self._definition.get("finish")
        return finish is True or bool(finish and any(map(os.path.exists, notes)))

    def record(self, journal: Journal, keep_logs: bool, later: Callable[[Callable[[], None]], None]) -> str:
        """Writes all that is known of its end, and returns the outcome."""
        listing, outcome = self._outputs(journal)
        missing, changed = outcome == "missing_output", outcome == "changed_input"
        if not outcome:
            self.streams[1].say("its outputs could not be listed; is its folder gone, or the disk full?")
        objectives, size = b"", -1
        with contextlib.suppress(OSError), open(self._prefix + ".objectives.json", "rb", 0, opener=at_once) as file:
            size = os.fstat(file.fileno()).st_size
            objectives = file.read(min(size, MOST_OBJECTIVES)) or b""
        if size < 0 and self.session and self._has_lost_files():
            self.streams[1].say("%s was emptied while the job ran, with any objectives" % os.path.dirname(self._prefix))
            outcome = "exit_code"
        if outcome in ("", "exit_code"):
            self.code = self.code or 1
        outcome = self.stopped_for or ("exit_code" if self.code and not changed else outcome)
        head = "1 code=%d term=%d timeout=%d missing=%d restarts=0 parts=1 run=0 objectives=%d start=%.3f end=%.3f"
        told = outcome in ("cancelled", "cut")
        head %= (self.code, told, self.timed_out, missing, size, self.started_at, self.ended_at)
        head += " on=%s%s\n" % (self.nodes if len(self.nodes) <= 80 else HERE[:80], " changed" * changed)
        folder = self.work[len(self._root) + 1 :] if self.work.startswith(self._root + "/") else self.work
        folder = "jobs/%d/work" % self.slot if journal.returned else folder
        with contextlib.suppress(OSError):
            if not self.has_own_folder and not os.listdir(self.work):
                folder = REMOVED
        record = os.fsencode("%s0m%.3fs\n\n%s\0" % (head, self.cpu_seconds, folder)) + listing
        places = [journal.keep("results", record), journal.keep("results", objectives)]
        for stream, name in zip(self.streams, ("stdout", "stderr")):  # noqa: B905
            title = "%s, attempt %d, %s" % (self._definition["name"], self.queue.plan["attempt"], name)
            places.append(stream.fold(journal, title, keep_logs and outcome != "completed"))
        times = "%.3f %.3f" % (self.started_at, self.ended_at)
        self._remove_litter()
        for folder in set(self._temporary.values()):
            later(folders.removal(folder))
        # A job that is to run again, or a parent's link, must not meet a late removal of the same folder.
        if outcome == "completed" and not self.has_own_folder:
            later(self._tidy)
        else:
            self._tidy()
        journal.tell(["end", self.queue.token, self.slot, outcome, self.code, times, self.peak, *places])
        return outcome

    def _has_lost_files(self) -> bool:
        """A job may move its params, but has no business with its spec."""
        return not os.path.exists(self._prefix + (".spec" if ".spec" in self._litter else ".params.json"))

    def _remove_litter(self) -> None:
        more = () if self._finish_code is None else (".listing", ".problem", ".scratch", ".listed")
        for suffix in (*self._litter, *more):
            with contextlib.suppress(OSError):
                os.unlink(self._prefix + suffix)

    def _tidy(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._home + "/work")
        with contextlib.suppress(OSError):
            os.rmdir(self._home)

    def _outputs(self, journal: Journal) -> Tuple[bytes, str]:
        """The end of its record, and the outcome that its files give it."""
        if self._finish_code is None:
            listing, outcome = listings.of(self.work, self._definition.get("outputs", ()))
        else:
            listing, outcome = b"", FINISHED.get(self._finish_code, "")
            with contextlib.suppress(OSError), open(self._prefix + ".listing", "rb") as file:
                listing = file.read() if outcome else b""
        for path in listings.files_in(listing) if journal.returned else ():
            journal.send_home(os.path.join(self.work, path), os.path.normpath("jobs/%d/work/%s" % (self.slot, path)))
        return listing + b"end\0", outcome


def payload_words(prefix: str, revision: str, home: str, script: str = START) -> List[str]:
    return [BASH, "-c", script, prefix + ".payload", revision, home]


def exported(variables: Mapping[str, object]) -> str:
    return "export %s; " % " ".join("%s=%s" % (key, shlex.quote(str(value))) for key, value in variables.items())


def write_file(path: str, line: str) -> None:
    with open(path, "wb") as file:
        file.write(line.encode("utf-8", "surrogateescape") + b"\n")


def _from_home(folder: str) -> str:
    home = os.path.expanduser("~")
    return os.path.normpath(os.path.join(home, "." + folder[1:] if (folder + "/")[:2] == "~/" else folder))
