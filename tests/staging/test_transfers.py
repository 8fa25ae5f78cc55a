"""Large files, over a link that counts bytes and can be cut."""

import hashlib
import os
import tracemalloc
from pathlib import Path

import pytest

from airflow_hpc_provider._core.staging import upload
from airflow_hpc_provider._core.staging.bundles import LARGE
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs.link import Link
from tests.rigs.waiting import wait_for

MIB = 1024**2


@pytest.fixture
def link(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Link(slurm.sshd.port) as link:
        yield link


@pytest.fixture(params=["ssh", "openssh"])
def hook(request, slurm, link, make_hook):
    return make_hook(SlurmHook, {**slurm.connection(**QUICK, transport=request.param), "port": link.port})


def noise(name, size):
    data = os.urandom(size)
    Path(name).write_bytes(data)
    return hashlib.md5(data).hexdigest()


def test_shared_inputs_are_sent_once_and_transfers_go_on_from_where_they_were_cut(hook, link):
    size = 2 * LARGE
    sums = [noise("large", size), noise("small", MIB)]
    jobs = [{"command": "md5sum large small", "inputs": ["large", "small"]} for _ in range(4)]
    jobs[0]["outputs"] = {"path": "large", "download_to": "got", "allow_existing": True}
    link.cut_after(size * 3 // 4, "up")
    stage = hook.submit_stage("cut", jobs)
    assert link.cuts == 1

    link.cut_after(size * 3 // 4, "down")
    wait_for(lambda: hook.check_stage_status(stage).status == "completed")

    assert [job.stdout.split()[::2] for job in hook.get_stage_results(stage).job_statuses] == [sums] * 4
    assert link.cuts == 2
    assert size < min(link.sent.values()) <= max(link.sent.values()) < size * 1.4
    assert [path.name for path in Path("got/job_0").iterdir()] == ["large"]
    assert hashlib.md5(Path("got/job_0/large").read_bytes()).hexdigest() == sums[0]


def test_a_cut_in_the_archive_of_small_files_leaves_nothing_of_it(slurm, hook, link):
    digest = noise("small", 2 * MIB)
    link.cut_after(MIB, "up")

    (job,) = hook.run_stage("archive", [{"command": "md5sum small", "inputs": "small"}]).job_statuses

    assert (link.cuts, job.stdout.split()[0]) == (1, digest)
    wait_for(lambda: not list(slurm.work_dir.glob("archive-*/incoming.*")))


def test_no_half_file_has_the_final_name_while_the_cluster_is_out_of_reach(slurm, link, make_hook, monkeypatch):
    hook = make_hook(SlurmHook, {**slurm.connection(**QUICK), "port": link.port})
    job = {"command": f"head -c {8 * MIB} /dev/urandom > out", "outputs": {"path": "out", "download_to": "got"}}
    stage = hook.submit_stage("outage", [job])
    monkeypatch.setattr(upload, "_FRUITLESS_TRIES", 1)
    slurm.sshd.stop(drop_sessions=False)
    link.cut_after(4 * MIB, "down")

    wait_for(lambda: hook.check_stage_status(stage) and link.cuts)
    assert [path for path in Path("got").rglob("*") if path.is_file()] == []

    slurm.sshd.start()
    wait_for(lambda: hook.check_stage_status(stage).status == "completed")
    assert Path("got/job_0/out").stat().st_size == 8 * MIB


def test_a_file_is_never_held_in_memory(slurm, make_hook, tmp_path):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK))
    size = 96 * MIB
    with (tmp_path / "large").open("wb") as file:
        file.truncate(size)
    job = {
        "command": "touch large",
        "inputs": tmp_path / "large",
        "outputs": {"path": "large", "download_to": tmp_path},
    }

    tracemalloc.start()
    try:
        hook.run_stage("streams", [job])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (tmp_path / "job_0/large").stat().st_size == size
    assert peak < size / 3
