"""One stage, the faults that its seed draws for it, and what came of it."""

import signal
import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from tests.chaos import audit
from tests.operators.scenes import TASK
from tests.rigs.waiting import wait_for

JOBS = 25
# These run until the faults are over, so that every fault meets a live stage.
_HELD = 2
_RULES = "retry_policy=ExceptionRetryPolicy([RetryRule(exceptions.StageFailed, RetryAction.FAIL)])"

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


@dataclass
class Tally:
    jobs: int = 0
    runs: int = 0
    faults: Counter = field(default_factory=Counter)
    duplicates: list = field(default_factory=list)
    wrong_verdicts: list = field(default_factory=list)
    orphans: list = field(default_factory=list)

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class Trial:
    """`calm` is held while a task is marked, and says since when the triggerer has been left alone."""

    def __init__(self, scene, seed, index, calm):
        random = Random(f"{seed}/{index}")
        self._scene, self._random, self._calm = scene, random, calm
        self._tally = Tally()
        self._clears = 0
        self._doomed = random.choice([0, 0, 1])
        self._ratio = random.choice([0.9, 1])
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
        for name, runs in self._runs().items():
            self._tally.jobs += 1
            self._tally.runs += len(runs)
            self._tally.duplicates += audit.duplicates(name, runs, self._clears)
        for findings in (self._tally.duplicates, self._tally.wrong_verdicts, self._tally.orphans):
            findings[:] = [f"{scene.name} {self._faults}: {each}" for each in findings]
        return self._tally

    def _job(self, index):
        work = f"sleep {self._random.uniform(0, 3):.1f}; code=0"
        if index < _HELD:
            work = "until [ -e go ]; do sleep 0.5; done; code=0"
        elif index < _HELD + self._doomed:
            work += "; code=3"
        elif self._random.random() < 0.04:
            work += '; [ "$HPC_ATTEMPT" != 1 ] || code=4'
        return {"name": f"j{index}", "command": audit.PAYLOAD.format(folder=self._scene.folder, work=work)}

    def _define(self, **more):
        policy = {"retry_max": 1, "max_concurrent": 8, "min_success_ratio": self._ratio}
        self._scene.define(_RULES, jobs=self._jobs, policy=policy, retries=3, **more)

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
                scene.wait(lambda: held.fired, kind)
                # The trigger asks too, about a job that has left the queue.
                if scene.airflow.task_state(scene.run, TASK) == "running":
                    scene.worker().kill()
                else:
                    kind = None
                held.lift()
            self._judge(scene.wait_for_state("success", "failed")["state"])
            self._count_orphans(patience=0)
        self._tally.faults.update([kind] if kind else [])

    def _only_the_held_are_left(self):
        status = self._scene.airflow.xcom(self._scene.run, TASK, "stage_status")
        return status and status["completed_jobs"] == JOBS - _HELD

    def _judge(self, state):
        scene, runs, wrong = self._scene, self._runs(), self._tally.wrong_verdicts
        if state != ("failed" if self._doomed and self._ratio == 1 else "success"):
            wrong.append(f"the task is {state}:\n{scene.log()[-2000:]}")
        statuses = (scene.airflow.xcom(scene.run, TASK) or {}).get("job_statuses", [])
        if len(statuses) != JOBS:
            wrong.append(f"the result covers {len(statuses)} jobs")
        wrong += filter(None, (audit.wrong_verdict(each, runs.get(each["name"])) for each in statuses))

    def _count_orphans(self, patience):
        try:
            wait_for(lambda: not self._scene.live_jobs(), patience, interval=1)
        except AssertionError:
            self._tally.orphans += map(str, self._scene.live_jobs())

    def _runs(self):
        return {file.name: audit.parse_runs(file.read_text()) for file in (self._scene.folder / "runs").iterdir()}
