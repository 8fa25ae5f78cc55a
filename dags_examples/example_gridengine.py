"""Run an array of jobs on Grid Engine, two at a time, then reduce their results in a function."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.operators.gridengine import GridEngineOperator

with DAG("example_gridengine"):
    sweep = GridEngineOperator(
        task_id="sweep",
        conn_id="gridengine",
        job_defaults=Job(
            command='echo $(( (X - 1) * (X - 1) )) > "$HPC_OBJECTIVES"',
            resources=Resources(cpus=2, memory="1GB", walltime="10m"),
        ),
        jobs=[Job(name=f"x{x}", env={"X": x}) for x in range(3)],
        policy=Policy(max_concurrent=2, poll_interval=5),
    )

    @task.gridengine(conn_id="gridengine")
    def best(energies):
        return min(energies, key=energies.get)

    best(sweep.output["objectives"])
