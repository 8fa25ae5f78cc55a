"""A per-sample pipeline, twice over, under a real Airflow on a real Slurm."""

import pytest

from tests.conftest import QUICK
from tests.pipelines import trees

DAG = """
from airflow.sdk import DAG

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.operators.slurm import SlurmOperator

HERE = {here!r}


def jobs_of(sample):
    reference = {{"job": "index", "source": "ref"}}
    # Like many aligners, it writes into the reference's folder. It begins its output before it may fail.
    yield Job(
        name=f"align_{{sample}}",
        command=f"echo {{sample}} >> ref/index; : > a.bam; grep -qv corrupt reads; cat ref/index reads > a.bam",
        inputs=[reference, {{"source": f"{{HERE}}/{{sample}}.fq", "path": "reads"}}],
        outputs={{"path": "a.bam", "download_to": f"{{HERE}}/results"}},
    )
    yield Job(
        name=f"call_{{sample}}",
        command="mkdir calls; for v in $(tail -n 1 a.bam); do cp ref/index calls/$v; done; : > a.bam",
        inputs=[reference, {{"job": f"align_{{sample}}", "source": "a.bam"}}],
        outputs={{"path": "calls", "download_to": f"{{HERE}}/results"}},
    )


with DAG("samples"):
    index = Job(name="index", command="mkdir ref; rev genome > ref/index", inputs=f"{{HERE}}/genome")
    SlurmOperator(
        task_id="stage",
        conn_id="samples",
        jobs=[index, *(job for sample in "abcd" for job in jobs_of(sample))],
        job_defaults=Job(setup=f"echo $HPC_JOB_NAME >> {{HERE}}/ran"),
        policy=Policy(min_success_ratio=0.7, poll_interval=1),
        reuse_completed="any_run",
    )
"""


@pytest.mark.timeout(900)
def test_samples_with_a_shared_reference_give_the_right_files_twice_over(airflow, slurm, tmp_path):
    def run(**reads):
        for sample, text in reads.items():
            (tmp_path / f"{sample}.fq").write_text(f"{text}\n")
        (tmp_path / "ran").write_text("")
        dag_run = airflow.trigger("samples")
        assert airflow.wait_for_run(dag_run, timeout=400) == "success", airflow.failures(dag_run)
        jobs = airflow.xcom(dag_run, "stage")["job_statuses"]
        files = {
            path: file.content.decode()
            for path, file in trees.read(tmp_path / "results").items()
            if not path.startswith(".airflow-hpc")
        }
        for job in (job for job in jobs if job["status"] == "completed"):
            for path, output in job["outputs"].items():
                assert output["location"] == f"{tmp_path}/results/{job['name']}/{path}"
        failed = {job["name"]: job["reason"] for job in jobs if job["reason"]}
        return sorted((tmp_path / "ran").read_text().split()), failed, files

    def results(**reads):
        aligned = {f"align_{sample}/a.bam": f"TGCA\n{sample}\n{text}\n" for sample, text in reads.items()}
        return aligned | {f"call_{s}/calls/{each}": "TGCA\n" for s, text in reads.items() for each in text.split()}

    (tmp_path / "genome").write_text("ACGT\n")
    airflow.add_connection("samples", slurm.connection(**QUICK))
    airflow.write_dag("samples.py", DAG.format(here=str(tmp_path)))

    ran, failed, files = run(a="v1", b="v1 v2 v3", c="corrupt", d="v4")

    assert ran == ["align_a", "align_b", "align_c", "align_d", "call_a", "call_b", "call_d", "index"]
    assert failed == {"align_c": "exit_code", "call_c": "upstream_failed"}
    assert files == results(a="v1", b="v1 v2 v3", d="v4") | {"align_c.failed/a.bam": ""}

    # One sample has fewer variants now, one has been mended, and one has been spoilt.
    ran, failed, files = run(b="v2", c="v5", d="corrupt")

    assert ran == ["align_b", "align_c", "align_d", "call_b", "call_c"]
    assert failed == {"align_d": "exit_code", "call_d": "upstream_failed"}
    files.pop("align_c.failed/a.bam", None)
    assert files == results(a="v1", b="v2", c="v5", d="v4") | {"align_d.failed/a.bam": ""}
