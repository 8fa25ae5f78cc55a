"""Stand-ins for services that cannot run in a test, and the job queue that they share.

A stand-in's service lives in threads of the test process and really runs its jobs. Its clients (commands,
HTTP, an importable package) reach it from any process on this machine.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

CLEAN_PATH = "/usr/local/bin:/usr/bin:/bin"
# The system's interpreter can be run by every user, which a virtual environment's may not.
LIGHT_PYTHON = shutil.which("python3", path="/usr/bin:/bin") or sys.executable

# A subreaper, so that even a daemonised process stays below it and can be found. It reports the job's exit
# status on a pipe and lives until nothing is left. If the test process dies, it takes the job down.
_SHEPHERD = """
import ctypes, os, sys, _signal as signal
report = int(sys.argv[1])
os.set_inheritable(report, False)
env = dict(e.split(b"=", 1) for e in open("/proc/self/environ", "rb").read().split(b"\\0") if b"=" in e)
prctl = ctypes.CDLL(None).prctl
prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
ignored = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ
job = os.posix_spawn(sys.argv[2], sys.argv[2:], env, setsid=True, setsigdef=ignored, setsigmask=())
signal.signal(signal.SIGHUP, lambda *_: os.killpg(job, signal.SIGKILL))
prctl(1, signal.SIGHUP, 0, 0, 0)  # PR_SET_PDEATHSIG
try:
    while True:
        pid, status = os.wait()
        if pid == job:
            os.write(report, b"%d" % status)
except OSError:
    pass
