"""Inputs, outputs and cleanup, on real Slurm."""

import os
from pathlib import Path

import fsspec
import pytest
from airflow.sdk.io import attach

from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for

LISTING = "find . -type f | sort | xargs -d '\\n' grep -H ''"


@pytest.fixture
def hook(slurm, make_hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_hook(SlurmHook, slurm.connection(**QUICK))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_inputs_of_every_kind_reach_the_jobs_folder(hook, tmp_path):
    odd = "-it's é [1] $x.txt"
    write(tmp_path, {"data/a.csv": "a", "data/deep/b.csv": "b", "data/c.txt": "c", odd: "odd", "tool": "echo ran"})
    (tmp_path / "tool").chmod(0o755)
    cases = {
        "file": (["data/a.csv", odd], {"a.csv": "a", odd: "odd"}),
        "renamed": ({"source": "data/a.csv", "path": "in/x"}, {"in/x": "a"}),
        "folder": ("data", {"data/a.csv": "a", "data/c.txt": "c", "data/deep/b.csv": "b"}),
        "contents": ({"source": "data/deep", "path": "."}, {"b.csv": "b"}),
        "glob": ("data/**/*.csv", {"a.csv": "a", "deep/b.csv": "b"}),
        "text": ({"text": "$HOME `é`", "path": "t"}, {"t": "$HOME `é`"}),
        "url": ([f"file://{tmp_path}/data/*.txt", f"file://{tmp_path}/data/deep"], {"c.txt": "c", "deep/b.csv": "b"}),
    }
    jobs = [{"name": name, "command": LISTING, "inputs": inputs} for name, (inputs, _) in cases.items()]

    *listed, tool = hook.run_stage("inputs", [*jobs, {"command": "./tool", "inputs": "tool"}]).job_statuses

    seen = {job.name: dict(line[2:].split(":") for line in job.stdout.splitlines()) for job in listed}
    assert seen == {name: files for name, (_, files) in cases.items()}
    assert tool.stdout == "ran\n"


def test_outputs_come_as_values_or_as_locations_and_are_never_cut(hook, tmp_path):
    large = budget.INLINE_EACH + 1
    command = rf"""
        printf 'a\r\n==> b <==\n' > 'a é.txt'; : > empty; mkdir -p d/e; echo 1 > d/1.log; echo 2 > d/e/2.log
        printf '\xef\xbb\xbf{{"x": nan}}' > r.json; echo 'x: [1]' > r.yaml; printf 'a;b\r\n1,5;2\r\n' > r.csv
        printf '\0\1' > binary; head -c {large} /dev/zero | tr '\0' x > large
    """
    parsed = [{"path": f"r.{kind}", "format": kind} for kind in ("json", "yaml", "csv")]
    optional = {"path": "absent*", "required": False}
    jobs = [
        {"command": command, "outputs": ["*.txt", "empty", "d", "binary", "large", optional, *parsed]},
        {"command": command, "outputs": [{"path": path, "download_to": "got"} for path in ("d/**/*.log", "binary")]},
        {"command": "touch a", "outputs": ["a", "b*"]},
        {"command": "echo oops > r.json", "outputs": parsed[:1]},
        {"command": "echo partial > a; exit 1", "outputs": ["a", "b"]},
        {"command": "touch {1..1200}.dat", "outputs": "*.dat"},
    ]

    result = hook.run_stage("outputs", jobs)

    inline, downloaded, missing, broken, failed, many = result.job_statuses
    assert inline.outputs == {
        "a é.txt": "a\n==> b <==\n",
        "empty": "",
        "d/1.log": "1\n",
        "d/e/2.log": "2\n",
        "r.json": {"x": "NaN"},
        "r.yaml": {"x": [1]},
        "r.csv": [{"a": "1,5", "b": "2"}],
        "binary": {"location": f"{inline.work_dir}/binary", "size": 2},
        "large": {"location": f"{inline.work_dir}/large", "size": large},
    }
    assert result.artifacts["job_0/d/1.log"] == "1\n"
    assert downloaded.outputs["d/e/2.log"] == {"location": f"{tmp_path}/got/job_1/d/e/2.log", "size": 2}
    assert [Path(each["location"]).read_bytes() for each in downloaded.outputs.values()] == [b"\0\1", b"1\n", b"2\n"]
    assert (missing.reason, missing.message) == ("missing_output", "did not write the required output 'b*'")
    assert broken.reason == "bad_output"
    assert "'r.json' is not valid JSON" in broken.message
    assert (failed.reason, failed.outputs) == ("exit_code", {"a": "partial\n"})
    assert len(many.outputs) == 1200


def test_an_object_store_gives_inputs_and_takes_outputs(slurm, hook, tmp_path):
    server = slurm.sshd
    login = {"username": server.login, "key_filename": str(server.key_file), "allow_agent": False}
    store = fsspec.filesystem("sftp", host=server.host, port=server.port, **login)
    attach("sftp", conn_id="lab", fs=store)
    write(tmp_path, {"bucket/in/a.txt": "a\n", "bucket/in/more/b.txt": "b\n"})
    (tmp_path / "bucket/in/large").write_bytes(bytes(5 * 2**20))
    url = f"sftp://lab@{tmp_path}/bucket"
    job = {
        "command": "cat a.txt in/more/b.txt > both; head -c 2000000 in/large > noise",
        "inputs": [f"{url}/in/*.txt", f"{url}/in"],
        "outputs": [
            {"path": "both", "download_to": f"file://{tmp_path}/near"},
            {"path": "noise", "download_to": f"{url}/out"},
        ],
    }

    try:
        (status,) = hook.run_stage("stores", [job]).job_statuses
    finally:
        store.client.close()

    assert status.outputs == {
        "both": {"location": f"file://{tmp_path}/near/job_0/both", "size": 4},
        "noise": {"location": f"{url}/out/job_0/noise", "size": 2_000_000},
    }, status.stderr
    assert (tmp_path / "near/job_0/both").read_text() == "a\nb\n"
    assert os.listdir(tmp_path / "bucket/out/job_0") == ["noise"]  # noqa: PTH208
    assert (tmp_path / "bucket/out/job_0/noise").read_bytes() == Path(status.work_dir, "noise").read_bytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": "absent.dat"}, "No file matches the input 'absent.dat'"),
        ({"inputs": "nostore://bucket/key"}, "Install the Airflow provider"),
        ({"outputs": {"path": "a", "download_to": "nostore://bucket"}}, "Install the Airflow provider"),
        ({"inputs": [{"text": text, "path": "a"} for text in "12"]}, "two different inputs"),
        ({"outputs": "../a"}, "outside the job's working folder"),
    ],
)
def test_a_mistake_in_files_is_refused_before_anything_is_submitted(slurm, hook, fields, message):
    with pytest.raises(InvalidStage, match=message):
        hook.run_stage("refused", [{"command": "true", **fields}])
    assert not slurm.faults.calls("sbatch")


