"""A few seeds. `python -m tests.pipelines --seeds 1-500` plays more."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest


def play(*arguments):
    """In a process of its own, since it has its own Airflow database, limits and user."""
    argv = [sys.executable, "-m", "tests.pipelines", *arguments]
    done = subprocess.run(argv, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return ast.literal_eval(re.search(r"In all: (\{.*\})", done.stdout)[1])


@pytest.mark.needs_no_daemon
def test_pipelines_give_the_references_values_and_files():
    tally = play("--seeds", "1-10")
    assert (tally["completed"] >= 15, tally["reused"] >= 1) == (True, True), tally


def test_pipelines_on_slurm():
    assert play("--scheduler", "slurm", "--seeds", "21-25")["completed"] >= 8
