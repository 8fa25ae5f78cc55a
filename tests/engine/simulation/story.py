"""Draws a stage and a site from a seed, and plays the task's tries to the end."""

import asyncio
import json
import math
import traceback
from collections import Counter

from airflow_hpc_provider import Prune
from airflow_hpc_provider._core.engine.state.store import LEDGER
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider.exceptions import StopStage
from tests.chaos.tally import Tally
from tests.compatibility import test_ledger as format_1
from tests.engine.simulation.clock import seeded, skipping_time
from tests.engine.simulation.cluster import Cluster
from tests.engine.simulation.dice import Dice
from tests.engine.simulation.scheduler import archives_in_memory
from tests.engine.simulation.task import Task
from tests.engine.simulation.truth import AGAIN, Truth

FEATURES = (
    *("arrays", "packed", "dealt out", "dependencies", "propose", "slices", "upgrade"),
    *("gathering", "pruning", "budget", "bad node", "stalls", "reuse"),
)
# After so many tries, or seconds, the faults stop and the stage must succeed.
_STORMY_TRIES, _STORMY_SECONDS = 5, 3000


def play(seeds):
    """For each seed, its tally and its log."""
    with skipping_time() as run, archives_in_memory():
        for seed in seeds:
            with seeded(seed):
                story = Story(seed)
                yield run(story.play()), story.dice.lines


