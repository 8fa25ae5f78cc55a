"""Fit a decay rate on Slurm: three rounds of sweeps, each around the best point of the last, then a report."""

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator

EVALUATE = Job(
    inputs=["campaign/measurements.csv", "campaign/misfit.awk"],
    command="""
        # One job stumbles once, as some always do.
        if [ "$RATE" = 0.3 ] && [ "$HPC_ATTEMPT" = 1 ]; then echo "no licence is free" >&2; exit 75; fi
        awk -v rate="$RATE" -f misfit.awk measurements.csv > "$HPC_OBJECTIVES"
    """,
    resources=Resources(cpus=1, memory="200MB", walltime="5m"),
)


@task
def propose(fits, step):
    centre = min(fits.values(), key=lambda fit: fit["error"])["rate"] if fits else 0.5
    rates = [round(centre + step * offset, 4) for offset in range(-2, 3)]
    return [Job(name=f"rate_{rate}", env={"RATE": rate}) for rate in rates]


@task.slurm(
    conn_id="cluster",
    job_defaults=Job(name="report", outputs={"path": "fit.txt", "download_to": "{{ params.results }}"}),
)
def report(fits):
    import math
    from pathlib import Path

    rate = min(fits.values(), key=lambda fit: fit["error"])["rate"]
    Path("fit.txt").write_text(f"rate {rate} per second, half-life {math.log(2) / rate:.2f} s\n")
    return rate


with DAG("example_campaign", params={"results": "~/campaign-results"}):
    fits = None
    for number, step in enumerate([0.2, 0.05, 0.01], 1):
        sweep = SlurmOperator(
            task_id=f"sweep_{number}",
            conn_id="cluster",
            jobs=propose.override(task_id=f"propose_{number}")(fits, step),
            job_defaults=EVALUATE,
            policy=Policy(retry_max=1, poll_interval=5, cleanup="on_success"),
        )
        fits = sweep.output["objectives"]
    report(fits)
