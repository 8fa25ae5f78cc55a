"""A DAG file, so that `dag.test()` finds these DAGs. The jobs are those of the object that it is called on."""

from airflow.sdk import DAG

from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator

OPERATORS = {"local": LocalOperator, "slurm": SlurmOperator}


def dag_of(scheduler, owner, **arguments):
    with DAG(f"{scheduler}_{owner}") as dag:
        OPERATORS[scheduler](task_id="stage", reuse_completed="any_run", **arguments)
    return dag


for scheduler in OPERATORS:
    for owner in ("first", "second"):
        globals()[f"{scheduler}_{owner}"] = dag_of(scheduler, owner, command="true")
