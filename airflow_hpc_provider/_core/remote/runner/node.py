"""Keeps one node full of jobs, for as long as any is ready."""

import collections
import contextlib
import functools
import glob
import itertools
import os
import resource
import selectors
import signal
import tempfile
import time
from typing import Any, Dict, FrozenSet, List, Optional, Set, Tuple

from . import limits, processes
from .chores import Chores
from .folders import SpareFolders
from .jobs import HERE, Job, exported
from .journal import Journal, Others
from .launchers import Launchers
from .loans import LOAN_EVERY, Loan, Loans
from .queues import Queue
from .shares import Pool, Share
from .streams import Stream
from .warm import WarmCalls

LOOK_EVERY, WATCH_EVERY = 1, 0.25
FAILURES_WITH_FILES = 50
# LSF sends it to all of a job's processes at its time limit.
ENDS_BY_USR2 = [signal.SIGUSR2] if "LSB_JOBID" in os.environ else []
STOP_CODES = [128 + number for number in (signal.SIGTERM, signal.SIGKILL, *ENDS_BY_USR2)]

Attempt = Tuple[str, int]


class Node:
    def __init__(self, root: str, run: str, name: str, settings: Dict[str, Any]) -> None:
        self._root, self._run, self._settings = root, run, settings
        self._deadline = settings["began"] + (settings["walltime"] or float("inf"))
        self._pool = Pool(settings, os.environ)
        self._lanes = list(range(settings["lanes"]))
        self._scratch = tempfile.mkdtemp(prefix="airflow-hpc-")
        #: Once that has been removed, the jobs are left to another allocation.
        self._has_scratch = True
        self._folders = SpareFolders(self._scratch)
        self._sessions = processes.guard(len(self._lanes), self._scratch)
        self._chores = Chores()
        self._journal = Journal("%s/%s" % (run, name), settings["returned"] and "%s/%s" % (root, settings["returned"]))
        self._journal.tell(["on", HERE])
        self._others = Others(os.path.dirname(run), self._journal.path)
        self._busy_mark, self._is_busy = "%s/%s.busy" % (run, name), False
        self._known: Set[str] = set()
        self._queues: List[Queue] = []
        #: Those whose jobs are to stay off this node, by all the nodes that they avoid.
        self._left_to_others: Dict[FrozenSet[str], List[Queue]] = collections.defaultdict(list)
        self._running: Set[Job] = set()
        self._children_by_pid: Dict[int, Job] = {}
        self._exited: List[Job] = []
        self._unjudged: List[Job] = []
        #: A job counts as running until it is judged, so the start of the one in its place is told only then.
        self._untold: List[Job] = []
        self._completed: Dict[str, Set[int]] = collections.defaultdict(set)
        self._children: Dict[Attempt, List[Tuple[Queue, int, Set[Attempt]]]] = collections.defaultdict(list)
        self._selector = selectors.DefaultSelector()
        self._number, self._launchers = int(name), Launchers(settings, self._scratch, "%s/%s" % (run, name))
        self._loans = Loans(run, self._number, settings["nodes"], self._pool)
        home = "%s/packs/warm-%s-%s" % (root, os.path.basename(run), name)
        self._warm = WarmCalls(
            self._selector, self._scratch + "/warm", home, self._note_call, self._note_exit, self._launch
        )
        self._told_at, self._ended, self._failures = 0.0, 0, 0
        self._look_at = self._watch_at = 0.0
        self._busy_at = time.time()
        #: It has cut a job off ahead of the allocation's time limit, which only the scheduler can give as the reason.
        self._awaits_limit = False

    def serve(self) -> None:
        self._listen()
        for folder in ("/jobs", "/reports"):
            os.makedirs(self._root + folder, exist_ok=True)
        while True:
            was_idle = not self._running and not self._unjudged
            has_room = self._lanes and self._settings.get("idle") and not any(each.has_work for each in self._queues)
            if was_idle or time.time() >= self._look_at - (LOOK_EVERY - WATCH_EVERY if has_room else 0):
                self._look()
            self._use_loan()
            for queue in self._queues:
                self._fill(queue)
            is_busy = bool(self._running or self._exited or self._unjudged or self._loans.open) or any(
                map(self._could_start, self._queues)
            )
            is_busy = is_busy or (self._awaits_limit and not self._told_at)
            if self._others_are_busy(is_busy) or is_busy:
                self._busy_at = time.time()
            elif was_idle and not self._waits():
                break
            self._journal.sync()
            pause = WATCH_EVERY if self._running or self._unjudged or was_idle else 0.0
            pause = 0 if self._exited else min(pause, LOAN_EVERY) if self._loans.open else pause
            self._wait(min([pause] + [job.judge_at - time.time() for job in self._unjudged]))
            self._reap()
            if time.time() >= self._watch_at:
                self._watch()
        self._loans.close()
        self._warm.close()
        self._chores.finish()
        self._journal.close(self._root)

    def _waits(self) -> bool:
        """For jobs that a worker may yet queue. Not if some are there already, which need another allocation."""
        if self._loans.may_be_asked and not self._told_at:
            return True
        if self._told_at or not self._has_scratch or any(queue.has_work for queue in self._queues):
            return False
        return time.time() < self._busy_at + self._settings.get("idle", 0) and not os.path.exists(
            self._run + ".dismissed"
        )

    def _listen(self) -> None:
        def on_term(*_: object) -> None:
            self._told_at = self._told_at or time.time()

        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        self._selector.register(reader, selectors.EVENT_READ, lambda: os.read(reader, 4096))
        for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU, *ENDS_BY_USR2):
            signal.signal(number, on_term)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4 * len(self._lanes) + 256, hard)), hard))

    def _look(self) -> None:
        """At what the worker and the other runners have done."""
        self._look_at, folder = time.time() + LOOK_EVERY, self._root + "/packs/queues"
        self._journal.sync(now=bool(self._children))
        for token in set(os.listdir(folder)) - self._known:
            self._known.add(token)
            if "." not in token and not os.path.exists("%s/%s/void" % (folder, token)):
                queue = Queue(self._root, "%s/%s" % (folder, token))
                if HERE in queue.plan["avoid"] and queue.plan["nodes"] == 1:
                    self._left_to_others[frozenset(queue.plan["avoid"])].append(queue)
                else:
                    self._join(queue)
        for avoided in [each for each in self._left_to_others if not self._has_runner_outside(each)]:
            for queue in self._left_to_others.pop(avoided):
                self._join(queue)
        for attempt in self._others.completed() if self._children else ():
            self._note_completed(attempt)
        active = {job.queue for job in self._running}
        self._queues = [each for each in self._queues if each.has_work or each in active or each.plan["parents"]]
        self._queues.sort(key=lambda queue: queue.plan["at"])
        for queue in self._queues:
            if queue.held or queue in active:
                queue.read_marks()
        for job in self._running:
            if job.slot in job.queue.cancelled:
                job.stop("cancelled")

    def _has_runner_outside(self, nodes: FrozenSet[str]) -> bool:
        """One that is at work, or one of this allocation's that has yet to start."""
        coming = (
            name
            for number, name in enumerate(self._launchers.names)
            if not os.path.exists("%s/%d.events" % (self._run, number))
        )
        return any(name not in nodes for name in itertools.chain(coming, self._others.hosts()))

    def _join(self, queue: Queue) -> None:
        if queue.plan["nodes"] > 1 and not self._loans.leads(queue.plan["nodes"]):
            return
        self._queues.append(queue)
        for slot, parents in queue.plan["parents"].items():
            awaited = {(token, parent) for token, parent in parents if parent not in self._completed[token]}
            for parent in awaited:
                self._children[parent].append((queue, int(slot), awaited))
            if not awaited:
                queue.ready.append(int(slot))

    def _note_completed(self, attempt: Attempt) -> None:
        self._completed[attempt[0]].add(attempt[1])
        for queue, slot, awaited in self._children.pop(attempt, ()):
            awaited.discard(attempt)
            if not awaited:
                queue.ready.append(slot)

    def _others_are_busy(self, is_busy: bool) -> bool:
        """An allocation's nodes end together, since one job's end may make others ready."""
        if self._settings["nodes"] == 1:
            return False
        if is_busy != self._is_busy:
            (os.mkdir if is_busy else os.rmdir)(self._busy_mark)
            self._is_busy = is_busy
        return not is_busy and not self._told_at and bool(glob.glob(glob.escape(self._run) + "/*.busy"))

    def _room(self, queue: Queue) -> int:
        """How many of its jobs could start now."""
        plan, now = queue.plan, time.time()
        if self._told_at or self._loans.is_asked or (self._ended and now + plan["walltime"] > self._deadline):
            return 0
        if (queue.margin and now > self._deadline - queue.margin) or not self._lanes or not self._has_scratch:
            return 0
        # The allocation may be ending, and would take a new job with it.
        if any(job.code in STOP_CODES for job in self._unjudged):
            return 0
        if plan["nodes"] > 1 and not self._loans.can_lead(plan["nodes"]):
            return 0
        return self._pool.room(queue.need, len(self._lanes) - bool(self._loans.open))

    def _could_start(self, queue: Queue) -> bool:
        return queue.has_work and self._room(queue) > 0

    def _fill(self, queue: Queue) -> None:
        while self._could_start(queue):
            if queue.plan["nodes"] > 1:
                self._loans.begin(queue)
                return
            slot = self._next(queue)
            if slot is None:
                return
            share = self._pool.take(queue.need)
            self._start(queue, slot, share, {self._number: self._pool.gpu_variables(share)})

    def _next(self, queue: Queue) -> Optional[int]:
        while queue.has_work:
            if not queue.held:
                room = self._room(queue) if queue.plan["nodes"] == 1 else 1
                queue.claim(room, room + len(self._running), self._journal)
            if not queue.held:
                break
            slot = queue.held.popleft()
            if slot not in queue.cancelled:
                return slot
            self._journal.tell(["end", queue.token, slot, "cancelled"])
        return None

    def _use_loan(self) -> None:
        """A job is claimed only once it has all its nodes, which may take long."""
        loan = self._loans.exchange()
        if loan or (self._loans.open and (self._told_at or not self._loans.open.queue.has_work)):
            slot = self._next(loan.queue) if loan and not self._told_at else None
            if loan and slot is not None:
                self._start(loan.queue, slot, loan.share, loan.gpus, loan)
            else:
                self._loans.give_back(loan or self._loans.open)  # type: ignore[arg-type]

    def _start(
        self, queue: Queue, slot: int, share: Share, gpus: Dict[int, Dict[str, str]], loan: Optional[Loan] = None
    ) -> None:
        if repr(gpus) not in queue.exports:
            queue.exports[repr(gpus)] = exported(self._launchers.variables(queue.plan, gpus))
        job = Job(self._root, queue, slot, self._folders.take(), self._lanes.pop(), share, queue.exports[repr(gpus)])
        job.loan = loan
        if loan:
            job.nodes = str(self._launchers.variables(queue.plan, gpus).get("SLURM_JOB_NODELIST", job.nodes))
        self._running.add(job)
        self._untold.append(job)
        self._tell_starts()
        job.open()
        for stream in job.streams:
            self._selector.register(stream.pipe, selectors.EVENT_READ, functools.partial(self._pull, stream))
        self._launch(job, may_be_warm=True)

    def _launch(self, job: Job, may_be_warm: bool = False) -> None:
        try:
            job.make_folders()
            if not (may_be_warm and self._warm.offer(job)):
                job.start()
                self._note_child(job)
        except OSError as error:
            job.streams[1].say("the job could not be started: %s" % error)
            self._note_exit(job, 1 << 8, 0)

    def _note_child(self, job: Job) -> None:
        self._children_by_pid[job.session], self._sessions[job.lane] = job, job.session

    def _note_call(self, job: Job, pid: int) -> None:
        job.session = self._sessions[job.lane] = pid
        if job.stopped_for:
            processes.send([pid], signal.SIGKILL)

    def _note_exit(self, job: Job, status: int, cpu_seconds: float) -> None:
        job.exited(status, cpu_seconds)
        if job.is_finishing:
            self._note_child(job)
        else:
            self._release(job)
            self._exited.append(job)

    def _tell_starts(self) -> None:
        while len(self._untold) > len(self._unjudged):
            self._tell_start(self._untold[0])

    def _tell_start(self, job: Job) -> None:
        self._untold.remove(job)
        self._journal.tell(["start", job.queue.token, job.slot, "%.3f" % job.started_at])

    def _wait(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            # An earlier one may have closed it.
            if self._selector.get_map().get(key.fd) is key:
                key.data()

    def _pull(self, stream: Stream) -> None:
        if not stream.pull():
            self._selector.unregister(stream.pipe)

    def _reap(self) -> None:
        while True:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if not pid:
                break
            if pid in self._children_by_pid:
                self._note_exit(self._children_by_pid.pop(pid), status, usage.ru_utime + usage.ru_stime)
        exited, self._exited = self._exited, []
        self._has_scratch = os.path.isdir(self._scratch)
        # A cancel is noted before any signal is sent, so it shows here if it may have ended a job's program.
        for queue in {job.queue for job in exited}:
            queue.read_marks()
        for job in exited:
            if job.slot in job.queue.cancelled:
                job.stopped_for = job.stopped_for or "cancelled"
        self._unjudged += exited
        for job in [job for job in self._unjudged if self._told_at or time.time() >= job.judge_at]:
            self._unjudged.remove(job)
            self._record(job)
        self._tell_starts()

    def _release(self, job: Job) -> None:
        job.close_writers()
        for stream in job.streams:
            if stream.pipe in self._selector.get_map():
                self._selector.unregister(stream.pipe)
                # A process that has left the job's group may never stop writing.
                with contextlib.suppress(BlockingIOError):
                    all(stream.pull() for _ in range(32))
            os.close(stream.pipe)
        if job.loan:
            self._loans.give_back(job.loan)
        else:
            self._pool.give(job.share)
        self._running.remove(job)
        self._sessions[job.lane] = 0
        self._lanes.append(job.lane)
        self._ended += 1
        job.queue.took(job.ended_at - job.started_at)

    def _record(self, job: Job) -> None:
        if job in self._untold:
            self._tell_start(job)
        if 0 < self._told_at <= job.judge_at and not job.stopped_for:
            job.stopped_for = "cut"
        if job.died_of_warning and not job.stopped_for:
            job.stopped_for = "timeout"
        if job.record(self._journal, self._failures < FAILURES_WITH_FILES, self._chores.add) == "completed":
            self._note_completed((job.queue.token, job.slot))
        else:
            self._failures += 1
        self._folders.give_back(job.scratch, self._chores.add)

    def _watch(self) -> None:
        now = time.time()
        jobs = [job for job in self._running if now > job.started_at + WATCH_EVERY / 2 and not job.is_finishing]
        found = processes.by_session() if jobs else {}
        # A session of 0 is that of the kernel's own threads.
        own = {job: found[job.session] if job.session else [] for job in jobs}
        for job in jobs:
            job.keep_files()
            self._awaits_limit |= limits.keep_time(job, own[job], self._told_at, self._deadline)
        limits.keep_memory({job: own[job] for job in jobs if not job.stopped_for}, self._settings["memory"])
        self._warm.withdraw_stopped()
        self._watch_at = now + max(WATCH_EVERY, 20 * (time.time() - now))
