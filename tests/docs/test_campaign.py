from pathlib import Path


def test_campaign_converges_retries_and_brings_its_report_home(airflow, run_example, slurm, tmp_path):
    before = set(Path(slurm.work_dir).glob("sweep*"))
    run = run_example("example_campaign", {"results": str(tmp_path)}, cluster=slurm.connection())

    assert airflow.xcom(run, "report") == 0.37
    assert (tmp_path / "report/fit.txt").read_text() == "rate 0.37 per second, half-life 1.87 s\n"
    attempts = {job["name"]: job["attempts"] for job in airflow.xcom(run, "sweep_1")["job_statuses"]}
    assert attempts == {"rate_0.1": 1, "rate_0.3": 2, "rate_0.5": 1, "rate_0.7": 1, "rate_0.9": 1}
    assert set(Path(slurm.work_dir).glob("sweep*")) == before
    assert not slurm.live_jobs()
