"""Run a folder of existing sbatch scripts as they are, one job each."""

from airflow.sdk import DAG

from airflow_hpc_provider import Job, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("example_scripts"):
    SlurmOperator(
        task_id="as_they_are",
        conn_id="cluster",
        jobs=[Job(script="scripts/*.sbatch")],
        job_defaults=Job(
            resources=Resources(walltime="10m"),  # overrides their --time
            outputs=[{"path": "level-*.txt", "required": False}],
        ),
    )
