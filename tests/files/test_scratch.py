"""Jobs that work on their node's own disk."""

import os
from pathlib import Path

import pytest

from airflow_hpc_provider._core.model.scratch import margin_for
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.files.trees import read, said, write

plain = pytest.mark.parametrize("policy", [FAST | {"poll_interval": 0.2}], ids=["plain"])


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "node's disk").mkdir()
    return tmp_path / "node's disk"


def test_only_outputs_and_what_children_take_come_back(run, disk):
    make = "mkdir -p out/empty; cat in.txt > tmp; ln -s ../tmp out/r; echo 2 > handed; echo 3 > new.txt; pwd"
    given = {"text": "1", "path": "in.txt"}
    jobs = run(
        p={"command": make, "scratch": "$DISK/x", "env": {"DISK": disk}, "inputs": given, "outputs": ["out", "*.txt"]},
        c={"command": "cat handed", "scratch": True, "inputs": {"job": "p", "source": "handed"}},
        fails={"command": "echo 4 | tee r litter; false", "scratch": disk, "outputs": "r"},
        forgets={"command": "true", "scratch": disk, "inputs": given, "outputs": "in.txt"},
        unset={"command": "true", "scratch": "${NO_SUCH_DISK}/x"},
        nowhere={"command": "true", "scratch": "/dev/null/x"},
        removes={"command": 'rm -rf "${PWD%/*}"', "scratch": disk},
    )

    assert jobs["p"].stdout.startswith(f"{disk}/x/airflow-hpc-")
    assert jobs["p"].outputs == {"out/r": "1", "new.txt": "3\n"}
    assert read(jobs["p"].work_dir) == {"out/r": "1", "new.txt": "3\n", "handed": "2\n"}
    assert Path(jobs["p"].work_dir, "out/empty").is_dir()
    assert (said(jobs)["c"], said(jobs)["forgets"]) == ("2", "missing_output")
    assert (jobs["fails"].outputs, read(jobs["fails"].work_dir)) == ({"r": "4\n"}, {"r": "4\n"})
    assert "NO_SUCH_DISK is not set" in jobs["unset"].message
    assert "no folder can be made in /dev/null/x" in jobs["nowhere"].message
    assert "was removed while it ran" in jobs["removes"].message
    assert list(disk.rglob("*")) == [disk / "x"]


def test_slices_and_retries_find_the_whole_folder_as_they_left_it(run, disk):
    steps = """case $HPC_ATTEMPT in
        1) echo 1 > early.txt; echo changed >> edited.txt; rm gone; mkdir .state; pwd > .state/where
           : > litter; exit 85;;
        2) ls litter; rm litter; exit 7;;
        3) [ "$(cat .state/where)" = "$PWD" ]; ls;;
    esac"""
    inputs = [{"text": "", "path": path} for path in ("edited.txt", "same.txt", "gone")]

    (job,) = run(
        {"continue_on": 85, "retry_max": 1}, a={"command": steps, "scratch": disk, "inputs": inputs, "outputs": "*.txt"}
    ).values()

    assert job.stdout.split() == ["early.txt", "edited.txt", "same.txt"]
    assert job.outputs == read(job.work_dir) == {"early.txt": "1\n", "edited.txt": "changed\n"}
    assert list(disk.iterdir()) == []


def test_a_job_is_warned_and_stopped_ahead_of_its_walltime(run, disk):
    command = "trap 'echo warned > state' USR1; [ $HPC_SLICE = 2 ] && cat state; sleep 60 & wait || wait"
    job = {"command": command, "scratch": disk, "outputs": "state", "resources": {"walltime": "4s"}}

    (job,) = run({"continue_on": "timeout", "max_slices": 2, "warn_before": "1s"}, a=job).values()

    assert (job.reason, job.stdout, job.outputs) == ("timeout", "warned\n", {"state": "warned\n"})
    assert job.message.startswith("was stopped 2 s before its walltime")
    assert [margin_for(each) for each in (None, 120, 3600, 86400)] == [0, 30, 360, 900]


