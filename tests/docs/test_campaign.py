from pathlib import Path

import pytest


def test_search_finds_the_rate_and_brings_its_report_home(airflow, run_example, slurm, tmp_path):
    before = set(Path(slurm.work_dir).glob("search*"))
    run = run_example("example_campaign", {"results": str(tmp_path)}, cluster=slurm.connection())

    assert airflow.xcom(run, "report") == pytest.approx(0.37, abs=0.06)
    assert (tmp_path / "report/fit.txt").read_text().startswith("rate 0.")
    assert [job["attempts"] for job in airflow.xcom(run, "search")["job_statuses"]] == [1] * 24
    assert set(Path(slurm.work_dir).glob("search*")) == before
    assert not slurm.live_jobs()


def test_active_learning_simulates_where_the_curve_bends_and_stops(airflow, run_example, slurm):
    run = run_example("example_active_learning", cluster=slurm.connection())
    points = sorted(float(name[2:]) for name in airflow.xcom(run, "learn", "objectives"))
    assert [x for x in points if x >= 0.5] == [0.5, 0.75, 1.0]
    assert len(points) > 8


def test_pipeline_is_four_submissions_and_passes_its_files_on(airflow, run_example, slurm):
    run = run_example("example_pipeline", cluster=slurm.connection())
    assert airflow.xcom(run, "samples")["artifacts"] == {"summary/summary.csv": "sample,gc\nliver,4\nlung,4\nskin,1\n"}
    assert len(slurm.faults.calls("sbatch")) == 4
