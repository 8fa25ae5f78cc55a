"""Fit a decay rate with Optuna, eight trials at a time on Slurm. Workers need ``pip install optuna``.

The study is built again from the stage's own results at each call, so it needs no database and survives any restart.
"""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Progress, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator

TRIALS, AT_ONCE = 24, 8

EVALUATE = Job(
    inputs=["campaign/measurements.csv", "campaign/misfit.awk"],
    command='awk -v rate="$RATE" -f misfit.awk measurements.csv > "$HPC_OBJECTIVES"',
    resources=Resources(cpus=1, memory="200MB", walltime="5m"),
)


def propose(progress: Progress) -> list[Job]:
    import optuna

    made = len(progress.params)
    space = {"rate": optuna.distributions.FloatDistribution(0.05, 1.0)}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=made, n_startup_trials=AT_ONCE))
    study.add_trials(
        optuna.create_trial(params=progress.params[job.name], distributions=space, value=job.objectives["error"])
        for job in progress.ended
        if job.status == "completed"
    )
    numbers = range(made, min(made + AT_ONCE - len(progress.live), TRIALS))
    trials = {number: study.ask(space).params for number in numbers}
    return [Job(name=f"trial_{n}", params=params, env={"RATE": params["rate"]}) for n, params in trials.items()]


@task.slurm(
    conn_id="cluster",
    job_defaults=Job(name="report", outputs={"path": "fit.txt", "download_to": "{{ params.results }}"}),
)
def report(fits):
    import math
    from pathlib import Path

    rate = min(fits.values(), key=lambda fit: fit["error"])["rate"]
    Path("fit.txt").write_text(f"rate {rate:.2f} per second, half-life {math.log(2) / rate:.2f} s\n")
    return rate


with DAG("example_campaign", params={"results": "~/campaign-results"}):
    search = SlurmOperator(
        task_id="search",
        conn_id="cluster",
        propose=propose,
        job_defaults=EVALUATE,
        policy=Policy(retry_max=1, min_success_ratio=0.8, cleanup="on_success"),
        retries=2,
    )
    report(search.output["objectives"])
