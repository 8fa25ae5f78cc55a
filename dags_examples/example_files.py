"""Send files to a job, let a later one work on its results in place, and bring two outputs home."""

from airflow.sdk import DAG

from airflow_hpc_provider import Job
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("example_files", params={"results": "/tmp/example_files"}):
    scale = SlurmOperator(
        task_id="scale",
        conn_id="cluster",
        job=Job(
            command="""awk -F';' -v OFS=';' -v k="$(cat factor)" 'NR > 1 { $2 *= k } 1' samples.csv > scaled.csv""",
            inputs=["files/samples.csv", {"text": "10", "path": "factor"}],
            outputs=[{"path": "scaled.csv", "format": "csv"}],  # to XCom, as rows
        ),
    )

    scale >> SlurmOperator(
        task_id="pack",
        conn_id="cluster",
        job=Job(
            name="pack",
            command="gzip < scaled.csv > scaled.csv.gz",
            working_dir="{{ ti.xcom_pull('scale')['job_statuses'][0]['work_dir'] }}",
            outputs=[{"path": "*.gz", "download_to": "{{ params.results }}"}],  # or s3://conn_id@bucket/folder
        ),
    )
