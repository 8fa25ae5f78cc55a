"""Run a cluster of jobs on HTCondor, then reduce their results in a function."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.operators.htcondor import HTCondorOperator

with DAG("example_htcondor"):
    sweep = HTCondorOperator(
        task_id="sweep",
        conn_id="htcondor",
        job_defaults=Job(
            command='echo $(( (X - 1) * (X - 1) )) > "$HPC_OBJECTIVES"',
            resources=Resources(cpus=2, memory="1GB", walltime="10m"),
        ),
        jobs=[Job(name=f"x{x}", env={"X": x}) for x in range(3)],
        policy=Policy(poll_interval=5),
    )

    @task.htcondor(conn_id="htcondor")
    def best(energies):
        return min(energies, key=energies.get)

    best(sweep.output["objectives"])
