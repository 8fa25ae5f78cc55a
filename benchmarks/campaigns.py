"""Stages that grow, and chains, beside the ideal schedule for the same jobs."""

import functools
import heapq
import inspect
import json
import os
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

from airflow_hpc_provider import Job
from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks.tables import judged, table
from tests.rigs.airflow import AirflowRig
from tests.rigs.slurm import SlurmRig

_CHAINS = 30


def propose(progress):
    made = len(progress.params)
    numbers = range(made, min(made + 8 - len(progress.live), 40))
    return [{"command": f"sleep {8 + n * 3 % 5}", "params": {"seconds": 8 + n * 3 % 5}} for n in numbers]


def campaigns():
    with SlurmRig() as cluster, tempfile.TemporaryDirectory() as state:
        os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(cluster.connection())
        hook = SlurmHook("benchmark", state)
        search, ideal_search = _timed(lambda: hook.run_stage("search", propose=propose)), _ideal_search()
        cluster.reset()
        steps = [[2 + (n + 2 * step) % 7 for step in range(3)] for n in range(_CHAINS)]
        jobs = [
            Job(name=f"{n}.{step}", command=f"sleep {seconds}", after=[f"{n}.{step - 1}"] if step else [])
            for n, chain in enumerate(steps)
            for step, seconds in enumerate(chain)
        ]
        chains, ideal_chains = _timed(lambda: hook.run_stage("chains", jobs)), max(map(sum, steps))
        sbatch = len(cluster.faults.calls("sbatch"))
        gap = _deferred_gap(cluster)
    return table(
        ["", "Ours", "Ideal", "Target"],
        [
            "40 trials by `propose`, hook, seconds",
            f"{search:.1f}",
            ideal_search,
            f"at most 1.25 times: {judged(search / ideal_search, most=1.25)}",
        ],
        [
            "The same deferred: median seconds from an end to the next submission",
            f"{gap:.1f}",
            0,
            f"at most 5: {judged(gap, most=5)}",
        ],
        [
            "30 chains of three steps, seconds",
            f"{chains:.1f}",
            ideal_chains,
            f"at most 1.5 times: {judged(chains / ideal_chains, most=1.5)}",
        ],
        ["Their calls of `sbatch`", sbatch, 3, f"3: {judged(sbatch, most=3, digits=0)}"],
    )


def adding():
    figures = {}
    with SlurmRig(wrapped=False) as cluster, tempfile.TemporaryDirectory() as state:
        os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(cluster.connection())
        hook = SlurmHook("benchmark", state)
        began, stage_id = time.monotonic(), hook.submit_job(Job(command="true"))
        for count in range(2, 5001):
            hook.add_jobs(stage_id, [Job(command="true")])
            if count in (500, 5000):
                completed = sum(job.status == "completed" for job in hook.as_completed(stage_id))
                if completed != count:
                    raise RuntimeError(f"{completed} of {count} jobs have completed")
                stored = sum(file.stat().st_size for file in Path(state).rglob("*.json"))
                figures[count] = (time.monotonic() - began) / count, stored / count
    return table(
        ["For each job", "At 500", "At 5,000", "Ratio, at most 1.5"],
        *(
            [title, f"{few:.{digits}f}", f"{many:.{digits}f}", judged(many / few, most=1.5)]
            for title, digits, few, many in zip(
                ("Seconds", "Bytes stored"), (3, 0), figures[500], figures[5000], strict=True
            )
        ),
    )


def chain():
    figures = []
    with SlurmRig(wrapped=False) as cluster, tempfile.TemporaryDirectory() as state:
        os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(cluster.connection())
        hook = SlurmHook("benchmark", state)
        for count in (1000, 10_000):
            jobs = [Job(name=f"j{n}", command="true", after=[f"j{n - 1}"] if n else []) for n in range(count)]
            used = time.process_time()
            seconds = _timed(functools.partial(hook.run_stage, "chain", jobs, {"pack": {"cpus": 2}}))
            packed, began, used = (seconds, time.process_time() - used), time.monotonic(), time.process_time()
            hook.submit_stage("chain", [{**job, "resources": {"queue": "down"}} for job in jobs])
            plain = time.monotonic() - began, time.process_time() - used
            cluster.reset()
            figures.append([1000 * each / count for each in (*packed, *plain)])
    titles = (
        "Packed: milliseconds",
        "The hook's CPU in ms",
        "Not packed: milliseconds to submit",
        "The hook's CPU in ms",
    )
    return table(
        ["For each job", "Of 1,000", "Of 10,000", "Ratio, at most 1.5"],
        *(
            [title, f"{few:.2f}", f"{many:.2f}", judged(many / few, most=1.5)]
            for title, few, many in zip(titles, *figures, strict=True)
        ),
    )


def _timed(run):
    began = time.monotonic()
    if not (result := run()).success:
        raise RuntimeError(result.error_message)
    return time.monotonic() - began


def _ideal_search():
    ends = [0] * 8
    for n in range(40):
        heapq.heapreplace(ends, ends[0] + 8 + n * 3 % 5)
    return max(ends)


def _deferred_gap(cluster):
    source = (
        "from airflow.sdk import DAG\nfrom airflow_hpc_provider.operators.slurm import SlurmOperator\n"
        f"{inspect.getsource(propose)}\n"
        'with DAG("search"):\n    SlurmOperator(task_id="search", conn_id="cluster", propose=propose)\n'
    )
    with AirflowRig(connections={"cluster": cluster.connection()}) as airflow:
        airflow.write_dag("search.py", source)
        run = airflow.trigger("search")
        if airflow.wait_for_run(run, 900) != "success":
            raise RuntimeError(airflow.failures(run))
        metrics = [job["metrics"] for job in airflow.xcom(run, "search")["job_statuses"]]
    ends, submissions = (
        sorted(datetime.fromisoformat(each[key]).timestamp() for each in metrics) for key in ("end_time", "submit_time")
    )
    return statistics.median(sent - end for end, sent in zip(ends, submissions[8:], strict=False))
