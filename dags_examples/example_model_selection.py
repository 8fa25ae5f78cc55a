"""Choose a classifier with scikit-learn, which the nodes need not have: fit some baselines, and tune a network.

The table passes from task to task as a DataFrame, and never leaves the cluster. Workers need ``pip install optuna``.
"""

from airflow.sdk import DAG, get_current_context, task

from airflow_hpc_provider import Job, Policy, Progress, Prune, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator

PACKAGES = ["scikit-learn==1.9.1", "pandas==3.1.2"]
SMALL = Job(env={"OMP_NUM_THREADS": 1}, resources=Resources(cpus=1, memory="1GB", walltime="10m"))
# The trials are short, so they share one place in the queue, and one import of their packages.
ALLOCATION = Resources(cpus=4, memory="4GB", walltime="30m")


def prepare(rows):
    import pandas as pd
    from sklearn.datasets import make_classification

    features, labels = make_classification(rows, 30, n_informative=12, n_clusters_per_class=4, random_state=0)
    return pd.DataFrame(features).add_prefix("x").assign(label=labels)


def split(table):
    from sklearn.model_selection import train_test_split

    return train_test_split(table.drop(columns="label"), table["label"], random_state=0)


def baseline(table, depth):
    from sklearn.tree import DecisionTreeClassifier

    train, test, labels, truth = split(table)
    return 1 - DecisionTreeClassifier(max_depth=depth, random_state=0).fit(train, labels).score(test, truth)


def network(table, rate, epochs):
    import json
    import os
    from pathlib import Path

    from sklearn.neural_network import MLPClassifier

    train, test, labels, truth = split(table)
    model = MLPClassifier((128, 128), learning_rate_init=rate, random_state=0)
    for epoch in range(1, epochs + 1):
        error = 1 - model.partial_fit(train, labels, classes=[0, 1]).score(test, truth)
        with Path(os.environ["HPC_REPORTS"]).open("a") as file:
            print(json.dumps({"epoch": epoch, "rate": rate, "error": error}), file=file)
    return {"rate": rate, "error": error}


def next_trials(progress: Progress, trials: int, at_once: int, *, prunes: bool = True) -> list[Job | Prune]:
    """The study is built again from the stage's results and reports, so it needs no database and survives restarts."""
    import optuna
    from optuna.trial import TrialState

    made, ended = len(progress.params), {job.name: job for job in progress.ended}
    space = {"rate": optuna.distributions.FloatDistribution(1e-6, 1, log=True)}
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=3) if prunes else optuna.pruners.NopPruner()
    study, wishes = optuna.create_study(pruner=pruner), []
    for name, params in progress.params.items():
        study.enqueue_trial({"rate": params["rate"]})
        trial, is_poor = study.ask(space), False
        for report in progress.reports.get(name, []):
            trial.report(report["error"], report["epoch"])
            is_poor = is_poor or trial.should_prune()
        if name not in ended:
            wishes += [Prune(name)] if is_poor else []
        elif ended[name].status == "completed":
            study.tell(trial, ended[name].objectives["error"])
        else:
            study.tell(trial, state=TrialState.PRUNED if ended[name].reason == "pruned" else TrialState.FAIL)
    for number in range(made, min(made + at_once - len(progress.live), trials)):
        # With a seed of its own, a random trial does not depend on when the others have ended.
        study.sampler = optuna.samplers.TPESampler(seed=number, n_startup_trials=12)
        wishes.append(Job(name=f"trial_{number}", function=network, params=study.ask(space).params))
    return wishes


def propose(progress: Progress) -> list[Job | Prune]:
    return next_trials(progress, get_current_context()["params"]["trials"], at_once=4)


@task
def choose(trees, networks):
    name = min(networks, key=lambda name: networks[name]["error"])
    return {"tree": min(trees), "network": networks[name]["error"], "trial": name}


with DAG(
    "example_model_selection", params={"rows": 20_000, "trials": 24, "epochs": 60}, render_template_as_native_obj=True
):
    on_the_cluster = {
        "conn_id": "cluster",
        "requirements": PACKAGES,
        "job_defaults": SMALL,
        "reuse_completed": "any_run",
    }
    table = task.slurm(serializer="pickle", **on_the_cluster)(prepare)("{{ params.rows }}")
    trees = task.slurm(**on_the_cluster)(baseline).partial(table=table).batch(depth=[2, 4, 8, 16])
    search = SlurmOperator(
        task_id="search",
        conn_id="cluster",
        propose=propose,
        job_defaults=Job(SMALL, requirements=PACKAGES, params={"table": table, "epochs": "{{ params.epochs }}"}),
        # A search that the budget ends has still found something.
        policy=Policy(pack=ALLOCATION, poll_interval=2, max_core_hours=4, min_success_ratio=0.5),
        reuse_completed="any_run",
        retries=2,
    )
    choose(trees, search.output["objectives"])
