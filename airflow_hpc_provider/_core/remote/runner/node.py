"""Keeps one node full of jobs, for as long as any is ready."""

import collections
import contextlib
import glob
import os
import re
import resource
import selectors
import signal
import tempfile
import time
from typing import Any, Dict, List, Set, Tuple

from . import processes
from .chores import Chores
from .jobs import SIGNAL_LAG, Job
from .journal import Journal, Others
from .queues import Queue

LOOK_EVERY, WATCH_EVERY = 1, 0.25
SHOW_LOGS_AFTER = 5
FAILURES_WITH_FILES = 50
STOP_CODES = (128 + signal.SIGTERM, 128 + signal.SIGKILL)
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")

Attempt = Tuple[str, int]


class Node:
    def __init__(self, root: str, run: str, name: str, settings: Dict[str, Any]) -> None:
        self._root, self._run, self._settings = root, run, settings
        self._deadline = settings["began"] + (settings["walltime"] or float("inf"))
        self._gpu_variables = [key for key in GPU_VARIABLES if os.environ.get(key)] or GPU_VARIABLES[:1]
        given = list(filter(None, os.environ.get(self._gpu_variables[0], "").split(",")))
        self._gpus = (given or list(map(str, range(settings["gpus"]))))[: settings["gpus"]]
        self._cpus, self._memory = settings["cpus"], settings["memory"]
        self._lanes = list(range(settings["lanes"]))
        self._scratch = tempfile.mkdtemp(prefix="airflow-hpc-")
        self._sessions = processes.guard(len(self._lanes), self._scratch)
        self._chores = Chores()
        self._journal = Journal("%s/%s" % (run, name), settings["returned"] and "%s/%s" % (root, settings["returned"]))
        self._others = Others(os.path.dirname(run), self._journal.path)
        self._busy_mark, self._is_busy = "%s/%s.busy" % (run, name), False
        self._known: Set[str] = set()
        self._queues: List[Queue] = []
        self._running: Dict[int, Job] = {}
        self._unjudged: List[Job] = []
        #: A job counts as running until it is judged, so the start of the one in its place is told only then.
        self._untold: List[Job] = []
        self._completed: Dict[str, Set[int]] = collections.defaultdict(set)
        self._children: Dict[Attempt, List[Tuple[Queue, int, Set[Attempt]]]] = collections.defaultdict(list)
        self._selector = selectors.DefaultSelector()
        self._told_at, self._ended, self._failures = 0.0, 0, 0
        self._look_at = self._watch_at = 0.0
        self._busy_at = time.time()
        #: It has cut a job off ahead of the allocation's time limit, which only the scheduler can give as the reason.
        self._awaits_limit = False

    def serve(self) -> None:
        self._listen()
        os.makedirs(self._root + "/jobs", exist_ok=True)
        while True:
            was_idle = not self._running and not self._unjudged
            has_room = self._lanes and self._settings.get("idle") and not any(each.has_work for each in self._queues)
            if was_idle or time.time() >= self._look_at - (LOOK_EVERY - WATCH_EVERY if has_room else 0):
                self._look()
            for queue in self._queues:
                self._fill(queue)
            is_busy = bool(self._running or self._unjudged) or any(map(self._could_start, self._queues))
            is_busy = is_busy or (self._awaits_limit and not self._told_at)
            if self._others_are_busy(is_busy) or is_busy:
                self._busy_at = time.time()
            elif was_idle and not self._waits():
                break
            self._journal.sync()
            pause = WATCH_EVERY if self._running or self._unjudged or was_idle else 0
            self._wait(min([pause] + [job.judge_at - time.time() for job in self._unjudged]))
            self._reap()
            if time.time() >= self._watch_at:
                self._watch()
        self._chores.finish()
        self._journal.close(self._root)

    def _waits(self) -> bool:
        """For jobs that a worker may yet queue. Not if some are there already, which need another allocation."""
        if self._told_at or any(queue.has_work for queue in self._queues):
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
        self._selector.register(reader, selectors.EVENT_READ)
        for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU):
            signal.signal(number, on_term)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4 * len(self._lanes) + 64, hard)), hard))

    def _look(self) -> None:
        """At what the worker and the other runners have done."""
        self._look_at, folder = time.time() + LOOK_EVERY, self._root + "/packs/queues"
        self._journal.sync(now=bool(self._children))
        for token in set(os.listdir(folder)) - self._known:
            self._known.add(token)
            if "." not in token and not os.path.exists("%s/%s/void" % (folder, token)):
                self._join(Queue(self._root, "%s/%s" % (folder, token)))
        for attempt in self._others.completed() if self._children else ():
            self._note_completed(attempt)
        active = {job.queue for job in self._running.values()}
        self._queues = [each for each in self._queues if each.has_work or each in active or each.plan["parents"]]
        self._queues.sort(key=lambda queue: queue.plan["at"])
        for queue in self._queues:
            if queue.held or queue in active:
                queue.read_marks()
        for job in self._running.values():
            if job.slot in job.queue.cancelled:
                job.stop("cancelled")

    def _join(self, queue: Queue) -> None:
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
        plan = queue.plan
        if self._told_at or (self._ended and time.time() + plan["walltime"] > self._deadline):
            return 0
        if queue.margin and time.time() > self._deadline - queue.margin:
            return 0
        # The allocation may be ending, and would take a new job with it.
        if any(job.code in STOP_CODES for job in self._unjudged):
            return 0
        needs = ((self._cpus, plan["cpus"]), (self._memory, plan["memory"]), (len(self._gpus), plan["gpus"]))
        return min([len(self._lanes)] + [int(free // need) for free, need in needs if need])

    def _could_start(self, queue: Queue) -> bool:
        return queue.has_work and self._room(queue) > 0

    def _fill(self, queue: Queue) -> None:
        while self._could_start(queue):
            if not queue.held:
                room = self._room(queue)
                queue.claim(room, room + len(self._running), self._journal)
            if not queue.held:
                return
            slot = queue.held.popleft()
            if slot in queue.cancelled:
                self._journal.tell(["end", queue.token, slot, "cancelled"])
            else:
                self._start(queue, slot)

    def _start(self, queue: Queue, slot: int) -> None:
        plan = queue.plan
        gpus = [self._gpus.pop(0) for _ in range(plan["gpus"])]
        self._cpus, self._memory = self._cpus - plan["cpus"], self._memory - plan["memory"]
        job = Job(self._root, queue, slot, self._scratch, self._lanes.pop(), gpus)
        # Programs go by these, and would each take the whole node.
        variables: Dict[str, object] = {"OMP_NUM_THREADS": plan["cpus"]}
        if "SLURM_CPUS_PER_TASK" in os.environ:
            # Or srun would start as many copies as fit in the allocation.
            variables.update(SLURM_CPUS_PER_TASK=plan["cpus"], SLURM_NTASKS=1)
        if "SLURM_TRES_PER_TASK" in os.environ:
            # srun refuses to start if the two differ.
            share = r"\g<1>%d" % plan["cpus"]
            variables["SLURM_TRES_PER_TASK"] = re.sub(r"\b(cpu[=:])\d+", share, os.environ["SLURM_TRES_PER_TASK"])
        variables.update(dict.fromkeys(self._gpu_variables if self._settings["gpus"] else (), ",".join(gpus)))
        self._untold.append(job)
        self._tell_starts()
        started = job.start(variables)
        for stream in job.streams:
            self._selector.register(stream.pipe, selectors.EVENT_READ, stream)
        if started:
            self._running[job.session], self._sessions[job.lane] = job, job.session
        else:
            self._release(job)
            self._record(job)

    def _tell_starts(self) -> None:
        while len(self._untold) > len(self._unjudged):
            self._tell_start(self._untold[0])

    def _tell_start(self, job: Job) -> None:
        self._untold.remove(job)
        self._journal.tell(["start", job.queue.token, job.slot, "%.3f" % job.started_at])

    def _wait(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                os.read(key.fd, 4096)
            elif not key.data.pull():
                self._selector.unregister(key.fd)

    def _reap(self) -> None:
        exited = []
        while self._running:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if not pid:
                break
            job = self._running.pop(pid, None)
            if job:
                job.exited(status, usage.ru_utime + usage.ru_stime)
            if job and job.is_finishing:
                self._running[job.session], self._sessions[job.lane] = job, job.session
            elif job:
                self._release(job)
                exited.append(job)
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
        for stream in job.streams:
            if stream.pipe in self._selector.get_map():
                self._selector.unregister(stream.pipe)
                # A process that has left the job's group may never stop writing.
                with contextlib.suppress(BlockingIOError):
                    all(stream.pull() for _ in range(32))
            os.close(stream.pipe)
        self._cpus, self._memory = self._cpus + job.queue.plan["cpus"], self._memory + job.queue.plan["memory"]
        self._sessions[job.lane] = 0
        self._lanes.append(job.lane)
        self._gpus += job.gpus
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

    def _watch(self) -> None:
        """Over the jobs' time and memory."""
        now = time.time()
        jobs = [
            job for job in self._running.values() if now > job.started_at + WATCH_EVERY / 2 and not job.is_finishing
        ]
        found = processes.by_session() if jobs else {}
        for job in jobs:
            plan, age = job.queue.plan, now - job.started_at
            if now > job.kill_at:
                job.signal(signal.SIGKILL)
            elif self._told_at:
                # Most schedulers have signalled it themselves.
                if now > self._told_at + SIGNAL_LAG:
                    job.stop("cut")
            elif any(0 < limit < age for limit in (plan["timeout"], plan["walltime"] - job.queue.margin)):
                job.timed_out = job.timed_out or (not job.stopped_for and 0 < plan["timeout"] < age)
                job.stop("timeout")
            elif job.queue.margin and now > self._deadline - job.queue.margin:
                self._awaits_limit = True
                job.stop("cut")
            elif 0 < plan["warn_after"] < age and not job.warned:
                job.warn(found[job.session])
            for stream in job.streams if age > SHOW_LOGS_AFTER else ():
                stream.write_out()
        self._watch_memory({job: found[job.session] for job in jobs if not job.stopped_for})
        self._watch_at = now + max(WATCH_EVERY, 20 * (time.time() - now))

    def _watch_memory(self, jobs: Dict[Job, List[processes.Process]]) -> None:
        """A job that asked for none may use what the others leave, and the largest of those goes first."""
        sizes = {job: sum(each.resident for each in found) for job, found in jobs.items()}
        left = 0.95 * self._settings["memory"] or float("inf")
        for job in sorted(sizes, key=lambda job: (not job.queue.plan["memory"], sizes[job])):
            limit = job.queue.plan["memory"] or left
            size = sizes[job] if sizes[job] <= limit else processes.own_memory(jobs[job])
            job.peak = max(job.peak, size)
            if size > limit:
                job.stop("out_of_memory", at_once=True)
            else:
                left -= size
