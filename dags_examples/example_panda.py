"""Evaluate design points on the grid, one job each, and pick the one with the best objective."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.operators.panda import PandaOperator


def evaluate(radius, thickness):
    """Stands for a detector simulation. It runs on a grid node, so it imports what it needs itself."""
    import math

    return {"resolution": round(math.hypot(radius - 110, 10 * (thickness - 4)) + 1.5, 3)}


with DAG("example_panda"):

    @task
    def design_points():
        return [
            Job(name=f"r{radius}_t{thickness}", params={"radius": radius, "thickness": thickness})
            for radius in (90, 110)
            for thickness in (2, 4)
        ]

    evaluated = PandaOperator(
        task_id="evaluate",
        conn_id="panda",
        jobs=design_points(),
        job_defaults=Job(function=evaluate, resources=Resources(cpus=1, memory="2GB", walltime="1h")),
        policy=Policy(retry_max=1, poll_interval=5),
    )

    @task.panda(conn_id="panda", policy=Policy(poll_interval=5))
    def best(objectives):
        name = min(objectives, key=lambda name: objectives[name]["resolution"])
        return {"design": name, **objectives[name]}

    best(evaluated.output["objectives"])
