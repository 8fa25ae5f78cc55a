import gzip

from tests.conftest import QUICK


def test_example_scripts(airflow, run_example, slurm):
    run = run_example("example_scripts", cluster=slurm.connection(**QUICK))

    result = airflow.xcom(run, "as_they_are")
    heat, _ = result["job_statuses"]
    assert sorted(heat["stdout"].splitlines()) == ["rank 0 is warm", "rank 1 is warm"]
    assert result["artifacts"] == {f"mesh/level-{n}.txt": f"{{{{ this is not Jinja }}}} level {n}\n" for n in (1, 2, 3)}


def test_example_functions(airflow, run_example, slurm):
    run = run_example("example_functions", cluster=slurm.connection(**QUICK))

    assert len(set(airflow.xcom(run, "estimate", "objectives").values())) == 4
    assert airflow.xcom(run, "average") == 3.14


def test_example_files(airflow, run_example, slurm, tmp_path):
    run = run_example("example_files", {"results": str(tmp_path)}, cluster=slurm.connection(**QUICK))

    rows = [{"sample": "a", "mass": "20"}, {"sample": "b", "mass": "50"}]
    assert airflow.xcom(run, "scale")["artifacts"] == {"job_0/scaled.csv": rows}
    assert gzip.decompress((tmp_path / "pack/scaled.csv.gz").read_bytes()) == b"sample;mass\na;20\nb;50\n"
