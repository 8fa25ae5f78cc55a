"""One stage, the faults that its seed draws for it, and what came of it."""

import fcntl
import signal
import time
from collections import Counter
from random import Random

from tests.chaos import audit
from tests.chaos.tally import Tally
from tests.operators.scenes import TASK
from tests.rigs.waiting import wait_for

JOBS = 25
# These run until the faults are over, so that every fault meets a live stage.
_HELD = 2
_RULES = "retry_policy=ExceptionRetryPolicy([RetryRule(exceptions.StageFailed, RetryAction.FAIL)])"
_PROPOSE = "propose=lambda p: [job for job in {jobs!r}[: 8 + 3 * len(p.ended)] if job['name'] not in p.params]"

#: The kinds of stage, with what each adds to the policy.
KINDS = {
    "array": {},
    "packed": {"pack": {"cpus": 4}, "max_allocations": 2},
    "chains": {},
    "propose": {},
    "slices": {"continue_on": [85]},
}

AT_SUBMIT = (
    "lost reply",
    "late twin",
    "no id",
    "session dropped",
    "worker killed during submit",
    "worker killed after submit",
    "worker evicted during submit",
    "worker evicted after submit",
    "clear during submit",
    "clear after submit",
)
WHILE_WATCHED = ("link cut", "sshd unreachable", "link silent", "squeue fails", "squeue garbage", "clear", "DAG edited")
AT_THE_END = ("marked failed", "marked success", "worker killed while collecting", None, None, None)


