"""A scheduler in memory that does just what a test says, for the engine's decisions one by one."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.store import load_ledger
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration, begin_try
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.answers import Accepted, Full
from airflow_hpc_provider._core.model.ledger import Ledger, Try
from airflow_hpc_provider._core.model.observations import JobFiles, Observation
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.base import Staging
from airflow_hpc_provider._core.staging.storage import Storage
from tests.engine.simulation.clock import now


def job(*endings, seconds=10, unusable=0, **fields):
    """Each attempt ends in the next of `endings`: an exit code, or a reason that may have a note after a colon.

    After them, it completes. The results of its first `unusable` attempts cannot be read.
    """
    return {"command": "true", "params": {"endings": endings, "seconds": seconds, "unusable": unusable}, **fields}


class Crash(BaseException):
    """The worker's death."""


@dataclass
class Run:
    id: str
    slot: int
    request: object
    began: float
    until: float
    ending: Observation


class MemoryScheduler(Scheduler, Staging):
    title = "Memory"
    shares_files = True

    def __init__(self, *, cap=None, tells_room=False, **extras):
        super().__init__(Endpoint(extra=extras))
        self.staging, self.cap, self.tells_room = self, cap, tells_room
        self.runs, self.calls = [], Counter()
        #: While set: what polls raise, and that they show no job.
        self.trouble, self.blind = None, False
        self.stored, self.lines = {}, []

    def live(self, at=None):
        at = now() if at is None else at
        return [run for run in self.runs if run.began <= at < run.until]

    def admit(self, job):
        pass

    async def prepare(self, workspace, revision, jobs):
        return 1000

    async def submit(self, workspace, batches):
        answers = {}
        for batch in batches:
            self.calls["submit"] += 1
            token, room = batch.submission.token, self.cap and self.cap - len(self.live())
            if self.cap and len(batch.jobs) > room:
                return answers | {token: Full("Full", room, self.cap) if self.tells_room else Full("Full")}
            for each in batch.jobs:
                params = json.loads(each.definition.params)
                state, _, note = [*params["endings"], *["completed"] * 9][batch.submission.attempt - 1].partition(":")
                ending = (
                    Observation("exit_code", code=int(state))
                    if state.isdigit()
                    else Observation(state, note=note or None)
                )
                self.runs.append(Run(token, each.slot, batch.request, now(), now() + params["seconds"], ending))
            answers[token] = Accepted(token)
        return answers

    async def find(self, stage, submission, *, abandon):
        return Accepted(submission.token) if any(run.id == submission.token for run in self.runs) else None

    async def poll(self, stages):
        self.calls["poll"] += 1
        if self.trouble:
            raise self.trouble
        live = [{(sub.token, slot) for sub in stage.watched() for slot in sub.live} for stage in stages]
        return [{run.slot: self._observe(run) for run in self.runs if (run.id, run.slot) in own} for own in live]

    def _observe(self, run):
        if self.blind:
            return Observation("lost", provisional=True)
        return Observation("running") if now() < run.until else run.ending

    async def cancel(self, cancels):
        self.calls["cancel"] += 1
        asked = {(each.submission.token, slot) for each in cancels for slot in each.seen}
        for run in self.live():
            if (run.id, run.slot) in asked:
                run.until, run.ending = now(), Observation("cancelled")

    async def collect(self, workspace, attempts):
        def left(each):
            unusable = json.loads(each.job.definition.params).get("unusable", 0) >= each.submission.attempt
            return JobFiles(fault="bad_output" if unusable else None)

        return {each.job.slot: left(each) for each in attempts}

    async def identify(self):
        return self.title

    async def close(self):
        pass

    # It is also the task's store and its log.

    def read(self, key):
        return self.stored.get(key)

    def write(self, key, text):
        self.calls["bytes"] += len(text)
        self.stored[key] = text

    def delete(self, key):
        self.stored.pop(key, None)

    def info(self, message, *args):
        self.lines.append(message % args)

    warning = info

    async def run_try(self, jobs, *, propose=None, clear=False, reuse=False, **policy):
        """The first try at a stage, or else Airflow's retry of it."""
        if ledger := load_ledger(self):
            begin_try(ledger, Try(max_tries=ledger.current.max_tries + clear))
        tracker = Tracker(Watcher(self), ledger or Ledger(stage_name="s", scheduler="memory"), self)
        declaration = Declaration(jobs, None, policy, reuse_completed=reuse, propose=propose)
        return await Stage(tracker, self, Storage(Path(), Path)).run(lambda: declaration)
