"""What each job and each task costs, beside the least that does the same."""

import json
import os
import resource
import statistics
import subprocess
import tarfile
import time
from datetime import datetime
from pathlib import Path

from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks.tables import judged, table
from tests.rigs.airflow import AirflowRig
from tests.rigs.slurm import SlurmRig
from tests.scale.stages import folder_of, ledger_of

_JOBS, _INPUTS, _SCRIPTS = 200, 10_000, 2000
_DOWN = {"resources": {"queue": "down"}}
_DAG = """
from datetime import timedelta

from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG, BaseOperator

from airflow_hpc_provider.operators.slurm import SlurmOperator


class Defers(BaseOperator):
    def execute(self, context):
        self.defer(trigger=TimeDeltaTrigger(timedelta(0)), method_name="resume")

    def resume(self, context, event):
        pass


with DAG("floor"):
    Defers(task_id="task")
with DAG("ours"):
    SlurmOperator(task_id="task", conn_id="cluster", command="true")
"""


def overheads():
    with SlurmRig(wrapped=False) as cluster:
        os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(cluster.connection())
        hook = SlurmHook("benchmark", cluster.folder / "ledgers")
        rows = [_files(hook), _wrapper(cluster, hook), _inputs(cluster, hook), _scripts(cluster, hook)]
    return table(["", "Ours", "Floor", "Target"], *rows)


def instant():
    seconds = {"floor": [], "ours": []}
    with SlurmRig(wrapped=False) as cluster, AirflowRig(connections={"cluster": cluster.connection()}) as airflow:
        airflow.write_dag("instant.py", _DAG)
        for name in [*seconds] * 6:
            if airflow.wait_for_run(run := airflow.trigger(name)) != "success":
                raise RuntimeError(airflow.failures(run))
            (task,) = airflow.tasks(run)
            start, end = (datetime.fromisoformat(task[key]) for key in ("start_date", "end_date"))
            seconds[name].append((end - start).total_seconds())
    floor, ours = (statistics.median(each[1:]) for each in seconds.values())
    return table(
        ["Seconds for a task", "Ours, with one instant job", "One that only defers and resumes", "Ratio, at most 1.5"],
        ["Median of five", f"{ours:.1f}", f"{floor:.1f}", judged(ours / floor, most=1.5)],
    )


def _files(hook):
    def left(count):
        result = hook.run_stage("files", [{"command": "true"}] * count)
        return len(list(Path(result.job_statuses[0].work_dir).parents[2].rglob("*")))

    each = (left(42) - left(2)) / 40
    return [
        "Files and folders left by a job that writes nothing",
        f"{each:g}",
        1,
        f"3: {judged(each, most=3, digits=0)}",
    ]


def _wrapper(cluster, hook):
    launch = _launcher(cluster, hook, [{"command": "true", **_DOWN}] * _JOBS)
    ours = _cpu(lambda: [launch(element) for element in range(1, _JOBS + 1)]) / _JOBS * 1000
    floor = _cpu(lambda: [subprocess.run(["bash", "-c", "true"], check=True) for _ in range(_JOBS)]) / _JOBS * 1000
    return [
        "The wrapper's CPU in ms, beside a bare bash",
        f"{ours:.1f}",
        f"{floor:.1f}",
        f"6: {judged(ours, most=6, digits=1)}",
    ]


def _inputs(cluster, hook):
    folder = cluster.folder / "inputs"
    for number in range(_INPUTS):
        (folder / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (folder / str(number // 100) / f"{number}.txt").write_text(f"{number}\n")
    with tarfile.open(archive := cluster.folder / "inputs.tar", "w") as tar:
        tar.add(folder, "inputs")
    launch = _launcher(cluster, hook, [{"command": "test -e inputs/99/9999.txt", "inputs": str(folder), **_DOWN}] * 3)
    pairs = []
    for element in (1, 2, 3):
        (target := cluster.folder / f"unpacked{element}").mkdir()
        pairs.append((_timed(launch, element), _timed(subprocess.check_call, ["tar", "-xf", archive, "-C", target])))
    return _ratio(
        "Seconds to place 10,000 small inputs, beside `tar -x`", *map(statistics.median, zip(*pairs, strict=True)), 3
    )


def _scripts(cluster, hook):
    (folder := cluster.folder / "scripts").mkdir()
    for number in range(_SCRIPTS):
        (folder / f"{number}.sh").write_text(f"#!/bin/bash\n#SBATCH -p down -J s{number}\necho {number}\n")
    cluster.reset()
    floor = _timed(cluster.run, "bash", "-c", f'for script in {folder}/*.sh; do sbatch "$script"; done')
    cluster.reset()
    ours = _timed(hook.submit_stage, "scripts", [{"script": f"{folder}/*.sh"}])
    return _ratio("Seconds to submit 2,000 scripts, beside a loop of `sbatch`", ours, floor, 1.5)


def _launcher(cluster, hook, jobs):
    """Runs an element of a queued array, as a node would."""
    ledger = ledger_of(hook, hook.submit_stage("bench", jobs))
    root, (submission,) = folder_of(ledger), ledger.submissions
    env = {**cluster.env, "SLURM_ARRAY_JOB_ID": submission.native_id, "HOME": str(root)}
    script = root / layout.launcher(submission.token)
    return lambda element: subprocess.run(
        ["bash", script], env={**env, "SLURM_ARRAY_TASK_ID": str(element)}, check=True
    )


def _ratio(title, ours, floor, most):
    return [title, f"{ours:.2f}", f"{floor:.2f}", f"{most} times: {judged(ours / floor, most=most)}"]


def _timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def _cpu(call):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    call()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