class Trial:
    """`calm` is held while a task is marked, and says since when the triggerer has been left alone."""

    def __init__(self, scene, seed, index, calm):
        random = Random(f"{seed}/{index}")
        self._scene, self._random, self._calm = scene, random, calm
        self._kind = list(KINDS)[(index + index // len(AT_SUBMIT)) % len(KINDS)]
        self._tally = Tally(stages=Counter([self._kind]))
        self._clears = 0
        self._doomed = random.choice([0, 0, 1])
        self._delivery = ("download_to", "publish_to")[index % 2]
        self._ratio = random.choice([0.9, 1])
        # Chains of three, and a job after each that is held.
        chains = {n: n - 7 for n in range(_HELD + 7, JOBS - _HELD)} | {JOBS - 1 - n: n for n in range(_HELD)}
        self._parents = chains if self._kind == "chains" else {}
        self._below_doomed = {f"j{n}" for n in (_HELD + 7, _HELD + 14) if self._parents and self._doomed}
        self._jobs = [self._job(number) for number in range(JOBS)]
        # Dealt from a shuffled pack, so that any ten trials in a row meet them all.
        first = Random(seed).sample(AT_SUBMIT, len(AT_SUBMIT))[index % len(AT_SUBMIT)]
        self._faults = [first, *random.sample(WHILE_WATCHED, 2), random.choice(AT_THE_END)]

    def play(self):
        scene, (first, *middle, last) = self._scene, self._faults
        try:
            scene.connect(conn_timeout=20, keepalive_interval=2, grace_period=20)
            self._define()
            self._submit(first)
            for fault in middle:
                time.sleep(self._random.uniform(0, 4))
                self._disturb(fault)
            self._end(last)
        except (AssertionError, RuntimeError, TimeoutError) as error:
            self._tally.wrong_verdicts.append(f"the task did not go as it should: {error}")
        all_runs, self._tally.jobs = self._runs(), JOBS
        for name, runs in all_runs.items():
            self._tally.runs += len(runs)
            self._tally.duplicates += audit.duplicates(name, runs, self._clears)
            if (parent := self._parents.get(int(name[1:]))) is not None:
                self._tally.wrong_verdicts += audit.too_early(name, runs, all_runs.get(f"j{parent}", ()))
        for findings in (self._tally.duplicates, self._tally.wrong_verdicts, self._tally.orphans):
            findings[:] = [f"{scene.name} {self._kind} {self._faults}: {each}" for each in findings]
        return self._tally

    def _job(self, index):
        work = f"sleep {self._random.uniform(0, 3):.1f}; code=0"
        if index < _HELD:
            work = "until [ -e go ]; do sleep 0.5; done; code=0"
        elif index < _HELD + self._doomed:
            work += "; code=3"
        elif self._random.random() < 0.04:
            work += '; [ "$HPC_ATTEMPT" != 1 ] || code=4'
        elif self._kind == "slices" and index % 3 == 0:
            work += '; [ "$HPC_SLICE" = 3 ] || code=85'
        parents = (
            [{"job": f"j{self._parents[index]}", "source": "value", "path": "taken"}] if index in self._parents else []
        )
        return {
            "name": f"j{index}",
            "command": audit.PAYLOAD.format(folder=self._scene.folder, work=work),
            "inputs": parents,
            "outputs": {"path": "value", self._delivery: str(self._scene.folder / "delivered"), "save_as": "{job}"},
        }

    def _define(self, **more):
        policy = {"retry_max": 1, "max_concurrent": 8, "min_success_ratio": self._ratio, **KINDS[self._kind]}
        code, jobs = _RULES, self._jobs
        if self._kind == "propose":
            code, jobs = f"{code}, {_PROPOSE.format(jobs=jobs)}", jobs[:_HELD]
        kills = sum(str(fault).startswith("worker killed") for fault in self._faults)
        self._scene.define(code, jobs=jobs, policy=policy, retries=kills, **more)

    def _submit(self, kind):
        scene, faults = self._scene, self._scene.faults
        arm = {
            "lost reply": faults.lose_reply,
            "late twin": faults.late_twin,
            "no id": faults.no_id,
            "session dropped": faults.drop_session,
        }.get(kind)
        after = "after" in kind
        fault = arm("sbatch") if arm else faults.hang("sbatch", run_first=after)
        scene.trigger()
        scene.wait(lambda: fault.ran if after else fault.fired, kind)
        if kind.startswith("worker"):
            scene.worker().send_signal(signal.SIGKILL if "killed" in kind else signal.SIGTERM)
        elif kind.startswith("clear"):
            self._clear()
        # What was held back arrives only once its replacement is under way.
        scene.wait_for_state("deferred")
        scene.wait(self._runs, "a job to start")
        fault.lift()
        scene.wait(lambda: fault.ran, "the held sbatch")
        self._tally.faults[kind] += 1

    def _disturb(self, kind):
        scene = self._scene
        if kind == "clear":
            self._clear()
        elif kind == "DAG edited":
            self._define(job_defaults={"resources": {"walltime": "1h"}})
        elif kind.startswith("squeue"):
            fault = (scene.faults.fail if "fails" in kind else scene.faults.garbage)("squeue", times=2)
            scene.wait(lambda: fault.fired == 2, kind)
        else:
            {"link cut": scene.link.cut, "sshd unreachable": scene.link.refuse, "link silent": scene.link.hang}[kind]()
            time.sleep(0 if kind == "link cut" else self._random.uniform(2, 9))
            scene.link.restore()
        self._tally.faults[kind] += 1

    def _clear(self):
        scene = self._scene
        number = scene.airflow.task(scene.run, TASK)["try_number"]
        self._clears += 1
        scene.clear()
        scene.wait(lambda: scene.airflow.task(scene.run, TASK)["try_number"] > number or self._state() == "failed")
        if self._state() == "failed" and scene.airflow.failed_it_while_queued(scene.run, TASK):
            # As the manual tells a user to.
            scene.clear()
        scene.wait_for_state("deferred", try_number=number + 1)

    def _end(self, kind):
        scene = self._scene
        if kind:
            scene.wait(self._only_the_held_are_left, "all but the held jobs to end")
        if kind and kind.startswith("marked"):
            with self._calm:
                scene.wait_until_watched(since=self._calm.since)
                scene.mark(kind.split()[1])
                self._count_orphans(patience=90)
        else:
            held = scene.faults.hang("sacct") if kind else None
            scene.release()
            if held:
                scene.wait(lambda: held.fired or self._state() in ("success", "failed"), kind)
                # The trigger asks too, about a job that has left the queue.
                if held.fired and self._state() == "running":
                    scene.worker().kill()
                else:
                    kind = None
                held.lift()
            self._judge(scene.wait_for_state("success", "failed")["state"])
            self._count_orphans(patience=0)
        self._tally.faults.update([kind] if kind else [])

    def _state(self):
        return self._scene.airflow.task_state(self._scene.run, TASK)

    def _only_the_held_are_left(self):
        """Until then a worker may be due, and no triggerer has the task."""
        scene, others = self._scene, range(_HELD, JOBS - _HELD * bool(self._parents))
        ledger, runs = scene.ledger(), self._runs()
        if self._kind == "propose":
            return ledger.get("search", {}).get("answered") == len(others)
        codes = (
            [run.code for run in runs.get(f"j{n}", ()) if ledger["stage_id"][:12] in run.stage]
            for n in others
            if f"j{n}" not in self._below_doomed
        )
        # A killed worker's retry gives a doomed job its attempts anew.
        return all(0 in each or each[-2:] == [3, 3] for each in codes)

    def _judge(self, state):
        scene, runs, wrong = self._scene, self._runs(), self._tally.wrong_verdicts
        if state != ("failed" if JOBS - self._doomed - len(self._below_doomed) < self._ratio * JOBS else "success"):
            wrong.append(f"the task is {state}:\n{scene.log()[-2000:]}")
        statuses = (scene.airflow.xcom(scene.run, TASK) or {}).get("job_statuses", [])
        if len(statuses) != JOBS:
            wrong.append(f"the result covers {len(statuses)} jobs")
        for each in statuses:
            name = each["name"]
            wrong += filter(None, [audit.wrong_verdict(each, runs.get(name), doomed_parent=name in self._below_doomed)])
            if each["status"] == "completed":
                line = [int(name[1:])]
                while line[0] in self._parents:
                    line.insert(0, self._parents[line[0]])
                wrong += audit.wrong_file(scene.folder / "delivered" / name, [runs[f"j{n}"] for n in line])

    def _count_orphans(self, patience):
        try:
            wait_for(lambda: not self._left_running(), patience, interval=1)
        except AssertionError:
            self._tally.orphans += self._left_running()

    def _left_running(self):
        """In the queue, or as a process that has outlived its allocation."""
        found = list(map(str, self._scene.live_jobs()))
        for path in self._scene.folder.glob("lock.*"):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    found.append(f"a process of {path.suffix[1:]}")
        return found

    def _runs(self):
        return {file.name: audit.parse_runs(file.read_text()) for file in (self._scene.folder / "runs").iterdir()}
