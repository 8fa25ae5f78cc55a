"""Globs and `exclude`, for uploads and for files on the cluster."""

import os

import pytest

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.sources import remote_inputs
from airflow_hpc_provider._core.sources.freeze import Cluster, freeze
from airflow_hpc_provider._core.staging.reading import find_inputs
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.transports.local import LocalTransport
from airflow_hpc_provider.exceptions import InvalidStage
from tests.contract.suite import FAST
from tests.files.trees import said, write

FILES = ["a.csv", "b c[1].csv", "数据.tmp", ".git/HEAD", "build", "deep/build/x.o", "deep/d.csv", "deep/e.tmp"]
CASES = {
    "glob": ({"": "data/*.csv"}, "a.csv|b c[1].csv"),
    "deep glob": ({"": "data/**/*.csv", "path": "in"}, "in/a.csv|in/b c[1].csv|in/deep/d.csv"),
    "glob of folders": ({"": "d*/dee?"}, "data/deep/build/x.o|data/deep/d.csv|data/deep/e.tmp"),
    "nested matches": ({"": "data/deep/**"}, "build/x.o|d.csv|e.tmp"),
    "brackets in a name": ({"": "data/b c[1].csv"}, "b c[1].csv"),
    "at any depth": ({"": "data", "exclude": ["*.tmp", ".git", "build"]}, "data/a.csv|data/b c[1].csv|data/deep/d.csv"),
    "only folders": ({"": "data", "path": "in", "exclude": ["build/", ".*", "*.???"]}, "in/build"),
    "from the top": ({"": "data", "exclude": ["/*.*", "/build", "deep/*.csv", "**/*.o"]}, "data/deep/e.tmp"),
    "by its name": ({"": "data/*.csv", "exclude": "b c[1].csv"}, "a.csv"),
    "within matches": ({"": "data/[ad]*", "exclude": ["deep/build/**", "*.tmp"]}, "a.csv|deep/d.csv"),
}


def given(origin, folder, fields):
    return {origin: f"{folder}/{fields['']}"} | {key: value for key, value in fields.items() if key}


@pytest.mark.parametrize("origin", ["source", "remote"])
def test_a_job_gets_what_is_named_and_not_left_out(run, tmp_path, origin):
    write(tmp_path / "my files/data", dict.fromkeys(FILES, "x"))
    listing = "find -L . -type f -printf '%P\\n' | LC_ALL=C sort | paste -sd '|'"
    inputs = {name: given(origin, tmp_path / "my files", fields) for name, (fields, _) in CASES.items()}
    jobs = run(**{name: {"command": listing, "inputs": each} for name, each in inputs.items()})
    assert said(jobs) == {name: files for name, (_, files) in CASES.items()}


@pytest.mark.parametrize("origin", ["source", "remote"])
def test_only_the_files_that_a_job_gets_count_in_its_digest(hook, tmp_path, origin):
    def digests():
        inputs = [given(origin, tmp_path, each) for each in ({"": "data", "exclude": "*.tmp"}, {"": "data/*.csv"})]
        paths = [each[origin] for each in inputs]
        cluster = Cluster(inputs=portal.run(find_inputs(LocalTransport(Endpoint()), paths, paths[:1])))
        specs = job_specs([{"command": "true", "inputs": each} for each in inputs])
        return [job.digest for job in freeze(specs, Storage(tmp_path, None), cluster, lambda _: None, single=False)]

    write(tmp_path, {"data/a.csv": "1", "data/old.tmp": "1"})
    first = digests()
    write(tmp_path, {"data/old.tmp": "22", "data/new.tmp": "1"})
    os.mkfifo(tmp_path / "data/pipe.tmp")
    assert digests() == first
    write(tmp_path, {"data/b.csv": "1"})
    second = digests()
    write(tmp_path, {"data/b.csv": "22"})
    assert len({*first, *second, *digests()}) == 6


def test_what_cannot_be_selected_is_refused(hook, tmp_path, monkeypatch):
    write(tmp_path, {f"data/{name}": "x" for name in "abc"})
    monkeypatch.setattr(remote_inputs, "_MOST_LINKS", 2)
    for each, message in [
        ({"remote": f"{tmp_path}/data/*.csv"}, r"data/\*.csv is not there"),
        ({"remote": f"{tmp_path}/data/*"}, "takes 3 links.*Name a whole folder"),
        ({"remote": f"{tmp_path}/d*/../data/a"}, "would land outside"),
        ({"remote": f"{tmp_path}/data", "exclude": "*"}, "exclude leaves nothing"),
        ({"source": "data/*", "exclude": "?"}, "exclude leaves nothing"),
        ({"source": "data", "exclude": "!a"}, "'!a' cannot be left out"),
        ({"source": "data", "exclude": "../a"}, "'../a' cannot be left out"),
        ({"text": "x", "path": "a", "exclude": "a"}, "exclude is for an upload or a remote input"),
    ]:
        with pytest.raises(InvalidStage, match=message):
            hook.run_stage("s", [{"command": "true", "inputs": each}], FAST)