"""


@dataclass(eq=False)
class Job:
    """One job, or one element of an array, as the service knows it."""

    id: str
    name: str
    request: dict = field(repr=False)
    """What the client asked for, in the service's own words."""
    argv: list = field(default_factory=list, repr=False)
    env: dict = field(default_factory=dict, repr=False)
    cwd: Path | None = None
    stdout: Path | None = None
    stderr: Path | None = None
    stdin: Path | None = None
    uid: int | None = None
    time_limit: float | None = None
    memory_limit: int | None = None
    state: str = "queued"
    """``queued``, ``running`` or ``ended``. An ended job has no process left."""
    exit_code: int | None = None
    cause: str | None = None
    """Why the service stopped it: ``killed``, ``terminated``, ``timeout``, ``memory`` or ``requeue``."""
    runs: int = 0
    held: bool = False
    forgotten: bool = False
    forced_state: object = None
    submitted_at: float = field(default_factory=time.time)
    started_at: float | None = None
    ended_at: float | None = None
    notes: dict = field(default_factory=dict, repr=False)
    shepherd: psutil.Process | None = field(default=None, repr=False)

    @property
    def succeeded(self):
        return self.state == "ended" and self.exit_code == 0 and self.cause is None

    def processes(self):
        with contextlib.suppress(psutil.Error):
            return self.shepherd.children(recursive=True) if self.shepherd else []
        return []

    def send_signal(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def resident_bytes(self):
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total


class StandIn:
    """What every stand-in offers a test. Use it as a context manager: it leaves no process and no file.

    Looking: ``jobs`` (id to `Job`), `live_jobs`, `submissions`, ``calls`` (a Counter), `wait_until`.
    Steering: `hold`, `release`, `cap`, `requeue`, `forget`, `force_state`, `kill`; ``slots`` is how many
    jobs run at once, and ``kill_grace`` the seconds between TERM and KILL. Faults: `arm` and `lift`, with

    ================  =========================================================================
    lost_reply        the submission is accepted, but the client sees an error
    late              the client sees that error; the job appears at `deliver_late`
    lost_request      the client sees that error, and the job never appears
    refused           the submission is turned down for good
    status_fails      status queries and listings fail
    status_garbage    they seem to work, but give nonsense
    log_fails         reading a log fails
    cancel_fails      a cancel fails and the job lives on
    noise             replies come with unrelated text or fields, digits included
    ================  =========================================================================
    """

    FAULTS = frozenset(
        {"lost_reply", "late", "lost_request", "refused", "noise"}
        | {"status_fails", "status_garbage", "log_fails", "cancel_fails"}
    )

    #: What a job first gets at its time limit.
    limit_signal = signal.SIGTERM

    def __init__(self, quirks, *, slots=8, kill_grace=2.0):
        self.quirks = quirks
        self.slots = slots
        self.kill_grace = kill_grace
        self.jobs = {}
        self._calls = Counter()
        self.lock = threading.RLock()
        self._submissions = []
        self._late = []
        self._faults = {}
        self._holding = False
        self._closing = False
        self._cap = None
        self._crashes = []

    def __enter__(self):
        with contextlib.ExitStack() as self._cleanup:
            # A short path, as a Unix socket's is limited to about 100 bytes.
            self.folder = Path(tempfile.mkdtemp(prefix="standin-", dir="/tmp"))
            self.folder.chmod(0o755)
            self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._cleanup.callback(self._stop_everything)
            self._open()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()
        if self._crashes:
            # Otherwise a bug here would pass for an outage, which clients are built to survive.
            raise ExceptionGroup("The stand-in itself failed", self._crashes)

    @property
    def calls(self):
        """How often each call was made, faults included."""
        return self._calls

    def live_jobs(self):
        """The jobs that are queued or running."""
        with self.lock:
            return [job for job in self.jobs.values() if job.state != "ended"]

    def submissions(self):
        """The request of each accepted submission, oldest first. An array is one submission."""
        with self.lock:
            return list(self._submissions)

    def wait_until(self, condition, timeout=60):
        """Wait for ``condition()`` to be true, and return its value."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Still false after {timeout} s. Live jobs: {self.live_jobs()[:10]}")
            time.sleep(0.02)
        return value

    def wait_until_idle(self, timeout=60):
        self.wait_until(lambda: not self.live_jobs(), timeout)

    def hold(self):
        """Start no more jobs until `release`. They show as ordinary queued jobs."""
        self._holding = True

    def release(self):
        with self.lock:
            self._holding = False
            self._dispatch()

    def cap(self, limit):
        """Refuse submissions that would make more than ``limit`` live jobs. None lifts the cap."""
        self._cap = limit

    def requeue(self, job_id):
        """Stop the job and run it again under the same id. `hold` first to see it queued."""
        with self.lock:
            job = self.jobs[str(job_id)]
            if job.state == "running":
                job.cause = job.cause or "requeue"
            else:
                self._reset(job)
                self._dispatch()

    def forget(self):
        """Make the jobs that have ended unknown to status queries. They stay in ``jobs``."""
        with self.lock:
            for job in self.jobs.values():
                job.forgotten = job.state == "ended"

    def force_state(self, job_id, state):
        """Report ``state``, in the service's own terms, whatever the job does. None undoes it."""
        self.jobs[str(job_id)].forced_state = state

    def kill(self, job_id):
        """Kill a job as an administrator would, and wait until it has ended."""
        job = self.jobs[str(job_id)]
        self._stop(job, "killed")
        self.wait_until(lambda: job.state == "ended")

    def arm(self, fault, times=1):
        """Make the next ``times`` calls that can meet ``fault`` meet it; with None, all until `lift`."""
        if fault not in self.FAULTS:
            raise ValueError(f"Unknown fault {fault!r}. Choose from: {', '.join(sorted(self.FAULTS))}.")
        with self.lock:
            self._faults[fault] = float("inf") if times is None else times

    def lift(self, *faults):
        """Disarm these faults, or all of them."""
        with self.lock:
            for fault in faults or list(self._faults):
                self._faults.pop(fault, None)

    def deliver_late(self):
        """Let the submissions that met the ``late`` fault arrive, and return how many there were."""
        with self.lock:
            late, self._late = self._late, []
            for accept in late:
                accept()
            return len(late)

    def _open(self):
        raise NotImplementedError

    def _finish(self, job):
        """Called after each run, before the job shows as ended."""

    def _may_start(self, job):
        return not job.held

    def _meets(self, fault):
        if self._faults.get(fault, 0) <= 0:
            return False
        self._faults[fault] -= 1
        return True

    def _has_room(self, count=1):
        return self._cap is None or len(self.live_jobs()) + count <= self._cap

    def _submit(self, accept):
        """Call ``accept`` now, later or never, as the faults say. True if the client gets its reply."""
        if self._meets("lost_request"):
            return False
        if self._meets("late"):
            self._late.append(accept)
            return False
        accept()
        return not self._meets("lost_reply")

    def _enqueue(self, *jobs):
        self._submissions.append(jobs[0].request)
        self.jobs.update((job.id, job) for job in jobs)
        self._dispatch()

    def _stop(self, job, cause):
        with self.lock:
            if job.state == "queued":
                job.state, job.cause, job.ended_at = "ended", cause, time.time()
            elif job.state == "running" and job.cause in (None, "requeue"):
                job.cause = cause

    def _reset(self, job):
        job.state, job.forgotten = "queued", False
        job.cause = job.exit_code = job.started_at = job.ended_at = None

    def _dispatch(self):
        if self._holding or self._closing:
            return
        free = self.slots - sum(job.state == "running" for job in self.jobs.values())
        for job in self.jobs.values():
            if free <= 0:
                break
            if job.state == "queued" and self._may_start(job):
                job.state, job.started_at = "running", time.time()
                job.runs += 1
                free -= 1
                threading.Thread(target=self._run, args=(job,), daemon=True).start()

    def _run(self, job):
        try:
            job.exit_code = self._execute(job)
            self._finish(job)
        except OSError as error:  # such as a folder that a test has deleted
            job.notes["error"] = error
            job.exit_code = 127 if job.exit_code is None else job.exit_code
        except Exception as error:
            self._crashes.append(error)
        with self.lock:
            job.state, job.ended_at, job.shepherd = "ended", time.time(), None
            if job.cause == "requeue":
                self._reset(job)
            self._dispatch()

    def _execute(self, job):
        with contextlib.ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            # The shell opens the files, so that they belong to the job's user.
            redirect = 'exec <"$1" >>"$2" 2>>"$3"; shift 3; exec "$@"'
            files = [job.stdin or os.devnull, job.stdout or os.devnull]
            files.append(job.stderr or files[1])
            command = ["/bin/sh", "-c", redirect, "sh", *files, *job.argv]
            shepherd = subprocess.Popen(
                [LIGHT_PYTHON, "-ISc", _SHEPHERD, str(theirs.fileno()), *command],
                cwd=job.cwd,
                env=job.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                user=None if job.uid == os.getuid() else job.uid,
            )
            theirs.close()
            job.shepherd = psutil.Process(shepherd.pid)
            status = self._supervise(job, ours)
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    shepherd.wait(0.02)
                    break
                job.send_signal(signal.SIGKILL)
        code = os.waitstatus_to_exitcode(int(status or signal.SIGKILL))
        return code if code >= 0 else 128 - code

    def _supervise(self, job, report):
        report.settimeout(0.1)
        started, warned = time.monotonic(), None
        while True:
            with contextlib.suppress(TimeoutError):
                return report.recv(32)
            now = time.monotonic()
            if job.time_limit and now - started > job.time_limit:
                self._stop(job, "timeout")
            if job.memory_limit and job.resident_bytes() > job.memory_limit:
                self._stop(job, "memory")
            if self._closing or job.notes.get("force") or (warned and now - warned > self.kill_grace):
                job.send_signal(signal.SIGKILL)
            elif job.cause and not warned:
                warned = now
                job.send_signal(self.limit_signal if job.cause == "timeout" else signal.SIGTERM)
                job.send_signal(signal.SIGCONT)

    def _stop_everything(self):
        with self.lock:
            self._closing = True
            for job in self.live_jobs():
                self._stop(job, "killed")
        self.wait_until_idle()

    def _serve(self, server):
        server.daemon_threads = True
        server.socket.listen(256)

        def record_crash(*_):
            if not isinstance(error := sys.exception(), ConnectionError):
                self._crashes.append(error)

        server.handle_error = record_crash
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._cleanup.callback(server.server_close)
        self._cleanup.callback(server.shutdown)

    def _serve_json(self, answer):
        """Answer one JSON request a connection with ``answer(request, uid)``. Returns the socket's path."""
        lock = self.lock

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                peer = self.request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if (line := self.rfile.readline()).endswith(b"\n"):
                    with lock:
                        reply = answer(json.loads(line), struct.unpack("3i", peer)[1])
                    self.wfile.write(json.dumps(reply).encode())

        path = self.folder / "socket"
        self._serve(socketserver.ThreadingUnixStreamServer(str(path), Handler))
        # Only root can run a job as the user who sent it.
        path.chmod(0o666 if os.getuid() == 0 else 0o600)
        return path
