"""One short run of random faults. To run it, add `RandomFaults` to a subclass of `Contract`.

HPC_FAULT_SEED gives another run, and HPC_FAULT_STAGES a longer one.
"""

import os
import random
import time
from collections import Counter

from airflow_hpc_provider import Job, Policy
from tests.contract.suite import FAST, Trace, finish, is_alive
from tests.rigs.waiting import wait_for

# What a payload exits with, at its first and its second attempt.
KINDS = {"good": (0, 0), "flaky": (3, 0), "bad": (3, 4)}
FAULTS = ("lost_reply", "status_fails", "status_garbage", "new_hook")


def job(name, codes, trace):
    """It writes down its start, waits for `trace.go`, and writes down how it is about to end."""
    me = '"$HPC_JOB_NAME" "$HPC_ATTEMPT"'
    return Job(
        name=name,
        command=f"echo {me} $$ >> {trace.here}/starts; {trace.wait}; "
        f"code=$((HPC_ATTEMPT == 1 ? {codes[0]} : {codes[1]})); echo {me} $code >> {trace.here}/ends; exit $code",
    )


def duplicates(trace):
    starts = Counter(tuple(line.split()[:2]) for line in trace.lines("starts"))
    return [start for start, count in starts.items() if count > 1]


def wrong_verdicts(trace, result, kinds, killed):
    """A kill may stop a job at any point, even after its last line. So then only a false success is wrong."""
    ends = {(name, int(attempt)): int(code) for name, attempt, code in map(str.split, trace.lines("ends"))}
    wrong = []
    for status, kind in zip(result.job_statuses, kinds, strict=True):
        code = ends.get((status.name, status.attempts))
        told = (status.status, status.return_code, status.attempts)
        right = {"good": ("completed", 0, 1), "flaky": ("completed", 0, 2), "bad": ("failed", 4, 2)}[kind]
        ran_on = (status.name, status.attempts + 1) in ends
        if ran_on or (status.status == "completed" and code != 0) or (not killed and (told, code) != (right, right[1])):
            wrong.append((status.name, told, status.reason, code))
    return wrong


def orphans(trace):
    return [line for line in trace.lines("starts") if is_alive(int(line.split()[2]))]


class RandomFaults:
    def test_random_faults_break_no_promise(self, hook, site, tmp_path):
        seed = int(os.environ.get("HPC_FAULT_SEED", "1"))
        chance, traces, found = random.Random(seed), [], {"duplicates": [], "wrong verdicts": []}
        try:
            for number in range(int(os.environ.get("HPC_FAULT_STAGES", "2"))):
                traces.append(trace := Trace(tmp_path / f"trace{number}"))
                killed = number % 2 == 1
                kinds = chance.sample([*KINDS, *chance.choices(list(KINDS), k=2)], k=5)
                jobs = [job(f"{kind}{at}", KINDS[kind], trace) for at, kind in enumerate(kinds)]
                if not killed or chance.random() < 0.5:
                    site.lose_next_reply()
                stage_id = hook.submit_stage(f"s{number}", jobs, Policy(FAST, retry_max=1))
                wait_for(lambda: hook.check_stage_status(stage_id) and trace.lines("starts"))  # noqa: B023

                steps = chance.sample([*FAULTS, "go"], k=len(FAULTS) + 1)
                if killed:
                    steps.insert(chance.randint(0, steps.index("go")), "kill")
                print(f"seed {seed}, stage {number}: {kinds} meet {steps}")
                for step in steps:
                    hook = self._inflict(step, hook, site, stage_id, trace, chance)
                    hook.check_stage_status(stage_id)
                found["wrong verdicts"] += wrong_verdicts(trace, finish(hook, stage_id), kinds, killed)
            # A twin may still be on its way out, and only then can its run be counted.
            wait_for(lambda: not site.live_jobs(), message=lambda: f"orphans to leave the queue: {site.live_jobs()}")
            wait_for(lambda: not any(map(orphans, traces)), message=lambda: f"orphans: {list(map(orphans, traces))}")
            found["duplicates"] = [each for trace in traces for each in duplicates(trace)]
            assert found == {"duplicates": [], "wrong verdicts": []}
        finally:
            site.mend()
            for trace in traces:
                trace.go()
            hook._close()

    @staticmethod
    def _inflict(step, hook, site, stage_id, trace, chance):
        """Returns the hook to go on with."""
        if step == "new_hook":
            hook._close()
            return site.hook_class(hook.conn_id, state_dir=hook.state_dir)
        if step.startswith("status"):
            site.break_status(step == "status_garbage")
            for _ in range(chance.randint(2, 4)):
                time.sleep(0.3)
                hook.check_stage_status(stage_id)
            site.mend()
        else:
            {"lost_reply": site.lose_next_reply, "kill": site.kill_from_outside, "go": trace.go}[step]()
        return hook
