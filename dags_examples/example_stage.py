"""Prepare 20 jobs, run them on Slurm as one task, and reduce their results."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.operators.slurm import SlurmOperator

SIMULATE = """
if [ "$X" = 7 ] && [ "$HPC_ATTEMPT" = 1 ]; then
    echo "a passing fault, to show a retry" >&2
    exit 1
fi
echo $(( (X - 12) * (X - 12) + 3 )) > "$HPC_OBJECTIVES"
"""

with DAG("example_stage"):

    @task
    def prepare():
        return [Job(name=f"x{x}", env={"X": x}) for x in range(20)]

    sweep = SlurmOperator(
        task_id="sweep",
        conn_id="cluster",
        jobs=prepare(),
        job_defaults=Job(command=SIMULATE),
        policy=Policy(retry_max=1, poll_interval=5),
    )

    @task
    def reduce(objectives):
        best = min(objectives, key=objectives.get)
        return {"best": best, "value": objectives[best]}

    reduce(sweep.output["objectives"])
