"""A cluster and an Airflow in miniature, on a clock that skips ahead, for driving the real engine.

The cluster keeps the truth about every run of every payload, so a test can hold the engine's story against it.
"""

import asyncio
import itertools
import json
import selectors
from dataclasses import dataclass, field
from pathlib import Path

from airflow_hpc_provider._core.engine import handover, try_setup
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.store import load_ledger
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.engine.watcher import Watcher
from airflow_hpc_provider._core.model.answers import Accepted, Full, NotSent, Unknown
from airflow_hpc_provider._core.model.ledger import Ledger, Try
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.base import Staging
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.staging.verdict import Evidence, verdict
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

LIVE = ("queued", "running")


class SkippingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits, and nothing will wake it"
                loop.now += max(timeout, 1e-4)
                return []

        super().__init__(Selector())

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *args):
        future = self.create_future()
        future.set_result(function(*args))
        return future


class Crash(BaseException):
    """The worker's process is gone."""


@dataclass
class Element:
    id: str
    token: str
    stage: str
    slot: int
    name: str
    command: bytes
    attempt: int
    state: str = "queued"
    restarts: int = 0
    ran: bool = False
    stopping: bool = False
    until: float = 0
    ended_at: float = 0
    record: Record | None = None
    record_shows_at: float = 0


@dataclass
class Cluster:
    """Tokens have one owner, as in a stage folder; `guard=False` takes that away."""

    random: object
    throttles: bool
    guard: bool = True
    cap: int | None = None
    forbids_updates: bool = False
    calm: bool = False
    down_until: float = 0
    elements: list = field(default_factory=list)
    owners: dict = field(default_factory=dict)
    limits: dict = field(default_factory=dict)
    late: list = field(default_factory=list)
    violations: list = field(default_factory=list)
    most_running: int = 0
    ids: object = field(default_factory=lambda: map(str, itertools.count(1)))

    def chance(self, probability):
        return not self.calm and self.random.random() < probability

    def live(self):
        return [each for each in self.elements if each.state in LIVE]

    def owns(self, element):
        return self.owners.get(element.token) == element.id or not self.guard

    def accept(self, stage, batch, throttle):
        id_, sub = next(self.ids), batch.submission
        self.limits[id_] = throttle
        self.elements += [
            Element(id_, sub.token, stage, job.slot, job.name, job.definition.text, sub.attempt) for job in batch.jobs
        ]
        return id_

    async def live_on(self):
        while True:
            await asyncio.sleep(2)
            now = asyncio.get_running_loop().time()
            if self.chance(0.01):
                self.down_until = now + self.random.uniform(5, 200)
            for arrival in [each for each in self.late if each[0] <= now]:
                self.late.remove(arrival)
                self.accept(*arrival[1:])
            for each in self.live():
                self._move(each, now)

    def _move(self, each, now):
        if each.state == "queued":
            running = sum(other.id == each.id and other.state == "running" for other in self.elements)
            limit = self.limits[each.id]
            if (limit is None or running < limit) and self.random.random() < 0.4:
                self._start(each, now)
        elif now >= each.until:
            fate = self.random.choices(["completed", "exit_code", "out_of_memory", "node_failure"], [14, 3, 1, 1])[0]
            self._end(each, "cancelled" if each.stopping else fate, now)
        elif self.chance(0.01) and not each.stopping:
            self._end(each, "cancelled", now)
            each.state, each.restarts = "queued", each.restarts + 1

    def _start(self, each, now):
        self.owners.setdefault(each.token, each.id)
        if not self.owns(each):
            each.state, each.ended_at = "completed", now
            return
        others = [other for other in self.elements if other is not each and other.ran and other.name == each.name]
        for other in others:
            same = (other.stage, other.slot) == (each.stage, each.slot)
            if other.state == "running":
                self.violations.append(f"{each.name} runs twice at once")
            elif same and other.attempt == each.attempt:
                self.violations.append(f"attempt {each.attempt} of {each.name} runs twice")
            elif same and other.state == "completed":
                self.violations.append(f"{each.name} had completed, and runs again")
        each.state, each.ran, each.record = "running", True, None
        each.until = now + self.random.uniform(1, 40)
        self.most_running = max(self.most_running, sum(other.state == "running" for other in self.elements))

    def _end(self, each, state, now):
        each.state, each.ended_at = state, now
        if state not in ("node_failure", "out_of_memory"):
            code, term = int(state == "exit_code"), state == "cancelled"
            each.record = Record(code, term, False, False, each.restarts, 1, (), now, now, 0)
            each.record_shows_at = now + (self.random.uniform(0, 20) if self.chance(0.1) else 0)


