"""Train at three learning rates through clusterx, then pick the best in a function on the platform."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.operators.clusterx import ClusterxOperator

with DAG("example_clusterx"):
    train = ClusterxOperator(
        task_id="train",
        conn_id="clusterx",
        job_defaults=Job(
            command='echo "training at 1e-$RATE"; echo $(( (RATE - 4) * (RATE - 4) )) > "$HPC_OBJECTIVES"',
            resources=Resources(gpus=1, cpus=4, memory="16GB", walltime="10m", options={"priority": 4}),
        ),
        jobs=[Job(name=f"1e-{rate}", env={"RATE": rate}) for rate in (3, 4, 5)],
        policy=Policy(poll_interval=10),
    )

    @task.clusterx(conn_id="clusterx")
    def best(losses):
        return min(losses, key=losses.get)

    best(train.output["objectives"])
