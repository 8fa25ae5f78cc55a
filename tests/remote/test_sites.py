"""Containers, modules and conda, all real."""

import pytest

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs import apptainer
from tests.rigs.logins import CONDA, conda_environment


def flavour():
    import os

    return os.environ["FLAVOUR"]


@pytest.fixture
def hook(slurm, make_hook):
    return make_hook(SlurmHook, slurm.connection(**QUICK))


def test_an_image_runs_the_job_under_apptainer(hook, tmp_path):
    inside = {
        "resources": {"image": apptainer.tiny_image(tmp_path)},
        "setup": f"PATH={apptainer.BIN}:$PATH",
        "env": {**apptainer.ENV, "WORD": "a b"},
        "inputs": {"text": "7", "path": "in"},
    }
    (tmp_path / "in").write_text("7")
    text = 'ls /in-container; [ ! -e /usr/bin/dpkg ] && echo "$WORD" > out; cat in > "$HPC_OBJECTIVES"'
    jobs = [
        {**inside, "command": text, "outputs": "out"},
        {**inside, "command": f"#!/bin/sh\n#SBATCH -c 2\n{text}", "outputs": "out", "working_dir": tmp_path / "own"},
        {**inside, "command": text, "outputs": "out", "inputs": {"source": tmp_path / "in", "mode": "link"}},
        {**inside, "command": text, "outputs": "out", "inputs": {"remote": tmp_path / "in"}},
        {**inside, "command": "exit 5"},
        {**inside, "command": "true", "setup": "PATH=/absent"},
    ]

    *good, failing, bare = hook.run_stage("contained", jobs).job_statuses

    for job in good:
        assert (job.status, job.objectives, job.outputs) == ("completed", 7, {"out": "a b\n"}), job.stderr
        assert "/in-container" in job.stdout
    assert failing.return_code == 5
    assert "needs apptainer" in bare.stderr


def test_setup_and_scripts_can_use_module(hook, tmp_path):
    (tmp_path / "solver").write_text("#%Module\nsetenv FLAVOUR loaded\n")
    load = [f"module use {tmp_path}", "module load solver"]
    say = 'echo "\\"$FLAVOUR\\"" > "$HPC_OBJECTIVES"'
    jobs = [
        {"setup": load, "command": say},
        {"setup": load, "function": flavour},
        {"command": "\n".join(["#!/bin/bash", "#SBATCH -c 1", "set -eu", *load, say])},
        {"setup": ["true", "module load absent"], "command": "echo ran"},
    ]

    *good, bad = hook.run_stage("modules", jobs).job_statuses

    assert [job.objectives for job in good] == ["loaded"] * 3, [job.stderr for job in good]
    assert (bad.reason, bad.stdout) == ("exit_code", "")
    assert "setup entry 2 failed" in bad.stderr


def test_setup_can_activate_a_conda_environment(hook, tmp_path):
    env = tmp_path / "env"
    conda_environment(env)
    job = {"function": flavour, "python": "python-of-env"}
    found = {"CONDA_EXE": CONDA}
    jobs = [
        {**job, "env": found, "setup": f"conda activate {env}"},
        {**job, "setup": [f"source {CONDA.parents[1]}/etc/profile.d/conda.sh", f"conda activate {env}"]},
        {**job, "env": found, "setup": "conda activate absent"},
    ]

    *good, bad = hook.run_stage("conda", jobs).job_statuses

    assert [job.objectives for job in good] == ["activated"] * 2, [job.stderr for job in good]
    assert "setup entry 1 failed" in bad.stderr
