"""Scan a bond length on Bohrium, then pick the best one there with a Python function.

The connection ``bohrium`` gives the access key, the project, an image with python3, and a machine type.
"""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.operators.bohrium import BohriumOperator

MORSE = """
import math, sys
length = float(sys.argv[1])
print(round(4.5 * (1 - math.exp(-1.9 * (length - 0.74))) ** 2 - 4.5, 4))
"""

with DAG("example_bohrium"):
    scan = BohriumOperator(
        task_id="scan",
        conn_id="bohrium",
        jobs=[Job(name=f"r{length}", env={"LENGTH": length}) for length in (0.6, 0.74, 0.9)],
        job_defaults=Job(
            command='python3 morse.py "$LENGTH" | tee energy.txt > "$HPC_OBJECTIVES"',
            inputs=[{"text": MORSE, "path": "morse.py"}],
            outputs=["energy.txt"],
            resources=Resources(cpus=2, walltime="10m", options={"on_demand": False, "max_reschedule_times": 2}),
        ),
        policy=Policy(retry_max=1, poll_interval=5),
    )

    @task.bohrium(conn_id="bohrium", policy={"poll_interval": 5})
    def lowest(energies):
        return min(energies, key=energies.get)

    lowest(scan.output["objectives"])
