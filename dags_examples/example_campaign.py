"""Fit a decay rate with Optuna, eight trials at a time on Slurm, and prune the poor ones.

The study is built again from the stage's own results and reports at each call, so it needs no database and survives
any restart. Workers need ``pip install optuna``.
"""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Progress, Prune, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator

TRIALS, AT_ONCE = 24, 8

EVALUATE = Job(
    inputs=["campaign/measurements.csv", "campaign/misfit.awk"],
    command='awk -v rate="$RATE" -v pause="$PAUSE" -f misfit.awk measurements.csv > "$HPC_OBJECTIVES"',
    env={"PAUSE": 0.2},
    resources=Resources(cpus=1, memory="200MB", walltime="5m"),
)


def propose(progress: Progress, *, prunes: bool = True) -> list[Job | Prune]:
    import optuna
    from optuna.trial import TrialState

    made, ended = len(progress.params), {job.name: job for job in progress.ended}
    space = {"rate": optuna.distributions.FloatDistribution(0.05, 1.0)}
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=made, n_startup_trials=AT_ONCE),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=2) if prunes else optuna.pruners.NopPruner(),
    )
    poor = []
    for name, params in progress.params.items():
        study.enqueue_trial(params)
        trial, is_poor = study.ask(space), False
        for report in progress.reports.get(name, []):
            trial.report(report["error"], report["step"])
            is_poor = is_poor or trial.should_prune()
        if name not in ended:
            poor += [Prune(name)] if is_poor else []
        elif ended[name].status == "completed":
            study.tell(trial, ended[name].objectives["error"])
        else:
            study.tell(trial, state=TrialState.PRUNED if ended[name].reason == "pruned" else TrialState.FAIL)
    numbers = range(made, min(made + AT_ONCE - len(progress.live), TRIALS))
    trials = {number: study.ask(space).params for number in numbers}
    return poor + [Job(name=f"trial_{n}", params=params, env={"RATE": params["rate"]}) for n, params in trials.items()]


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
        policy=Policy(poll_interval=2, retry_max=1, min_success_ratio=0.8, cleanup="on_success"),
        retries=2,
    )
    report(search.output["objectives"])
