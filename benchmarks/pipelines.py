"""A run in which nothing has changed, beside Snakemake; and a job that gathers from many."""

import json
import os
import statistics
import subprocess
import time

from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks import packages
from benchmarks.tables import judged, table
from tests.rigs.slurm import SlurmRig

_JOBS = 10_000
_PACKED = {"pack": {"cpus": 2}}
_SNAKEFILE = """
rule all:
    input: expand("out/{n}.txt", n=range(config["jobs"]))

rule one:
    output: "out/{n}.txt"
    shell: "echo {wildcards.n} > {output}"
"""


def unchanged():
    jobs = [{"command": f"echo {n} > out.txt", "outputs": "out.txt"} for n in range(_JOBS)]
    with SlurmRig(wrapped=False) as cluster:
        first = _run(cluster, jobs, _PACKED, reuse_completed="any_run")[1]
        (cluster.folder / "out").mkdir()
        (cluster.folder / "Snakefile").write_text(_SNAKEFILE)
        for number in range(_JOBS):
            (cluster.folder / f"out/{number}.txt").write_text(f"{number}\n")

        def pair():
            seconds, result = _run(cluster, jobs, _PACKED, reuse_completed="any_run")
            if result.job_statuses != first.job_statuses:
                raise RuntimeError("A job has run again, or has another result")
            return seconds, _snakemake(cluster.folder, _JOBS) - _snakemake(cluster.folder, 1)

        ours, theirs = map(statistics.median, zip(*(pair() for _ in range(3)), strict=True))
    return table(
        ["Seconds for 10,000 jobs that need not run", "Ours", "Snakemake", "Ratio, at most 0.5"],
        ["Beyond the program's start", f"{ours:.1f}", f"{theirs:.1f}", judged(ours / theirs, most=0.5)],
    )


def gathering():
    figures = []
    with SlurmRig() as cluster:
        for count in (1000, _JOBS):
            joint = {"command": 'cat */n | wc -l >"$HPC_OBJECTIVES"', "inputs": {"jobs": "s*", "source": "n"}}
            jobs = [*({"name": f"s{n}", "command": "echo > n"} for n in range(count)), joint]
            used = time.process_time()
            last = _run(cluster, jobs, _PACKED)[1].job_statuses[-1]
            if last.objectives != count:
                raise RuntimeError(f"It has gathered {last.objectives} of {count} files")
            figures.append([1000 * each / count for each in (time.process_time() - used, last.metrics["run_seconds"])])
        cluster.reset()
        hook = _hook(cluster)
        hook.cancel_stage(hook.submit_stage("plain", [job | {"resources": {"queue": "down"}} for job in jobs]))
        sbatch = len(cluster.faults.calls("sbatch"))
    titles = ("The hook's CPU in ms", "Milliseconds to place its file")
    return table(
        ["For each parent", "Of 1,000", "Of 10,000", "Target"],
        *(
            [title, f"{few:.2f}", f"{many:.2f}", f"1.5 times: {judged(many / few, most=1.5)}"]
            for title, few, many in zip(titles, *figures, strict=True)
        ),
        ["`sbatch` in all, without packing", "", sbatch, f"12: {judged(sbatch, most=12, digits=0)}"],
    )


def _hook(cluster):
    os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(cluster.connection())
    return SlurmHook("benchmark", cluster.folder / "ledgers")


def _run(cluster, jobs, policy, **options):
    began = time.perf_counter()
    if not (result := _hook(cluster).run_stage("pipeline", jobs, policy, **options)).success:
        raise RuntimeError(result.error_message)
    return time.perf_counter() - began, result


def _snakemake(folder, count):
    words, began = [packages.snakemake(), "-c1", "--config", f"jobs={count}"], time.perf_counter()
    done = subprocess.run(words, cwd=folder, env={"HOME": folder}, capture_output=True, text=True, check=True)
    if "Nothing to be done" not in done.stdout + done.stderr:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began
