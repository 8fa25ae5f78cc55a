"""What the payloads really did, and each promise that this breaks. It trusts nothing of the engine's."""

import functools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.engine.simulation.clock import now

AGAIN = 85
_CODES = {"completed": 0, "exit_code": 1, "out_of_memory": 137, "stalled": 143}
_OWN_FAILURES = ("exit_code", "out_of_memory", "stalled")
_BETWEEN_REPORTS = 2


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
    stall_after: float | None


@dataclass(eq=False)
class Run:
    work: Work
    id: int
    node: str | None
    began: float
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
    #: By name, the id of each parent's run on which it has built.
    took: dict = field(default_factory=dict)

    @property
    def value(self):
        return {"run": self.id, "took": self.took}

    @property
    def reports(self):
        steps = int((min(now(), self.until) - self.began) / _BETWEEN_REPORTS)
        return [{"job": self.work.name, "run": self.id, "step": step} for step in range(min(steps, 5))]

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
        #: By a job's name, those that it gathers from and how many of them must complete.
        self.gathers = {}
        #: By stage and slot: each job's name, and the parents that its node has been told to leave out.
        self.names, self.left_out = {}, {}
        self.pruned, self.has_reports = set(), True
        #: By stage, the core seconds that have been used, and those that all its submissions could have used.
        self.used, self.asked = Counter(), Counter()
        #: Something has happened for which jobs may be cancelled.
        self.may_cancel = False
        #: Jobs may be running under an earlier try's share of `max_concurrent`.
        self.repacked = False
        #: How often a user has asked for each job to be run again.
        self.wanted_again = Counter()
        self._repeated = Counter()

    def start(self, work, node=None, *, on_bad_node=False):
        dice, earlier = self._dice, self.runs[work.name]
        self.duplicates += self._repeats(work, earlier)
        weights = [16, 60 if on_bad_node else 2, 1, 2 * bool(self.policy.get("stall_timeout"))]
        fate = dice.choices(list(_CODES), weights)[0] if dice.storm else "completed"
        code = _CODES[fate]
        if fate == "completed" and self.policy.get("continue_on") and work.slice <= work.slot % 3:
            fate, code = "exit_code", AGAIN
        self.count, self.running = self.count + 1, self.running + 1
        longest = 90 if dice.random() < 0.03 * dice.storm else dice.choice([0, 1, 4, 20])
        seconds = (work.stall_after or math.inf) if fate == "stalled" else longest * dice.random()
        run = Run(work, self.count, node, now(), now() + seconds, fate, code)
        run.unusable = fate == "completed" and dice.random() < 0.02 * dice.storm
        for parent in self._sources(work) if work.version == self.versions[work.name] else ():
            last = self._last(parent, work.stage)
            if last is None or last.state != "completed":
                self.wrong_verdicts.append(f"{work.name} started before {parent} had completed")
            run.void |= bool(last and not last.is_good)
            run.took[parent] = last and last.id
        if not self.repacked and self.running > (self.policy.get("max_concurrent") or self.running):
            self.wrong_verdicts.append(f"{self.running} jobs ran at once, which max_concurrent forbids")
        earlier.append(run)
        dice.info("run %d starts: %s", run.id, " ".join(map(str, work[1:])))
        return run

    def end(self, run, state=None):
        """By its own fate, or else as `state` says."""
        if run.state == "running":
            run.state, self.running = state or run.fate, self.running - 1
            run.code, run.until = 143 if state else run.code, now()
            self._dice.info("run %d ends: %s %d", run.id, run.state, run.code)

    def asked_to_stop(self, run):
        """By the engine."""
        run.obscured = True
        is_needless = run.void or self._is_dropped(run.work.name) or self._is_outdated(run)
        if run.state == "running" and not (self.may_cancel or is_needless):
            self.wrong_verdicts.append(f"run {run.id} of {run.work.name} was healthy, and was cancelled")

    def spend(self, stage, core_seconds):
        self.used[stage] += core_seconds
        if self.used[stage] > self._budget:
            self.wrong_verdicts.append(f"{self.used[stage]:.0f} core seconds were used, of {self._budget:.0f}")

    def reports_of(self, run):
        """Its file of reports, which its earlier slices have begun."""
        return [line for each in self.runs[run.work.name] if _file_of(each) == _file_of(run) for line in each.reports]

    def judge_reports(self, reports):
        """Those that `propose` is given."""
        for name, lines in reports.items():
            runs = [run for run in self.runs[name] if run.id == lines[0]["run"]]
            if not runs or lines != self.reports_of(runs[0])[: len(lines)]:
                self.wrong_verdicts.append(f"{name} is said to have reported {lines}")

    def judge(self, result, names, cleared_after, reuses):
        """The task was last cleared after the run `cleared_after`. Only one that `reuses` may keep earlier results."""
        if sorted(status.name for status in result.job_statuses) != sorted(names):
            self.wrong_verdicts.append("the result does not list each job once")
        given = {each.name: each.objectives for each in result.job_statuses if each.status == "completed"}

        def is_built_on_the_result(run):
            parents = [*self.parents.get(run.work.name, ()), *self._gathered(run.work.name)]
            return run.took == {name: given[name]["run"] for name in parents if name in given}

        @functools.cache
        def latest(name, stage):
            """Its last run, unless its command or what it comes after has changed since."""
            last, parents = self._last(name, stage), [latest(each, stage) for each in self.parents.get(name, ())]
            is_current = last and all(each and each.id < last.id for each in parents)
            is_current = is_current and (name not in self.gathers or is_built_on_the_result(last))
            return last if is_current and last.work.version == self.versions[name] else None

        def is_given_up(name):
            """A user who has asked for another run has done away with the last, also if no other follows."""
            return self.wanted_again[name] or any(map(is_given_up, self._all_parents(name)))

        for status in result.job_statuses:
            if status.status != "completed" and is_given_up(status.name):
                continue
            last = latest(status.name, status.stage_id)
            fault = _misjudged(status, last, cleared_after, reuses) or self._unfounded(status, last)
            if not fault and status.name in given and not is_built_on_the_result(last):
                fault = f"but it was built on the runs {last.took}, which are not those of the result"
            if fault:
                self.wrong_verdicts.append(f"{status.name} is called {status.reason or status.status}, {fault}")

    @property
    def _budget(self):
        return self.policy.get("max_core_hours", math.inf) * 3600

    def _unfounded(self, status, last):
        """For the endings that the engine brings about itself."""
        if status.reason == "rejected":
            return "though only the nodes that it avoided kept it from starting"
        if status.reason == "over_budget" and self.asked[status.stage_id] <= self._budget / 2:
            return "though half of the budget was never asked for"
        if status.reason == "pruned" and status.name not in self.pruned:
            return "which nobody asked for"
        if status.reason == "pruned" and last and status.attempts == last.work.attempt and last.state != "completed":
            expected = [None, *self.reports_of(last)][-1] if self.has_reports else None
            return None if status.objectives == expected else f"with {status.objectives} and not {expected}"
        return None

    def _gathered(self, name):
        return self.gathers.get(name, ((), 0))[0]

    def _all_parents(self, name):
        return [*self.parents.get(name, ()), *self._gathered(name)]

    def _sources(self, work):
        """The jobs whose files it is given."""
        gathered, needed = self.gathers.get(work.name, ((), 0))
        left_out = {self.names[work.stage, slot] for slot in self.left_out.get((work.stage, work.slot), ())}
        if len(taken := [name for name in gathered if name not in left_out]) < needed:
            self.wrong_verdicts.append(f"{work.name} started with {len(taken)} of the {needed} jobs that it needs")
        return [*self.parents.get(work.name, ()), *taken]

    def _is_dropped(self, name):
        """The jobs after a pruned one go with it, even if that completes before its cancel."""
        return bool(self.pruned) and (name in self.pruned or any(map(self._is_dropped, self.parents.get(name, ()))))

    def _is_outdated(self, run):
        """A job before it has run since, which only one that gathers lets happen."""
        before = (self.runs[name][-1] for name in self.parents.get(run.work.name, ()) if name in self.gathers)
        return any(self._has_new_parents(each.work, each) for each in (run, *before) if each.work.name in self.gathers)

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
        return any(each.id > run.id for parent in self._all_parents(work.name) for each in self.runs[parent])


def _file_of(run):
    return run.work.stage, run.work.slot, run.work.attempt - run.work.slice


def _misjudged(status, last, cleared_after, reuses):
    if status.status == "completed":
        if last is None or not last.is_good or status.objectives != last.value:
            return f"with the value {status.objectives}, but its last run is {last}"
        if last.node and status.nodes != [last.node]:
            return f"on {status.nodes}, but it ran on {last.node}"
        return "with a result from before the clear" if last.id <= cleared_after and not reuses else None
    if status.status not in ("failed", "cancelled"):
        return "which is no verdict"
    if last is None or last.obscured or last.void or (status.status == "cancelled" and not last.is_good):
        return None
    if last.is_good:
        return f"but run {last.id} completed"
    # After a clear, attempts are counted from 1 again.
    is_that_attempt = status.attempts == last.work.attempt and last.id > cleared_after
    is_its_own = is_that_attempt and status.reason not in ("pruned", "over_budget")
    if last.state in ("exit_code", "stalled") and is_its_own and status.reason != last.state:
        return f"but run {last.id} ended as {last.state}, with {last.code}"
    return None
