"""Three steps for each sample, and a summary of them all, as one task. Slurm gets four submissions."""

from airflow.sdk import DAG

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.operators.slurm import SlurmOperator

SAMPLES = {"liver": "GATTACANNGC", "lung": "CCGGNTA", "skin": "ATATNNNG"}


def steps(sample: str, reads: str) -> list[Job]:
    return [
        Job(name=f"trim_{sample}", command="tr -d N < raw > trimmed", inputs={"text": reads, "path": "raw"}),
        Job(
            name=f"select_{sample}",
            command="tr -cd GC < trimmed > selected",
            inputs={"job": f"trim_{sample}", "source": "trimmed"},
        ),
        Job(
            name=f"count_{sample}",
            command=f'echo "{sample},$(wc -c < selected)" > count.csv',
            inputs={"job": f"select_{sample}", "source": "selected"},
        ),
    ]


SUMMARY = Job(
    name="summary",
    command="{ echo sample,gc; cat counts/*.csv; } > summary.csv",
    inputs=[{"job": f"count_{sample}", "source": "count.csv", "path": f"counts/{sample}.csv"} for sample in SAMPLES],
    outputs="summary.csv",
)

with DAG("example_pipeline"):
    SlurmOperator(
        task_id="samples",
        conn_id="cluster",
        jobs=[*(job for sample, reads in SAMPLES.items() for job in steps(sample, reads)), SUMMARY],
        policy=Policy(retry_max=1),
    )
