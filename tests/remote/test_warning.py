"""`warn_before` on a real Slurm. One table of cases runs against both the wrapper and the runner."""

import sys
from pathlib import Path

import pytest

from airflow_hpc_provider import Job, Resources
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK

SOLVER = """
import os, signal, sys, time
rank = os.environ.get("SLURM_PROCID", "0")
def save(*_):
    time.sleep(1)
    with open("saved", "a") as file:
        file.write(rank + "\\n")
    os._exit(85)
if sys.argv[1] == "handles":
    signal.signal(signal.SIGUSR1, save)
if sys.argv[1] == "waits":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    save(signal.sigwait([signal.SIGUSR1]))
time.sleep(100)
"""
SRUN = "unset SLURM_MEM_PER_CPU; srun --overlap --mem=100M"
RANKS = f"{SRUN} --cpus-per-task=1 --ntasks=2"
SAVED, KILLED = ("exit_code", 85), ("timeout", 138)
# The first slice's command, how it ends, and who has saved by then.
CASES = {
    "srun": (f"{RANKS} $SOLVER handles", SAVED, "01"),
    "plain_srun": (f"{SRUN} $SOLVER handles", SAVED, "0"),
    "exit_trap": (f"trap 'echo bye' EXIT; {RANKS} $SOLVER handles | cat", SAVED, "01"),
    "own_trap": ("trap : EXIT; trap 'echo s >saved; exit 85' USR1; $SOLVER handles & wait", SAVED, "s"),
    "sigwait": ("$SOLVER waits", SAVED, "0"),
    "deaf": ("$SOLVER deaf", KILLED, ""),
    "deaf_ranks": (f"{RANKS} $SOLVER deaf", KILLED, ""),
    "goes_on": (f"{RANKS} $SOLVER deaf || echo never mind", ("timeout", 0), ""),
}


@pytest.mark.parametrize("pack", [None, Resources(cpus=32)], ids=["plain", "packed"])
def test_the_warning_reaches_every_rank_or_counts_as_the_time_limit(slurm, make_hook, tmp_path, pack):
    (tmp_path / "solver.py").write_text(SOLVER)
    shared = {
        "env": {"SOLVER": f"{sys.executable} -S {tmp_path}/solver.py"},
        "resources": Resources(cpus=2, walltime="2m"),
    }
    texts = {name: f'[ "$HPC_SLICE" = 1 ] || exec touch saved\n{case[0]}' for name, case in CASES.items()}
    jobs = [Job(name=name, command=text, **shared) for name, text in texts.items()]
    if not pack:
        jobs.append(Job(name="script", command=f"#!/bin/bash\n#SBATCH --ntasks=2\n{texts['goes_on']}", **shared))
    policy = {"poll_interval": 0.5, "continue_on": [85, "timeout"], "warn_before": "112s", "pack": pack}

    result = make_hook(SlurmHook, slurm.connection(**QUICK)).run_stage("s", jobs, policy, timeout=90)

    assert result.success, result.error_message
    for job in result.job_statuses:
        saved = "".join(sorted(Path(job.work_dir, "saved").read_text().split()))
        endings = [(each["reason"], each["return_code"]) for each in job.history]
        assert (job.name, *endings, saved) == (job.name, *CASES.get(job.name, CASES["goes_on"])[1:])


def test_a_job_that_the_warning_has_killed_says_so(slurm, make_hook):
    jobs = [Job(command=text, resources=Resources(walltime="1m")) for text in ("sleep 60", "kill -USR1 $$")]

    result = make_hook(SlurmHook, slurm.connection(**QUICK)).run_stage(
        "s", jobs, {"poll_interval": 0.5, "warn_before": "57s"}
    )

    warned, unwarned = result.job_statuses
    assert (warned.reason, unwarned.reason) == ("timeout", "exit_code")
    assert "does not handle USR1" in warned.message
