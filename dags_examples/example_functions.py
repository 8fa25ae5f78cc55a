"""Run Python functions on compute nodes: many as one stage, then one as a task."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job
from airflow_hpc_provider.operators.slurm import SlurmOperator


def estimate_pi(seed, darts=100_000):
    import random  # inside, because only the function's own source is sent

    draw = random.Random(seed).random
    return 4 * sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(darts)) / darts


with DAG("example_functions"):
    estimates = SlurmOperator(
        task_id="estimate",
        conn_id="cluster",
        jobs=[Job(function=estimate_pi, params={"seed": seed}) for seed in range(4)],
    )

    @task.slurm(conn_id="cluster", job_defaults={"resources": {"memory": "1GB"}})
    def average(objectives, digits):
        return round(sum(objectives.values()) / len(objectives), digits)

    average(estimates.output["objectives"], digits=2)
