"""One stage, the faults that its seed draws for it, and what came of it."""

import contextlib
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
# The numbers of the job that is a function, of the one that gathers, and of the one that `propose` prunes.
_FUNCTION, _GATHERER, _PRUNED = JOBS - 3, JOBS - 1, 5
_RULES = "retry_policy=ExceptionRetryPolicy([RetryRule(exceptions.StageFailed, RetryAction.FAIL)])"
_PROPOSE = """
def propose(progress):
    from airflow_hpc_provider import Prune
    fresh = [job for job in {jobs!r}[: 8 + 3 * len(progress.ended)] if job["name"] not in progress.params]
    return fresh + [Prune(name) for name in progress.live if name in progress.reports]
"""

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
ORDERED = "job stopped and rerun"
MARKS = ("marked", "marked while no triggerer runs", "marked during submit", "marked after submit")
AT_THE_END = (*MARKS, "worker killed while collecting", *[None] * 7)


class _Name(str):
    """Stands in the DAG's file without quotes."""

    __repr__ = str.__str__


class Trial:
    """`triggerers` is a lock, for whoever stops or starts one."""

    def __init__(self, scene, seed, index, triggerers):
        random = Random(f"{seed}/{index}")
        self._scene, self._random, self._triggerers = scene, random, triggerers
        self._kind = list(KINDS)[(index + index // len(AT_SUBMIT)) % len(KINDS)]
        self._tally = Tally(stages=Counter([self._kind]))
        self._clears, self._stopped = 0, []
        self._doomed = random.choice([0, 0, 1])
        self._delivery = ("download_to", "publish_to")[index % 2]
        self._ratio = random.choice([0.9, 1])
        # Chains of three, and a job after each that is held.
        chains = {n: n - 7 for n in range(_HELD + 7, JOBS - _HELD)} | {JOBS - 1 - n: n for n in range(_HELD)}
        self._parents = chains if self._kind == "chains" else {}
        self._gatherer = _GATHERER if self._kind in ("array", "packed") else None
        self._pruned = _PRUNED if self._kind == "propose" else None
        self._below_doomed = {f"j{n}" for n in (_HELD + 7, _HELD + 14) if self._parents and self._doomed}
        self._jobs = [self._job(number) for number in range(JOBS)]
        # Dealt from shuffled packs, so that any twelve trials in a row meet them all.
        first, last = (
            Random(f"{seed} {pack}").sample(pack, len(pack))[index % len(pack)] for pack in (AT_SUBMIT, AT_THE_END)
        )
        if last in MARKS and not scene.airflow.sweeps:
            last = "marked while watched"
        # The verdicts that propose has seen are final, so its jobs cannot be rerun.
        middle = random.sample([*WHILE_WATCHED, *[ORDERED] * (self._kind != "propose")], 2)
        self._faults = [first, *middle, last]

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
        all_runs = self._runs()
        # A mark may come before some jobs have run, and those prove nothing.
        self._tally.jobs = len(all_runs) if last in MARKS else JOBS
        for name, runs in all_runs.items():
            self._tally.runs += len(runs)
            self._tally.duplicates += audit.duplicates(name, runs, self._clears, self._stopped)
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
        elif index == self._pruned:
            work = """echo '{"run": '$run'}' >>"$HPC_REPORTS"; sleep 900; code=5"""
        elif index == self._gatherer:
            work += '; sort -n "$own"/all/*/value >"$own/taken"'
        elif index == _FUNCTION:
            pass
        elif self._random.random() < 0.04:
            work += '; [ "$HPC_ATTEMPT" != 1 ] || code=4'
        elif self._kind == "slices" and index % 3 == 0:
            work += '; [ "$HPC_SLICE" = 3 ] || code=85'
        inputs = []
        if index in self._parents:
            inputs = [{"job": f"j{self._parents[index]}", "source": "value", "path": "taken"}]
        elif index == self._gatherer:
            inputs = [{"jobs": "j*", "source": "value", "path": "all", "min_success_ratio": 0.9}]
        script = audit.PAYLOAD.format(folder=self._scene.folder, work=work)
        call = {"function": _Name("pickled"), "params": {"script": script}, "serializer": "pickle"}
        return {
            "name": f"j{index}",
            **(call if index == _FUNCTION else {"command": script}),
            "inputs": inputs,
            "outputs": {"path": "value", self._delivery: str(self._scene.folder / "delivered"), "save_as": "{job}"},
        }

    def _define(self, **more):
        policy = {"retry_max": 1, "max_concurrent": 8, "min_success_ratio": self._ratio, **KINDS[self._kind]}
        before, code, jobs = audit.FUNCTION, _RULES, self._jobs
        if self._kind == "propose":
            before, code, jobs = before + _PROPOSE.format(jobs=jobs), f"{code}, propose=propose", jobs[:_HELD]
        kills = sum(str(fault).startswith("worker killed") for fault in self._faults)
        self._scene.define(code, before=before, jobs=jobs, policy=policy, retries=kills, **more)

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
        elif kind == ORDERED:
            self._stop_and_rerun("j0")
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

    def _stop_and_rerun(self, name):
        scene = self._scene

        def runs():
            return [run for run in self._runs().get(name, ()) if scene.ledger()["stage_id"][:12] in run.stage]

        self._stopped.append(scene.wait(runs, f"{name} to start")[-1].id)
        scene.airflow.order(scene.run, TASK, "stop", [name])
        scene.wait(lambda: f"a process of {name}" not in self._left_running(), f"{name} to stop")

        def is_rerun():
            # An order is passed over while the job has yet to leave the queue.
            scene.airflow.order(scene.run, TASK, "rerun", [name])
            with contextlib.suppress(AssertionError):
                return wait_for(lambda: runs()[-1].id not in self._stopped, 30, interval=1)
            return False

        scene.wait(is_rerun, f"{name} to run again")

    def _clear(self, until=None):
        """`until` is for a next try that is kept from deferring."""
        scene = self._scene
        number = scene.airflow.task(scene.run, TASK)["try_number"]
        self._clears += 1
        scene.clear()
        scene.wait(lambda: scene.airflow.task(scene.run, TASK)["try_number"] > number or self._state() == "failed")
        if self._state() == "failed" and scene.airflow.failed_it_while_queued(scene.run, TASK):
            # As the manual tells a user to.
            scene.clear()
        if until:
            scene.wait(until, "the next try to submit")
        else:
            scene.wait_for_state("deferred", try_number=number + 1)

    def _end(self, kind):
        scene = self._scene
        if kind and kind.startswith("marked"):
            self._mark(kind)
        else:
            if kind:
                scene.wait(self._only_the_held_are_left, "all but the held jobs to end")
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

    def _mark(self, kind):
        scene, state = self._scene, self._random.choice(["failed", "success"])
        time.sleep(self._random.uniform(0, 10))
        if kind.endswith("submit"):
            held = scene.faults.hang("sbatch", run_first="after" in kind)
            self._clear(until=lambda: held.ran if "after" in kind else held.fired)
            scene.mark(state)
            time.sleep(self._random.uniform(0, 10))
            held.lift()
            scene.wait(lambda: held.ran, "the held sbatch")
        elif "no triggerer" in kind:
            with self._triggerers:
                for each in list(scene.airflow.triggerers):
                    each.kill()
                scene.mark(state)
                scene.airflow.start_triggerer()
        else:
            if kind.endswith("watched"):
                # With no sweeper, only a triggerer that has the task can cancel its jobs.
                scene.wait(self._only_the_held_are_left, "all but the held jobs to end")
                scene.wait_until_watched()
            scene.mark(state)
        self._count_orphans(patience=120)
        # A worker that has yet to hear of the mark may still send jobs.
        time.sleep(5 * scene.airflow.sweeps)
        self._count_orphans(patience=0 if self._tally.orphans else 120)

    def _state(self):
        return self._scene.airflow.task_state(self._scene.run, TASK)

    def _only_the_held_are_left(self):
        """With those that wait for them. Until then a worker may be due."""
        scene, others = self._scene, range(_HELD, self._gatherer or JOBS - _HELD * bool(self._parents))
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
            fate = {"doomed_parent": name in self._below_doomed, "pruned": name == f"j{self._pruned}"}
            wrong += filter(None, [audit.wrong_verdict(each, runs.get(name), **fate)])
            if each["status"] == "completed":
                line = [int(name[1:])]
                while line[0] in self._parents:
                    line.insert(0, self._parents[line[0]])
                if line == [self._gatherer]:
                    good = (n for n in range(self._gatherer) if runs[f"j{n}"][-1].code == 0)
                    line[:0] = sorted(good, key=lambda n: runs[f"j{n}"][-1].id)
                wrong += audit.wrong_file(scene.folder / "delivered" / name, [runs[f"j{n}"] for n in line])

    def _count_orphans(self, patience):
        try:
            wait_for(lambda: not self._left_running(), patience, interval=1)
        except AssertionError:
            self._tally.orphans = self._left_running()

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
