"""What the payloads really did, and each promise that this breaks. It trusts nothing of the engine's."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tests.engine.simulation.clock import now

AGAIN = 85
_OWN_FAILURES = ("exit_code", "out_of_memory")


class Work(NamedTuple):
    """One attempt at one job, as a node is told of it."""

    stage: str
    token: str
    slot: int
    name: str
    version: str
    attempt: int
    slice: int
    try_number: int


@dataclass(eq=False)
class Run:
    work: Work
    id: int
    until: float
    #: How it ends if it is left alone.
    fate: str
    code: int
    state: str = "running"
    #: It completed, but wrote a result that cannot be read.
    unusable: bool = False
    #: The scheduler started it, or its allocation, again.
    requeued: bool = False
    #: Its end could not be known: its node took the record along, or a cancel came just then.
    obscured: bool = False
    #: It was built on a result that could not be read.
    void: bool = False

    @property
    def is_good(self):
        return self.state == "completed" and not (self.unusable or self.void)


class Truth:
    def __init__(self, dice):
        self._dice = dice
        self.runs, self.count, self.running = defaultdict(list), 0, 0
        self.duplicates, self.wrong_verdicts, self.orphans = [], [], []
        #: As the DAG has them now.
        self.versions, self.parents, self.policy = {}, {}, {}
        #: Something has happened for which jobs may be cancelled.
        self.may_cancel = False
        #: Jobs may be running under an earlier try's share of `max_concurrent`.
        self.repacked = False
        #: How often a user has asked for each job to be run again.
        self.wanted_again = Counter()
        self._repeated = Counter()

    def start(self, work):
        dice, earlier = self._dice, self.runs[work.name]
        self.duplicates += self._repeats(work, earlier)
        fate = dice.choices(["completed", *_OWN_FAILURES], [16, 2, 1])[0] if dice.storm else "completed"
        code = {"completed": 0, "exit_code": 1, "out_of_memory": 137}[fate]
        if fate == "completed" and self.policy.get("continue_on") and work.slice <= work.slot % 3:
            fate, code = "exit_code", AGAIN
        self.count, self.running = self.count + 1, self.running + 1
        longest = 90 if dice.random() < 0.03 * dice.storm else dice.choice([0, 1, 4, 20])
        run = Run(work, self.count, now() + longest * dice.random(), fate, code)
        run.unusable = fate == "completed" and dice.random() < 0.02 * dice.storm
        for parent in self.parents.get(work.name, ()) if work.version == self.versions[work.name] else ():
            last = self._last(parent, work.stage)
            if last is None or last.state != "completed":
                self.wrong_verdicts.append(f"{work.name} started before {parent} had completed")
            run.void |= bool(last and not last.is_good)
        if not self.repacked and self.running > (self.policy.get("max_concurrent") or self.running):
            self.wrong_verdicts.append(f"{self.running} jobs ran at once, which max_concurrent forbids")
        earlier.append(run)
        dice.info("run %d starts: %s", run.id, " ".join(map(str, work[1:])))
        return run

    def end(self, run, state=None):
        """By its own fate, or else as `state` says."""
        if run.state == "running":
            run.state, self.running = state or run.fate, self.running - 1
            run.code = 143 if state else run.code
            self._dice.info("run %d ends: %s %d", run.id, run.state, run.code)

    def asked_to_stop(self, run):
        """By the engine."""
        run.obscured = True
        if run.state == "running" and not (self.may_cancel or run.void):
            self.wrong_verdicts.append(f"run {run.id} of {run.work.name} was healthy, and was cancelled")

    def judge(self, result, names, not_before):
        """Results must come from runs after the id `not_before`."""
        if sorted(status.name for status in result.job_statuses) != sorted(names):
            self.wrong_verdicts.append("the result does not list each job once")

        @functools.cache
        def latest(name, stage):
            """Its last run, unless its command or what it comes after has changed since."""
            last, parents = self._last(name, stage), [latest(each, stage) for each in self.parents.get(name, ())]
            is_current = last and all(each and each.id < last.id for each in parents)
            return last if is_current and last.work.version == self.versions[name] else None

        def is_given_up(name):
            """A user who has asked for another run has done away with the last, also if no other follows."""
            return self.wanted_again[name] or any(map(is_given_up, self.parents.get(name, ())))

        for status in result.job_statuses:
            if status.status != "completed" and is_given_up(status.name):
                continue
            if fault := _misjudged(status, latest(status.name, status.stage_id), not_before):
                self.wrong_verdicts.append(f"{status.name} is called {status.reason or status.status}, {fault}")

    def _last(self, name, stage):
        return next((run for run in reversed(self.runs[name]) if run.work.stage == stage), None)

    def _repeats(self, work, earlier):
        same = [run for run in earlier if (run.work.stage, run.work.slot) == (work.stage, work.slot)]
        if any(run.state == "running" for run in earlier):
            yield f"{work.name} runs twice at once"
        elif any(run.work.attempt == work.attempt and not run.requeued for run in same):
            yield f"attempt {work.attempt} of {work.name} runs twice"
        elif same and same[-1].is_good and not same[-1].obscured and not self._has_new_parents(work, same[-1]):
            self._repeated[work.name] += 1
            if self._repeated[work.name] > self.wanted_again[work.name]:
                yield f"{work.name} had completed, and runs again"
        failed = [run for run in same if run.state in _OWN_FAILURES and run.work.try_number == work.try_number]
        failed = [run for run in failed if not self._has_new_parents(work, run)]
        spent = sum(run.code != AGAIN and not (run.obscured or run.void or run.requeued) for run in failed)
        if spent > self.policy["retry_max"] + self.wanted_again[work.name]:
            yield f"{work.name} has failed {spent} times in this try, and runs again"

    def _has_new_parents(self, work, run):
        return any(each.id > run.id for parent in self.parents.get(work.name, ()) for each in self.runs[parent])


def _misjudged(status, last, not_before):
    if status.status == "completed":
        if last is None or not last.is_good or status.objectives != last.id:
            return f"with the result of run {status.objectives}, but its last run is {last}"
        return "with a result from before the clear" if last.id <= not_before else None
    if status.status not in ("failed", "cancelled"):
        return "which is no verdict"
    if last is None or last.obscured or last.void or (status.status == "cancelled" and not last.is_good):
        return None
    if last.is_good:
        return f"but run {last.id} completed"
    if last.state == "exit_code" and status.attempts == last.work.attempt and status.reason != "exit_code":
        return f"but run {last.id} exited with {last.code}"
    return None
