"""Learn a curve from as few simulations as will do: simulate where the model is least sure, until it is sure."""

from airflow.sdk import DAG

from airflow_hpc_provider import Job, Progress
from airflow_hpc_provider.operators.slurm import SlurmOperator

TOLERANCE = 0.03


def simulate(x):
    import math

    return math.tanh(6 * x)


def propose(progress: Progress) -> list[Job]:
    """The model joins the known points by lines, and is unsure around a point that it did not foresee."""
    if not progress.params:
        return [point(x) for x in (0.0, 0.5, 1.0)]
    known = {progress.params[job.name]["x"]: job.objectives for job in progress.ended if job.status == "completed"}
    jobs = []
    for x in known.keys() - {0.0, 1.0}:
        # Each point halves an interval, whose ends its binary fraction gives.
        step = 1 / x.as_integer_ratio()[1]
        ends = [known.get(x - step), known.get(x + step)]
        if None not in ends and abs(known[x] - sum(ends) / 2) > TOLERANCE:
            jobs += [point(x - step / 2), point(x + step / 2)]
    return [job for job in jobs if job["name"] not in progress.params]


def point(x: float) -> Job:
    return Job(name=f"x_{x}", function=simulate, params={"x": x})


with DAG("example_active_learning"):
    SlurmOperator(task_id="learn", conn_id="cluster", propose=propose)
