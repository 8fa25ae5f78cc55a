"""Keeps a warm process for each kind of function call that comes more than once. See ``warm_calls.py``."""

import array
import collections
import contextlib
import fcntl
import itertools
import json
import os
import selectors
import signal
import socket
import subprocess
from typing import Callable, Deque, Dict, Hashable, List, Optional, Set

from . import processes
from .jobs import Job, payload_words, write_file

# So many wait for more calls. And so many requests are on their way, or both sides could block in sending.
MOST_IDLE, MOST_SENT = 8, 32
MOST_REMEMBERED = 10000
KILLED = signal.SIGKILL.value


class WarmProcess:
    def __init__(self, job: Job, prefix: str, home: str) -> None:
        """It is like ``job``, but has files and a ``home`` of its own."""
        self.link, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.waiting: Deque[Job] = collections.deque()
        self.sent: Deque[Job] = collections.deque()
        self.running: Dict[int, Job] = {}
        self.is_ready = False
        # Above the descriptors that shell scripts use.
        with other, open(fcntl.fcntl(other, fcntl.F_DUPFD, 20), "rb") as theirs:
            own = "export HPC_WARM=%d HPC_ATTEMPT=1 HPC_PARAMS=/dev/null; hpc_warm=1 " % theirs.fileno()
            write_file(prefix + ".spec", job.exports + own + "hpc_token=%s %s" % (job.queue.token, job.warm_spec))
            if "hpc_source=" in job.warm_spec:
                os.makedirs(home, exist_ok=True)
            with open(prefix + ".spec", "rb") as spec:
                self._process = subprocess.Popen(
                    payload_words(prefix, job.queue.revision, home),
                    stdin=spec,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd=job.work if job.has_own_folder else os.path.dirname(prefix),
                    start_new_session=True,
                    pass_fds=[theirs.fileno()],
                )
        self.pid = self._process.pid

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.sent or self.running)

    def send(self) -> None:
        # If it has just died, that shows when its socket is read.
        with contextlib.suppress(OSError):
            while self.is_ready and self.waiting and len(self.sent) < MOST_SENT:
                job = self.waiting[0]
                streams = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", job.writers))]
                self.link.sendmsg([json.dumps(job.request()).encode()], streams)
                self.sent.append(self.waiting.popleft())
                job.close_writers()

    def close(self) -> None:
        self.link.close()
        # The runner reaps all its children itself.
        self._process.returncode = 0


class WarmCalls:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        prefix: str,
        home: str,
        started: Callable[[Job, int], None],
        exited: Callable[[Job, int, float], None],
        start_cold: Callable[[Job], None],
    ) -> None:
        self._selector, self._prefix, self._home = selector, prefix, home
        self._started, self._exited, self._start_cold = started, exited, start_cold
        self._numbers = itertools.count()
        self._seen: Set[int] = set()
        #: By kind of call, the least recently used first. None for one that cannot be warmed.
        self._processes: "collections.OrderedDict[Hashable, Optional[WarmProcess]]" = collections.OrderedDict()

    def offer(self, job: Job) -> bool:
        """Whether it will be started here."""
        if not job.warm_spec:
            return False
        # Secrets are looked up anew for each queue.
        kind = job.warm_spec, job.exports, job.queue.token if "hpc_secrets=" in job.warm_spec else ""
        if kind not in self._processes:
            if hash(kind) not in self._seen:
                self._seen = self._seen if len(self._seen) < MOST_REMEMBERED else set()
                self._seen.add(hash(kind))
                return False
            self._close_idle(MOST_IDLE - 1)
            number = next(self._numbers)
            self._processes[kind] = new = WarmProcess(
                job, "%s-%d" % (self._prefix, number), "%s-%d" % (self._home, number)
            )
            self._selector.register(new.link, selectors.EVENT_READ, lambda: self._hear(kind, new))
        self._processes.move_to_end(kind)
        process = self._processes[kind]
        if process:
            job.write_for_warm_start()
            process.waiting.append(job)
            process.send()
        return bool(process)

    def withdraw_stopped(self) -> None:
        """A job may be cancelled, or run out of time, while ``setup`` hangs."""
        for process in self._live():
            for job in [job for job in process.waiting if job.stopped_for]:
                process.waiting.remove(job)
                self._exited(job, signal.SIGTERM.value, 0.0)

    def close(self) -> None:
        self._close_idle(0)

    def _live(self) -> List[WarmProcess]:
        return list(filter(None, self._processes.values()))

    def _close_idle(self, keep: int) -> None:
        idle = [(kind, each) for kind, each in self._processes.items() if each and each.is_idle]
        for kind, process in idle[: max(len(idle) - keep, 0)]:
            del self._processes[kind]
            self._end(process)

    def _end(self, process: WarmProcess) -> None:
        self._selector.unregister(process.link)
        processes.send([-process.pid], signal.SIGKILL)
        process.close()

    def _hear(self, kind: Hashable, process: WarmProcess) -> None:
        while process.link.fileno() >= 0:
            try:
                words = process.link.recv(256, socket.MSG_DONTWAIT).split()
            except BlockingIOError:
                process.send()
                return
            except OSError:
                words = []
            if not words:
                self._lose(kind, process)
            elif words[0] == b"ready":
                process.is_ready = True
            elif words[0] == b"started":
                job = process.running[int(words[1])] = process.sent.popleft()
                self._started(job, int(words[1]))
            else:
                self._exited(process.running.pop(int(words[1])), int(words[2]), float(words[3]))

    def _lose(self, kind: Hashable, process: WarmProcess) -> None:
        """If it never got ready, each job will meet the reason itself. One that it was sent may have run."""
        self._end(process)
        if process.is_ready:
            del self._processes[kind]
        else:
            self._processes[kind] = None
        for job in (*process.sent, *process.running.values()):
            job.streams[1].say("the process that started this call has been killed")
            job.signal(signal.SIGKILL)
            self._exited(job, KILLED, 0.0)
        for job in process.waiting:
            self._start_cold(job)
