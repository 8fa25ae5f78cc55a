"""A job is the same job, and keeps its result, only while nothing that it can see has changed."""

import pytest

from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.sources.freeze import Cluster, freeze
from airflow_hpc_provider._core.staging.storage import Storage


@pytest.fixture
def digests(tmp_path):
    (tmp_path / "run.sh").write_text("true")

    def digests(*jobs):
        frozen = freeze(job_specs(jobs), Storage(tmp_path, None), Cluster(), lambda _: None, single=False)
        return {job.name: job.digest for job in frozen}

    return digests


@pytest.mark.parametrize("word", ["$HPC_JOB_INDEX", "$HPC_JOB_NAME"])
@pytest.mark.parametrize("place", ["inline", "file", "across chunks", "source_dir", "env", "args"])
def test_jobs_that_swap_places_are_new_only_if_they_can_tell(digests, tmp_path, place, word):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/part.py").write_text(f"def f(): return '{word}'")
    (tmp_path / "long").write_text(" " * (1024**2 - 5) + word)
    job = {
        "inline": {"command": "sh in", "inputs": {"text": word, "path": "in"}},
        "file": {"command": "true", "inputs": ["run.sh", "code"]},
        "across chunks": {"command": "true", "inputs": "long"},
        "source_dir": {"function": "part:f", "source_dir": "code"},
        "env": {"command": 'eval "$DO"', "env": {"DO": word}},
        "args": {"script": "run.sh", "args": [word]},
    }[place]
    a, b = {**job, "name": "a"}, {**job, "name": "b"}
    kept = digests(a, b).items() & digests(b, a).items()
    assert len(kept) == (0 if "INDEX" in word else 2)


def test_other_arguments_make_another_job(digests):
    found = [digests({"script": "run.sh", "args": args})["job_0"] for args in (None, [], [""], ["a b"], ["a", "b"])]
    assert found[0] == found[1]
    assert len(set(found)) == 4
