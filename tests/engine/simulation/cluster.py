"""A batch scheduler's queue, and on its nodes the rules of `remote/wrapper.sh`."""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.verdict import Evidence, verdict
from tests.engine.simulation.clock import now


class Terms(NamedTuple):
    """What a submission asks for each of its jobs."""

    stage: str
    cores: int
    walltime: int
    nodes: list


@dataclass(eq=False)
class Element:
    """A job, or one element of an array. Its payload is a `Plain` job or an `Allocation`."""

    id: str
    token: str
    slot: int
    payload: object
    terms: "Terms"
    #: The token and the number of each element that it waits for.
    parents: list = field(default_factory=list)
    state: str = "queued"
    node: str | None = None
    unmet: bool = False
    restarts: int = 0
    not_before: float = 0
    #: Once it has been told to end: why, and when the signal arrives.
    stopping: str | None = None
    signal_at: float = 0
    ended_at: float = 0
    record: Record | None = None
    record_shows_at: float = 0

    @property
    def is_live(self):
        return self.state in ("queued", "running")


class Plain:
    walltime = 0

    def __init__(self, truth, work):
        self._truth, self._work, self.run = truth, work, None

    def start(self, node, is_bad):
        self.run = self._truth.start(self._work, node, on_bad_node=is_bad)

    def step(self):
        """Its outcome and exit code, once it has ended."""
        if now() >= self.run.until:
            self._truth.end(self.run)
        return None if self.run.state == "running" else (self.run.state, self.run.code)

    def terminate(self):
        self._truth.end(self.run, "cancelled")

    def lose_node(self):
        self._truth.end(self.run, "node_failure")

    def runs(self):
        return [self.run] if self.run else []


class Cluster:
    def __init__(self, dice, truth, size):
        self.dice, self.truth = dice, truth
        self.cap = dice.choice([None, None, None, 3 + size // 4, 8 + size // 2])
        self.batch_limit = dice.choice([4 + size // 4, 1000])
        self.forbids_updates = dice.random() < 0.2
        #: For how long it knows a job that has ended.
        self.memory = dice.choice([30, 1e9])
        self.nodes = ["n0"]
        #: Most of what runs there fails.
        self.bad_node = None
        self.down_until = 0
        self.live, self.arrays, self.throttles, self.late = [], {}, {}, []
        #: In the stage folders: who has each token, and the jobs whose cancel is written down.
        self.owners, self.cancelled = {}, set()
        self._ids = map(str, itertools.count(1))

    def accept(self, token, payloads, parents, throttle, terms):
        id_ = next(self._ids)
        self.throttles[id_] = throttle
        self.arrays[id_] = [
            Element(id_, token, slot, payload, terms, parents(number))
            for number, (slot, payload) in enumerate(payloads, 1)
        ]
        self.truth.asked[terms.stage] += len(payloads) * terms.cores * terms.walltime
        self.live += self.arrays[id_]
        self.dice.info("job %s is queued: %s %s", id_, token, [slot for slot, _ in payloads])
        return id_

    def owns(self, element):
        return self.owners.setdefault(element.token, element.id) == element.id

    def sight(self, each):
        if each.is_live:
            return Observation(each.state)
        said = (
            Observation(each.state, unmet=each.unmet, nodes=each.node) if now() < each.ended_at + self.memory else None
        )
        record = each.record if now() >= each.record_shows_at else None
        return verdict(Evidence(said, record, each.restarts if said else 0))

    def stop(self, each, why):
        if each.state == "queued":
            self._leave(each, why)
        elif each.is_live and each.stopping in (None, "requeued"):
            each.stopping, each.signal_at = why, now() + self.dice.choice([0, 2, 25]) * self.dice.random()

    async def live_on(self):
        while True:
            await asyncio.sleep(1)
            if self.dice.strikes("cluster out of reach", 0.002):
                self.down_until = now() + self.dice.uniform(5, 200)
            for arrival in [each for each in self.late if each[0] <= now()]:
                self.late.remove(arrival)
                self.accept(*arrival[1:])
            for each in list(self.live):
                (self._schedule if each.state == "queued" else self._run)(each)

    def _schedule(self, each):
        if self.dice.random() < 0.6 or now() < each.not_before:
            return
        parents = [self.arrays[self.owners[token]][number - 1] for token, number in each.parents]
        limit = self.throttles[each.id]
        if any(parent.is_live for parent in parents) or (
            limit is not None and sum(other.state == "running" for other in self.arrays[each.id]) >= limit
        ):
            return
        unmet = any(parent.state != "completed" for parent in parents)
        if unmet and self.dice.random() < 0.5:
            each.unmet = True
            self._leave(each, "cancelled")
        elif not self.owns(each):
            self._leave(each, "completed")
        elif (each.token, each.slot) in self.cancelled:
            self._leave(each, "exit_code")
        elif unmet:
            self._leave(each, "exit_code", 1, early=True)
        else:
            each.state, each.record, each.not_before = "running", None, now()
            each.node = each.terms.nodes[(int(each.id) + each.slot) % len(each.terms.nodes)]
            each.payload.start(each.node, each.node == self.bad_node)

    def _run(self, each):
        dice, payload = self.dice, each.payload
        if dice.strikes("node lost", 0.004):
            payload.lose_node()
            each.stopping = each.stopping or dice.choice(["node_failure", "requeued"])
            return self._finish(each, None)
        if not each.stopping:
            if payload.walltime and now() > each.not_before + payload.walltime:
                self.stop(each, "timeout")
            elif dice.strikes("job preempted", 0.004):
                self.stop(each, dice.choice(["preempted", "requeued"]))
        elif now() >= each.signal_at:
            payload.terminate()
        if ending := payload.step():
            self._finish(each, ending)
        return None

    def _finish(self, each, ending):
        why, each.stopping = each.stopping, None
        outcome, code = ending or (None, None)
        if why and isinstance(each.payload, Plain):
            each.payload.run.obscured = True
        if why == "requeued":
            self.dice.info("job %s is requeued", each.id)
            for run in each.payload.runs():
                run.requeued |= run.obscured or run.state in ("cancelled", "node_failure")
            each.state, each.restarts = "queued", each.restarts + 1
            each.not_before = now() + self.dice.choice([0, 30])
        else:
            recorded = outcome not in (None, "out_of_memory")
            # What a job takes to die after its walltime is the scheduler's grace, and no part of a budget.
            self.truth.spend(each.terms.stage, each.terms.cores * min(now() - each.not_before, each.terms.walltime))
            self._leave(each, why or outcome.replace("stalled", "exit_code"), code if recorded else None, own=outcome)

    def _leave(self, each, state, code=None, *, own=None, early=False):
        """`own` is the outcome as the job itself saw it."""
        self.live.remove(each)
        each.state, each.ended_at = state, now()
        self.dice.info("job %s, slot %d, leaves the queue: %s", each.id, each.slot, state)
        if code is not None:
            began, term = each.not_before if own else now(), own in ("cancelled", "stalled")
            facts = {"early": early, "stalled": own == "stalled", "nodes": each.node}
            each.record = Record(code, term, False, False, each.restarts, 1, (), began, now(), 0, **facts)
            each.record_shows_at = now() + (self.dice.uniform(0, 40) if self.dice.strikes("slow file", 0.03) else 0)
