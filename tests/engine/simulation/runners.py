"""An allocation and its runners, which take jobs from queues by the rules of `remote/runner`."""

import math
from collections import deque
from dataclasses import dataclass, field

from airflow_hpc_provider._core.model.slots import Slots
from tests.engine.simulation.clock import now


class Queue:
    """A folder of `packs/queues`. `work` has an attempt for each slot."""

    def __init__(self, token, plan, work):
        self.token, self.plan, self.work = token, plan, work
        self.slots = sorted(Slots.of_ranges(plan.slots))
        self.claimed, self.marked = set(), set()


@dataclass
class Events:
    """One runner's file. Others see it as far as it was synced, and the login node may see that late."""

    text: bytes = b""
    synced: int = 0
    shown: int = 0
    stale_until: float = 0
    #: For each job's end: how long the file was then, and the run.
    ends: list = field(default_factory=list)

    def read(self):
        self.shown = self.shown if now() < self.stale_until else self.synced
        return self.text[: self.shown]


@dataclass
class Packs:
    """A stage's `packs` folder. A queue that has been declared void is None."""

    queues: dict = field(default_factory=dict)
    runs: dict = field(default_factory=dict)
    dismissed: set = field(default_factory=set)
    runners: list = field(default_factory=list)

    def completed(self):
        files = (file for run in self.runs.values() for file in run.values())
        ends = (run for file in files for at, run in file.ends if at <= file.synced)
        return {(run.work.token, run.work.slot) for run in ends if run.state == "completed"}


class Allocation:
    def __init__(self, cluster, packs, slot, settings):
        self.cluster, self.packs, self.slot, self.settings = cluster, packs, slot, settings
        self._busy_at = None
        self.walltime, self._runners = settings["walltime"], []

    def start(self, node, is_bad):
        if self.slot in self.packs.runs:
            self.packs.runs[self.slot]["again"] = Events(b"again\nbye\n", 10)
            for runner in self._runners:
                runner.is_gone = True
        elif self.cluster.dice.strikes("runner cannot start", 0.3 if is_bad else 0.03):
            self.packs.runs[self.slot] = {}
        else:
            self._runners = [_Runner(self, node + "b" * at, is_bad and not at) for at in range(self.settings["nodes"])]
            self.packs.runners += self._runners
            self.packs.runs[self.slot] = {str(node): each.events for node, each in enumerate(self._runners)}

    def step(self):
        runners = [each for each in self._runners if not each.is_gone]
        if runners and self.cluster.dice.strikes("runner killed", 0.003):
            self.cluster.dice.choice(runners).die(with_node=False)
        # The nodes end together, and not before a turn in which all were idle.
        busy = [each.step() for each in runners if not each.is_gone]
        self._busy_at = now() if any(busy) or self._busy_at is None else self._busy_at
        waits = now() < self._busy_at + self.settings["idle"] and self.slot not in self.packs.dismissed
        if any(busy) or (waits and any(not each.told and not each.is_gone for each in runners)):
            return None
        for each in runners:
            each.leave()
        if any(each.told for each in self._runners):
            return "cancelled", 143
        return ("completed", 0) if self._runners and not any(e.died for e in self._runners) else ("exit_code", 1)

    def terminate(self):
        for each in self._runners:
            each.told = True

    def lose_node(self):
        for each in self._runners:
            each.die(with_node=True)

    def runs(self):
        return [run for each in self._runners for run in each.started]