def test_a_packed_job_is_stopped_ahead_of_its_allocations_walltime_and_goes_on(hook, disk):
    job = {"command": "cat state || { echo 1 > state; sleep 60; }", "scratch": disk}

    (job,) = hook.run_stage("s", [job], FAST | {"pack": {"cpus": 1, "walltime": "6s"}}).job_statuses

    assert (job.status, job.stdout, [each["reason"] for each in job.history]) == ("completed", "1\n", ["timeout"])


def test_files_that_cannot_come_back_fail_the_job_and_stay_on_the_node(run, disk, tmp_path, monkeypatch):
    tar = "#!/bin/bash\ntrap '' XFSZ; [[ $* != *returning* ]] || ulimit -f 4\nPATH=/usr/bin:/bin exec tar \"$@\"\n"
    write(tmp_path, {"bin/tar": tar})
    (tmp_path / "bin/tar").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    job = run(a={"command": "seq 100000 > r", "scratch": disk, "outputs": "r"})["a"]

    assert (job.reason, job.outputs) == ("exit_code", {})
    assert "could not be brought back" in job.message
    assert read(job.message.split("They stay in ")[1].rpartition(" on ")[0])["r"].endswith("100000\n")


@plain
def test_a_killed_attempt_starts_afresh_and_its_folder_is_removed(run, disk):
    command = 'cat in; [ "$HPC_ATTEMPT" = 2 ] || { rm in; kill -KILL $PPID; }'
    job = {"command": command, "scratch": disk, "inputs": {"text": "1", "path": "in"}}

    assert said(run({"retry_max": 1, "retry_on": ["exit_code", "lost", "cancelled"]}, a=job)) == {"a": "1"}
    assert list(disk.iterdir()) == []


@plain
@pytest.mark.parametrize(
    ("job", "rules", "words"),
    [
        ({"scratch": "local"}, {}, "must be True, or a folder on the node"),
        ({"working_dir": "here"}, {}, "in scratch or in a working_dir"),
        ({"resources": {"walltime": "10m"}}, {"warn_before": "9m"}, "stopped 60 s before its walltime"),
    ],
)
def test_what_cannot_work_in_scratch_is_refused(run, job, rules, words):
    with pytest.raises(InvalidStage, match=words):
        run(rules, a={"command": "true", "scratch": True} | job)


def test_a_job_that_is_added_later_can_take_only_what_was_kept(hook):
    stage_id = hook.submit_stage("s", [{"name": "p", "command": "touch a b", "scratch": True, "outputs": "a"}], FAST)

    with pytest.raises(InvalidStage, match="keeps only its outputs from scratch"):
        hook.add_jobs(stage_id, [{"command": "true", "inputs": {"job": "p", "source": "b"}}])
    hook.add_jobs(stage_id, [{"command": "cat a", "inputs": {"job": "p", "source": "a"}}])
    assert finish(hook, stage_id).success


def test_a_script_for_slurm_works_there_and_keeps_its_logs(slurm, make_hook, disk):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK))
    script = '#SBATCH -o my.log\ncd "$SLURM_SUBMIT_DIR"; pwd; echo $HPC_SLICE >> r; [ $HPC_SLICE = 2 ] || exit 85'

    result = hook.run_stage("s", [{"command": script, "scratch": disk, "outputs": "r"}], FAST | {"continue_on": 85})

    (job,) = result.job_statuses
    assert (job.outputs, job.stdout.startswith(str(disk))) == ({"r": "1\n2\n"}, True)
    assert read(job.work_dir).keys() == {"r", "my.log"}
    for more, words in (({"resources": {"nodes": 2}}, "on one node"), ({"command": "#SBATCH -a 1-2\n:"}, "own array")):
        with pytest.raises(InvalidStage, match=words):
            hook.run_stage("s", [{"command": "true", "scratch": True} | more], FAST)