class SimulatedScheduler(Scheduler, Staging):
    title = "the simulation"

    def __init__(self, cluster, crash):
        super().__init__(Endpoint())
        self.cluster, self.crash = cluster, crash
        self.throttles, self.staging = cluster.throttles, self

    async def _reach(self):
        await asyncio.sleep(0.1)
        now = asyncio.get_running_loop().time()
        if now < self.cluster.down_until:
            raise ClusterUnreachable("down")
        return now

    def admit(self, job):
        pass

    async def prepare(self, workspace, revision, jobs):
        await self._reach()
        return 4

    async def submit(self, workspace, batches):
        now, cluster, answers = await self._reach(), self.cluster, {}
        for batch in batches:
            token, sent = batch.submission.token, (workspace.stage.stage_id, batch, batch.submission.throttle)
            if token in cluster.owners and cluster.guard:
                answers[token] = NotSent() if cluster.owners[token] == "void" else Accepted(cluster.owners[token])
                continue
            if cluster.cap is not None and len(cluster.live()) + len(batch.jobs) > cluster.cap:
                cluster.owners[token] = "void"
                return {**answers, token: Full("full")}
            if cluster.chance(0.15):
                cluster.late.append((now + cluster.random.uniform(0, 60), *sent))
                return {**answers, token: Unknown("timed out")}
            id_ = cluster.accept(*sent)
            self.crash()
            if cluster.chance(0.15):
                return {**answers, token: Unknown("timed out")}
            answers[token] = Accepted(cluster.owners.setdefault(token, id_))
            if cluster.chance(0.05):
                raise ClusterUnreachable("dropped")
        return answers

    async def find(self, ledger, submission, *, abandon):
        await self._reach()
        owners, token = self.cluster.owners, submission.token
        twin = next((each.id for each in self.cluster.live() if each.token == token), "void" if abandon else None)
        owner = owners.setdefault(token, twin) if twin else owners.get(token)
        return Accepted(owner) if owner not in (None, "void") else None

    async def poll(self, ledgers):
        now = await self._reach()
        for each in self.cluster.live():
            if (
                each.state == "queued"
                and self.cluster.guard
                and self.cluster.owners.get(each.token, each.id) != each.id
            ):
                each.state = "cancelled"
        return [{each.slot: self._sight(each, now) for each in self._elements(ledger)} for ledger in ledgers]

    def _elements(self, ledger):
        live = {sub.native_id: sub.live for sub in ledger.watched()}
        return [each for each in self.cluster.elements if each.slot in live.get(each.id, ())]

    def _sight(self, each, now):
        if each.state in LIVE:
            return Observation(each.state)
        said = Observation(each.state) if now < each.ended_at + 30 else None
        record = each.record if now >= each.record_shows_at else None
        return verdict(Evidence(said, record, each.restarts if said else 0))

    async def cancel(self, cancels):
        now = await self._reach()
        asked = {(cancel.submission.native_id, slot) for cancel in cancels for slot in cancel.seen}
        for each in self.cluster.live():
            if (each.id, each.slot) in asked and each.state == "queued":
                each.state, each.ended_at = "cancelled", now
            elif (each.id, each.slot) in asked and not each.stopping:
                each.stopping, each.until = True, now + self.cluster.random.uniform(0, 25)

    async def throttle(self, changes):
        await self._reach()
        for _, submission, limit in changes:
            if self.cluster.forbids_updates:
                return ["Forbidden."]
            self.cluster.limits[submission.native_id] = limit
        return [None] * len(changes)

    async def collect(self, workspace, attempts):
        await self._reach()
        self.crash()
        return {}

    async def identify(self):
        return self.title

    async def close(self):
        pass


class Task:
    """Airflow's part: tries, deferrals, triggerer restarts and clears. Every process starts from stored JSON."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.stored = {}
        self.number = self.max_tries = 0
        self.lines = []

    def read(self, key):
        return self.stored.get(key)

    def write(self, key, text):
        self.crash()
        self.stored[key] = text
        self.crash()

    def delete(self, key):
        self.stored.pop(key, None)

    def info(self, message, *args):
        self.lines.append(message % args)

    warning = info

    def crash(self):
        if self.cluster.chance(0.015):
            raise Crash

    def _tracker(self, ledger):
        return Tracker(Watcher(SimulatedScheduler(self.cluster, self.crash)), ledger, self)

    async def run_try(self, declaration):
        """The result, or None if the try crashed, failed early or was cleared."""
        self.number += 1
        current = Try(number=self.number, max_tries=self.max_tries)
        ledger = load_ledger(self) or Ledger(stage_name="s", scheduler="simulated", current=current)
        if "ledger" in self.stored:
            try_setup.begin_try(ledger, current)
        event = None
        while True:
            stage = Stage(self._tracker(ledger), self, Storage(Path(), Path))
            try:
                try:
                    if event:
                        handover.take_event(ledger, event)
                    if result := await stage.run(lambda: declaration, until=lambda: True):
                        return result
                except HpcError as error:
                    self.lines.append(f"raised {error!r}")
                    await stage.abort(str(error))
                    return None
            except Crash:
                self.lines.append("crashed")
                return None
            finally:
                await stage.tracker.watcher.close()
            event = await self._defer(json.dumps(stage.ledger.dump()))
            if event is None:
                return None
            ledger = load_ledger(self)

    async def _defer(self, arguments):
        while True:
            ledger = Ledger.load(json.loads(arguments))
            tracker, tokens = self._tracker(ledger), {sub.token for sub in ledger.watched()}
            patience = self.cluster.random.uniform(0, 100) if self.cluster.chance(0.3) else None
            try:
                await asyncio.wait_for(tracker.until_worker_is_needed(), patience)
                return json.loads(json.dumps(handover.event_of(ledger, tokens, None)))
            except TimeoutError:
                if self.cluster.chance(0.3):
                    self.lines.append("cleared")
                    self.max_tries += 1
                    return None
            finally:
                await tracker.watcher.close()