class _Runner:
    def __init__(self, allocation, host, is_bad):
        self._packs, self._settings = allocation.packs, allocation.settings
        self._dice, self._truth = allocation.cluster.dice, allocation.cluster.truth
        self._deadline = now() + (allocation.walltime or math.inf)
        self.events, self.started = Events(), []
        self.told = self.died = self.is_gone = False
        self._running, self._held, self._ended = {}, {}, 0
        #: The others take one that has died for alive until its events are a minute old.
        self.host, self.seems_alive_until, self._is_bad = host, math.inf, is_bad
        self._tell("on", host)

    def step(self):
        """False if it had nothing to do."""
        self.events.synced, was_idle = len(self.events.text), not self._running
        if self._dice.strikes("slow file", 0.005):
            self.events.read()
            self.events.stale_until = now() + self._dice.uniform(0, 40)
        for run, queue in list(self._running.items()):
            if now() >= run.until:
                self._end(run)
            elif run.work.slot in queue.marked:
                self._truth.asked_to_stop(run)
                self._end(run, "cancelled", "cancelled")
            elif self.told:
                self._end(run, "cancelled", "cut")
        queues = sorted(filter(None, self._packs.queues.values()), key=lambda queue: queue.plan.at)
        for queue in queues:
            if queue.token in self._held or not self._leaves_to_others(queue.plan.avoid):
                self._fill(queue)
        return not self.is_gone and (bool(self._running) or not was_idle)

    def leave(self):
        if not self.is_gone:
            self._tell("bye")
            self.seems_alive_until = 0
            self.events.synced, self.is_gone = len(self.events.text), True

    def die(self, *, with_node):
        events = self.events
        if self.is_gone:
            return
        for run in self._running:
            self._truth.end(run, "node_failure")
        for run in self.started if self._settings["returned"] else ():
            # All that it would have sent back is gone.
            run.obscured = True
        if with_node:
            for at, run in events.ends:
                run.obscured |= at > events.synced
            events.text, events.ends = events.text[: events.synced], [e for e in events.ends if e[0] <= events.synced]
        events.synced, self.died, self.is_gone = len(events.text), True, True
        self.seems_alive_until = now() + 60

    def _leaves_to_others(self, avoid):
        others = (each.host for each in self._packs.runners if now() < each.seems_alive_until)
        return self.host in avoid and any(host not in avoid for host in others)

    def _room(self, plan):
        if self.told or self.is_gone or (self._ended and now() + plan.walltime > self._deadline):
            return 0
        cpus = self._settings["cpus"] - sum(queue.plan.cpus for queue in self._running.values())
        return min(self._settings["lanes"] - len(self._running), cpus // plan.cpus)

    def _fill(self, queue):
        held = self._held.setdefault(queue.token, deque())
        while (room := self._room(queue.plan)) > 0 and (held or self._claim(queue, held, room)):
            if (slot := held.popleft()) in queue.marked:
                self._tell("end", queue.token, slot, "cancelled")
            else:
                self._tell("start", queue.token, slot, f"{now():.3f}")
                self.started.append(self._truth.start(queue.work[slot], self.host, on_bad_node=self._is_bad))
                self._running[self.started[-1]] = queue

    def _claim(self, queue, held, room):
        if len(queue.claimed) == len(queue.slots) or len(queue.marked) >= len(queue.slots):
            return False
        free = [slot for slot in queue.slots if slot not in queue.claimed]
        if parents := queue.plan.parents:
            completed = self._packs.completed() | {
                (run.work.token, run.work.slot) for _, run in self.events.ends if run.state == "completed"
            }
            slots = [slot for slot in free if completed.issuperset(parents[slot])][:room]
        else:
            slots = free[: room + (self._dice.randrange(3) if self._ended else 0)]
        queue.claimed.update(slots)
        if slots and self._dice.strikes("runner killed as it claims", 0.01):
            self.die(with_node=False)
        elif slots:
            self._tell("claim", queue.token, *slots)
            self.events.synced = len(self.events.text)
            held.extend(slots)
        return bool(held)

    def _end(self, run, state=None, word=None):
        self._truth.end(run, state)
        del self._running[run]
        self._ended += 1
        # Whatever ends after the allocation's signal may have ended because of it.
        run.obscured |= self.told
        word = word or ("cut" if self.told else run.state)
        self._tell("end", run.work.token, run.work.slot, word, run.code, now(), now(), 0)
        if word != "cut":
            self.events.ends.append((len(self.events.text), run))

    def _tell(self, *words):
        self.events.text += " ".join(map(str, words)).encode() + b"\n"
