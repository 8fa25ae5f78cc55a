import ast
import functools
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_hpc_provider._core.sources.functions import ship
from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK


def describe(point: dict[str, Path], scale: int | None = 2) -> list[str]:
    words: list[str] = [f"{point['x'] * scale} é", """a
  b"""]  # fmt: skip
    print(words[0])
    return words


def numbers():
    import numpy as np

    return {"array": np.eye(2, dtype="f4"), np.str_(3): np.bool_(True), "odd": [np.nan, -np.inf, np.float32("inf")]}


async def factorial(n):
    return n and n * await factorial(n - 1) or 1  # noqa: RUF021


def divide(by):
    return 1 / by


def unsendable():
    return object()


def closure(offset):
    def shifted(x):
        return x + offset

    return shifted


def oldest_python():
    """On the PATH or under pyenv; or else this one."""
    root = shutil.which("pyenv") and subprocess.check_output(["pyenv", "root"], text=True).strip()
    for minor in range(6, sys.version_info.minor):
        candidates = [
            shutil.which(f"python3.{minor}"),
            *Path(root or os.devnull).glob(f"versions/3.{minor}.*/bin/python"),
        ]
        for python in filter(None, candidates):
            if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return str(python)
    return sys.executable


@pytest.fixture
def hook(slurm, make_hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_hook(SlurmHook, slurm.connection(**QUICK))


def test_functions_run_on_the_nodes_own_python(hook, tmp_path, monkeypatch):
    (tmp_path / "lib/model").mkdir(parents=True)
    (tmp_path / "lib/model/__init__.py").write_text("G = 10\n")
    (tmp_path / "lib/model/fall.py").write_text("from model import G\ndef speed(t):\n    return G * t\n")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    speed = importlib.import_module("model.fall").speed
    jobs = {
        "old": {"function": describe, "params": {"point": {"x": 4}}, "python": oldest_python(), "env": {"LC_ALL": "C"}},
        "numpy": {"function": numbers, "setup": f"PATH={Path(sys.executable).parent}:$PATH"},
        "async": {"function": factorial, "params": {"n": 5}},
        "installed": {"function": "statistics:median", "params": {"data": [1, 9, 4]}},
        "by name": {"function": "model.fall:speed", "params": {"t": 2}, "source_dir": "lib"},
        "by object": {"function": speed, "params": {"t": 3}, "source_dir": "lib"},
    }

    result = hook.run_stage("functions", [{"name": name, **job} for name, job in jobs.items()])

    assert result.success, result.error_message
    assert {job.name: job.objectives for job in result.job_statuses} == {
        "old": ["8 é", "a\n  b"],
        "numpy": {"array": [[1, 0], [0, 1]], "3": True, "odd": ["NaN", "-Infinity", "Infinity"]},
        "async": 120,
        "installed": 4,
        "by name": 20,
        "by object": 30,
    }
    assert result.job_statuses[0].stdout == "8 é\n"


def test_a_failure_says_what_happened_on_the_node(hook):
    jobs = [
        {"function": divide, "params": {"by": 0}},
        {"function": unsendable},
        {"function": "absent:main"},
        {"function": divide, "python": "python0"},
    ]

    result = hook.run_stage("failing", jobs)

    assert [job.reason for job in result.job_statuses] == ["exit_code", "bad_output", "exit_code", "exit_code"]
    for text in ("in divide", "return 1 / by", "ZeroDivisionError", "object is not JSON", "'absent'", "python0"):
        assert text in result.error_message


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"function": lambda: 1}, "lambda cannot be sent.*with def"),
        ({"function": closure(1)}, "closure over offset.*through params"),
        ({"function": functools.partial(divide, 1)}, "is a partial"),
        ({"function": "no colon"}, "package.module:name"),
        ({"function": divide, "params": {"by": object()}}, "params must be JSON"),
        ({"function": "a:b", "source_dir": "absent"}, "is not a folder"),
    ],
)
def test_what_cannot_be_shipped_is_refused_with_the_remedy(slurm, hook, job, message):
    with pytest.raises(InvalidStage, match=message):
        hook.run_stage("refused", [job])
    assert not slurm.faults.calls("sbatch")


def test_what_is_shipped_is_python_3_6_and_keeps_its_f_strings():
    source = ship(describe, None).source
    for text in (source, remote_file("call_function.py"), remote_file("pickles.py")):
        ast.parse(text, feature_version=(3, 6))
    assert b"f\"{point['x'] * scale}" in source
