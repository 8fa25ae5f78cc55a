"""Run an array of jobs on LSF, then reduce their results in a function on a GPU node."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.operators.lsf import LsfOperator

with DAG("example_lsf"):
    sweep = LsfOperator(
        task_id="sweep",
        conn_id="lsf",
        job_defaults=Job(
            command='echo $(( (X - 3) * (X - 3) )) | tee energy.txt > "$HPC_OBJECTIVES"',
            outputs=["energy.txt"],
            resources=Resources(cpus=2, memory="1GB", walltime="10m"),
        ),
        jobs=[Job(name=f"x{x}", env={"X": x}) for x in range(5)],
        policy=Policy(poll_interval=5),
    )

    @task.lsf(conn_id="lsf", job_defaults=Job(resources=Resources(queue="gpu", gpus=1)))
    def best(energies):
        return min(energies, key=energies.get)

    best(sweep.output["objectives"])