class Story:
    def __init__(self, seed):
        dice = self.dice = Dice(seed)
        self._seed, self._truth = seed, Truth(dice)
        size = dice.choice([1, 3, 8, 8, 8, 20, 60, 200])
        self._cluster = Cluster(dice, self._truth, size)
        shares_files = dice.random() < 0.8
        dependencies = dice.choice([(), ("job", "array"), ("job", "array", "element", "each")]) if shares_files else ()
        site = {"throttles": dice.random() < 0.6, "dependencies": dependencies, "shares_files": shares_files}
        self._task = Task(self._cluster, site, self._perhaps_upgrade)
        self._versions = {f"j{n}": "version-0" for n in range(size)}
        self._policy = {
            "retry_max": dice.randrange(3),
            "max_concurrent": dice.choice([None, None, 2 + size // 4, 6 + size // 2]),
            "min_success_ratio": dice.choice([1, 1, 0.7]),
        }
        self._reuses, self._proposes, self._parents = dice.random() < 0.5, False, {}
        self._features, self._proposed, self._prunes = set(), set(), False
        #: The share of all the first jobs that the job "g0" needs, if there is one.
        self._quorum = None
        self._truth.has_reports = shares_files
        #: The task begins under release 1.0, which has none of the features.
        self._is_old = dice.random() < 0.15
        if self._is_old:
            self._cluster.forbids_updates = False
        else:
            self._draw_features()

    async def play(self):
        truth = self._truth
        life = asyncio.create_task(self._cluster.live_on())
        asyncio.get_running_loop().call_later(_STORMY_SECONDS, self._calm_down)
        tries = asyncio.create_task(self._tries())
        done, _ = await asyncio.wait([life, tries], timeout=10 * _STORMY_SECONDS, return_when="FIRST_COMPLETED")
        for error in [each.exception() for each in done if each.exception()]:
            truth.wrong_verdicts.append("".join(traceback.format_exception(error)))
        if not done:
            truth.wrong_verdicts.append("the task never ended")
        findings = (truth.duplicates, truth.wrong_verdicts, truth.orphans)
        named = ([f"seed {self._seed}: {each}" for each in found] for found in findings)
        return Tally(len(self._versions), truth.count, Counter(self._features), self.dice.faults, *named)

    async def _tries(self):
        dice, task, truth, cleared_after, calm_tries = self.dice, self._task, self._truth, 0, 0
        while True:
            calm_tries += not dice.storm
            ending = await task.run_try(self._declare())
            if ending not in ("cleared", "killed", "failed"):
                self._count_orphans()
            if ending in ("cleared", "marked"):
                task.clears, cleared_after = task.clears + 1, truth.count
                self._proposed.clear()
            elif not isinstance(ending, str):
                dice.info("RESULT: %s", ending.error_message)
                names = self._proposed | self._listed() if self._proposes else self._versions
                truth.judge(ending, names, cleared_after, self._reuses)
                if ending.success or self._proposes or any(e.reason == "over_budget" for e in ending.job_statuses):
                    break
            if calm_tries > 2:
                truth.wrong_verdicts.append("the stage does not succeed, though nothing goes wrong any more")
                break
            if task.number >= _STORMY_TRIES:
                self._calm_down()
            self._perhaps_edit()
            await asyncio.sleep(dice.choice([0, 5, 100]))
        # Time for a late twin to arrive.
        await asyncio.sleep(70)
        self._count_orphans()

    def _calm_down(self):
        self.dice.storm = 0

    def _count_orphans(self):
        owners = self._cluster.owners
        left = (each for each in self._cluster.live if owners.get(each.token, each.id) == each.id)
        self._truth.orphans += [f"job {each.id}, slot {each.slot}, is left {each.state}" for each in left]

    def _draw_features(self):
        dice, names = self.dice, list(self._versions)
        self._draw_packing()
        if len(names) < 100 and dice.random() < 0.4:
            width = dice.randint(1 + len(names) // 8, 1 + len(names) // 2)
            for at, name in list(enumerate(names))[width:]:
                self._parents[name] = [names[at - width]] if width % 2 else dice.sample(names[:at], dice.randint(0, 2))
        if len(names) < 100 and dice.random() < 0.25:
            self._policy["continue_on"] = [AGAIN]
        self._proposes = len(names) < 100 and not self._task.number and dice.random() < 0.25
        self._stops = self._proposes and dice.random() < 0.3
        self._prunes = self._proposes and self._task.site["shares_files"] and dice.random() < 0.6
        can_fail_fast = not self._proposes or self._policy["min_success_ratio"] == 1
        self._policy["fail_fast"] = can_fail_fast and dice.random() < 0.15
        self._cluster.nodes = [f"n{number}" for number in range(dice.randint(1, 3))]
        self._cluster.bad_node = "n0" if dice.random() < 0.25 else None
        if len(names) < 100 and self._task.site["shares_files"] and dice.random() < 0.35:
            self._quorum = dice.choice([0.3, 0.6, 0.8])
            self._versions |= {"g0": "version-0", "g1": "version-0"}
            self._parents["g1"] = ["g0"]
        self._task.steerable = list(self._versions) if dice.random() < 0.4 else []
        if not self._task.number and dice.random() < 0.25:
            self._policy["stall_timeout"] = dice.choice([10, 40])
        if not self._task.number and len(names) < 100 and dice.random() < 0.2:
            self._draw_budget()

    def _draw_budget(self):
        """From little more than one job or allocation may cost, to plenty."""
        pack = self._policy["pack"]
        if pack:
            pack["walltime"] = "1m"
        dearest = 60 * pack["cpus"] * pack["nodes"] if pack else 2 * 100
        self._policy["max_core_hours"] = dearest * self.dice.choice([1.1, 1.6, 3, 20]) / 3600

    def _draw_packing(self):
        dice = self.dice
        self._truth.repacked = bool(self._task.number)
        nodes = dice.choice([1, 1, 2]) if self._task.site["shares_files"] else 1
        pack = {
            "cpus": dice.choice([2, 4, 16]) + len(self._versions) // 8,
            "nodes": nodes,
            "walltime": dice.choice([None, "1m"]),
        }
        # With the longest, a task ends only if it dismisses its allocations.
        packed = {"pack": pack, "max_allocations": dice.randint(1, 3), "idle_timeout": dice.choice([0, 5, 60, 10**6])}
        self._policy |= packed if dice.random() < 0.55 else {"pack": None, "max_allocations": 1}

    def _perhaps_edit(self):
        dice = self.dice
        if "upgrade" in self._features and self._is_old:
            self._is_old, self._truth.may_cancel = False, True
            self._draw_features()
            self._versions |= dict.fromkeys(self._parents, "version-99")
        if not self._proposes and dice.strikes("job edited", 0.15):
            names = dice.sample(list(self._versions), len(self._versions))
            self._versions = {name: self._versions[name] for name in names}
            self._versions[names[0]], self._truth.may_cancel = f"version-{self._task.number}", True
        if not self._is_old and "max_core_hours" not in self._policy and dice.strikes("packing edited", 0.1):
            self._truth.may_cancel = True
            self._draw_packing()

    def _perhaps_upgrade(self):
        """The stored ledger, which is also the trigger's argument, is left with only what release 1.0 wrote."""
        if self._is_old and "upgrade" not in self._features and self.dice.random() < 0.6:
            self._features.add("upgrade")
            ledger = json.loads((stored := self._task.stored)[LEDGER])
            head = ledger.get("logs", {}).get("jobs", {})
            pages = (json.loads(stored[f"jobs-{head['id']}-{number}"]) for number in range(head.get("pages", 0)))
            stored[f"manifest-{ledger.get('revision')}"] = json.dumps([job for page in pages for job in page])
            stored[LEDGER] = json.dumps(_in_format_1(ledger))

    def _listed(self):
        return set(list(self._versions)[: 2 if self._proposes else None])

    def _declare(self):
        policy, truth, listed = dict(self._policy), self._truth, self._listed()
        walltime = "100s" if "max_core_hours" in policy and not policy["pack"] else None
        gathering = [{"jobs": "j*", "source": "value", "min_success_ratio": self._quorum}]
        jobs = [
            {
                "name": name,
                "command": version,
                "resources": {
                    "cpus": 1 + int(name[1:]) % 5 // 4,
                    "walltime": "30s" if int(name[1:]) % 4 == 3 and not walltime else walltime,
                },
                "after": self._parents.get(name, []),
                "inputs": gathering if name == "g0" else [],
                "outputs": [] if self._task.site["shares_files"] else ["checkpoint"],
            }
            for name, version in self._versions.items()
        ]

        def propose(progress):
            self._proposed = set(progress.params)
            if self._stops and len(progress.ended) > len(jobs) / 2:
                truth.may_cancel = True
                raise StopStage
            fresh = [job for job in jobs[: 4 + 2 * len(progress.ended)] if job["name"] not in progress.params]
            self._proposed |= {job["name"] for job in fresh}
            truth.judge_reports(progress.reports)
            poor = [name for name in progress.live if self._prunes and len(progress.reports.get(name, ())) % 2]
            truth.pruned.update(poor)
            return [*fresh, *map(Prune, poor)]

        def declare():
            return Declaration(
                [job for job in jobs if job["name"] in listed],
                policy=policy,
                reuse_completed=self._reuses,
                propose=propose if self._proposes else None,
            )

        truth.versions, truth.parents, truth.policy = dict(self._versions), dict(self._parents), policy
        if self._quorum:
            first = [name for name in self._versions if name.startswith("j")]
            truth.gathers = {"g0": (first, math.ceil(round(self._quorum * len(first), 9)))}
        truth.may_cancel |= bool(policy.get("fail_fast"))
        packing = "packed" if self._task.site["shares_files"] else "dealt out"
        used = {"dependencies": self._parents, "propose": self._proposes, "slices": policy.get("continue_on")}
        used |= {"gathering": self._quorum, "pruning": self._prunes, "budget": policy.get("max_core_hours")}
        used |= {"bad node": self._cluster.bad_node, "stalls": policy.get("stall_timeout"), "reuse": self._reuses}
        self._features |= {packing if policy.get("pack") else "arrays", *filter(used.get, used)}
        self.dice.info("DAG: %s %s %s %s", sorted(self._features), self._task.site, policy, self._parents)
        return declare


def _in_format_1(ledger):
    def only(fields, *names):
        fields = {format_1.FORMER_NAMES.get(key, key): value for key, value in fields.items()}
        return {key: value for key, value in fields.items() if any(key in each for each in names)}

    always = ("token", "slots", "attempt", "try_number", "submitted_at")
    return only(ledger, format_1.LEDGER, ("stage_id", "stage_name", "scheduler")) | {
        "version": 1,
        "rules": only(ledger.get("rules", {}), format_1.RULES),
        "current": only(ledger.get("current", {}), format_1.CURRENT),
        "submissions": [only(each, format_1.SUBMISSION, always) for each in ledger.get("submissions", ())],
    }