def test_a_download_that_cannot_be_stored_is_tried_again_without_running_the_job_again(slurm, hook, tmp_path):
    (tmp_path / "got").write_text("a file is in the way")
    stage = hook.submit_stage("blocked", [{"command": "echo 1 > a", "outputs": {"path": "a", "download_to": "got"}}])

    def ended():
        return hook.check_stage_status(stage).status == "completed"

    with pytest.raises(HpcError, match=r"Could not download .*/a to got"):
        wait_for(ended)
    (tmp_path / "got").unlink()
    wait_for(ended)

    assert (tmp_path / "got/job_0/a").read_text() == "1\n"
    assert len(slurm.faults.calls("sbatch")) == 1


def test_a_later_stage_works_on_an_earlier_ones_files_and_cleanup_takes_only_its_own(slurm, hook):
    (first,) = hook.run_stage("earlier", [{"command": "echo 41 > state"}]).job_statuses
    later = {"command": "echo $(($(cat state) + 1)) | tee next", "working_dir": first.work_dir, "outputs": "next"}

    result = hook.run_stage("later", [later, {"command": "mkdir a; touch a/b; chmod 500 a"}], {"cleanup": "on_success"})

    assert result.artifacts == {"job_0/next": "42\n"}
    assert sorted(path.name for path in Path(first.work_dir).iterdir()) == ["next", "state"]
    assert (slurm.work_dir / f"earlier-{first.stage_id[:12]}").exists()
    assert not (slurm.work_dir / f"later-{result.job_statuses[0].stage_id[:12]}").exists()


@pytest.mark.parametrize("command", ["#!/bin/bash\n#SBATCH --export=NONE\nprintf '\\0' > out", "echo > out; false"])
def test_cleanup_keeps_a_folder_that_failed_or_that_xcom_points_into(slurm, make_hook, tmp_path, command):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    hook = make_hook(SlurmHook, slurm.connection(**QUICK, work_dir=str(tmp_path / "link")))

    (job,) = hook.run_stage("kept", [{"command": command, "outputs": "out"}], {"cleanup": "on_success"}).job_statuses

    assert Path(job.work_dir, "out").exists()


def test_many_inputs_join_what_a_shared_working_folder_holds(hook, tmp_path):
    files = {f"data/{folder}{number}": "new" for folder in ("", ".hidden/", "-old/", "é/") for number in range(5)}
    write(tmp_path, files)
    write(tmp_path / "shared", {"data/-old/0": "old", "data/-old/kept": "old"})
    job = {"command": "cat data/-old/0 data/.hidden/4", "inputs": "data", "working_dir": str(tmp_path / "shared")}

    result = hook.run_stage("inputs", [job] * 4)

    assert [each.stdout for each in result.job_statuses] == ["newnew"] * 4
    found = {
        str(p.relative_to(tmp_path / "shared")): p.read_text() for p in (tmp_path / "shared").rglob("*") if p.is_file()
    }
    assert found == {**files, "data/-old/kept": "old", "data/-old/0.~1~": "old"}


def test_a_job_that_succeeds_in_silence_leaves_only_its_folder_and_its_record(hook):
    quiet, loud, failed = hook.run_stage("s", [{"command": each} for each in ("true", "echo hi", "false")]).job_statuses

    def left(job):
        return sorted(path.name for path in Path(job.work_dir).parent.iterdir())

    assert (left(quiet), left(loud), quiet.stdout, quiet.stderr) == (["work"], ["1.out", "work"], "", "")
    assert "1.payload" in left(failed)
    assert [path.name for path in Path(quiet.work_dir).parents[2].glob("tokens/*/*.log")] == ["3.log"]
