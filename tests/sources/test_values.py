"""A function's arguments and its value arrive intact, or are refused; and text beyond a limit is refused at once."""

import collections
import datetime
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pint
import pytest

from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.remote.call_function import plain
from airflow_hpc_provider._core.schedulers.gridengine import options as gridengine
from airflow_hpc_provider._core.schedulers.lsf import options as lsf
from airflow_hpc_provider._core.schedulers.pbs import options as pbs
from airflow_hpc_provider._core.schedulers.slurm import options as slurm
from airflow_hpc_provider._core.schedulers.unischeduler import options as unischeduler
from airflow_hpc_provider._core.sources.functions import encode_params
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST

Point = collections.namedtuple("Point", "x y")
RECORDS = np.array([(1, "2024-02-01")], dtype=[("n", "i4"), ("at", "M8[ns]")])


@pytest.mark.parametrize(
    ("value", "arrives"),
    [
        (np.array(["2024-02-01", "NaT"], "M8[D]"), ["2024-02-01", None]),
        (np.array([["2024-02-01T03:04:05.5", "NaT"]], "M8[ns]"), [["2024-02-01T03:04:05.500000", None]]),
        (np.datetime64("2024-02-01T00:00:00.000000001"), "2024-02-01T00:00:00.000000001"),
        (np.array("2024-02-01", "M8[ns]"), "2024-02-01T00:00:00"),
        (np.ma.array(np.array(["2024-02-01"] * 2, "M8[D]"), mask=[0, 1]), ["2024-02-01", None]),
        (pd.date_range("2024-02-01", periods=1), ["2024-02-01T00:00:00"]),
        (pd.Index(["a"]), ["a"]),
        ((np.float32(0.5), np.float64(2), Path("a"), datetime.date(2024, 2, 1)), [0.5, 2, "a", "2024-02-01"]),
    ],
)
def test_a_value_arrives_the_same_in_both_directions(value, arrives):
    assert json.loads(json.dumps(plain(value))) == json.loads(encode_params({"v": value}))["v"] == arrives


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ({"weights": {1: 9.0}}, "key of type int"),
        ([{None: 1}], "key of type NoneType"),
        ({(1, 2): 1}, "key of type tuple"),
        (np.array([1], "m8[ns]"), "lose its unit"),
        (np.timedelta64(1, "M"), "lose its unit"),
        (pd.Series({"a": 1}), "lose its labels"),
        (pd.DataFrame({"a": [1]}), "lose its labels"),
        (pd.MultiIndex.from_tuples([(1, 2)], names=["a", "b"]), "lose its labels"),
        (pint.Quantity(np.ones(2), "m"), "lose its unit"),
        (pint.Quantity(5, "percent"), "lose its unit"),
    ],
)
def test_what_would_lose_a_key_a_label_or_a_unit_is_refused_in_both_directions(value, said):
    with pytest.raises(TypeError, match=said):
        plain(value)
    with pytest.raises(InvalidStage, match=said):
        encode_params({"v": value})


@pytest.mark.parametrize(
    ("value", "returned"), [(RECORDS, [{"n": 1, "at": "2024-02-01T00:00:00"}]), (Point(1, 2), {"x": 1, "y": 2})]
)
def test_fields_come_back_by_name_and_are_no_argument(value, returned):
    assert plain(value) == returned
    with pytest.raises(InvalidStage, match="names of its fields"):
        encode_params({"v": value})


def train(again):
    import os
    import subprocess
    import sys

    rank = os.environ.get("RANK", "0")
    with Path(os.environ.setdefault("HERE", str(Path.cwd())), "ranks").open("a") as file:
        print(rank, *sys.argv[1:], file=file)
    if rank == "0":
        command = [sys.executable, *sys.argv] if again == "argv" else sys.orig_argv
        second = subprocess.Popen([*command, "--rank=1"], env={**os.environ, "RANK": "1"}, cwd="/")
        return [second.wait(), Path(os.environ["HPC_OBJECTIVES"]).exists()]
    return "from the second"


def counts():
    return {1: 2}


@pytest.mark.parametrize("policy", [{}, {"pack": {"cpus": 2}}], ids=["plain", "packed"])
def test_a_function_may_start_its_own_command_line_again(make_hook, tmp_path, policy):
    hook = make_hook(LocalHook, {"conn_type": "local", "extra": {**QUICK, "work_dir": str(tmp_path), "cpus": 4}})
    jobs = [
        {"function": train, "params": {"again": again}, "python": sys.executable, "outputs": "ranks"}
        for again in ("argv", "orig_argv")
    ]

    *trained, counted = hook.run_stage("s", [*jobs, {"function": counts}], FAST | policy).job_statuses

    assert [(job.objectives, job.outputs) for job in trained] == [([0, False], {"ranks": "0\n1 --rank=1\n"})] * 2
    assert (counted.reason, "key of type int" in counted.message) == ("bad_output", True)


@pytest.mark.parametrize(
    ("jobs", "said"),
    [
        ([{"command": "true", "params": {1: 2}}], "key that is not text"),
        ([{"command": "true", "setup": "#" * 8_000_000}], "setup is larger than 4"),
        ([{"script": "s", "args": ["a", "é" * 100_000]}], "item 2: the limits are 128 KiB"),
        ([{"script": "s", "args": ["a"] * 100_000}], "768 KiB in all"),
        ([{"command": "#" * 1_000_000}] * 50_000, "larger than 512.* in all"),
    ],
)
def test_text_beyond_a_limit_is_refused(jobs, said):
    with pytest.raises(InvalidStage, match=said):
        job_specs(jobs)


@pytest.mark.parametrize(
    ("dialect", "mark"),
    [(slurm, "#SBATCH"), (pbs, "#PBS"), (lsf, "#BSUB"), (gridengine, "#$"), (unischeduler, "#JSUB")],
)
def test_a_directive_that_was_pasted_from_a_page_is_refused_with_its_line(dialect, mark):
    pasted = ["{}\xa0-q a", "{} -q\u202fa", "{} -q a\xa0", "\xa0{} -q a", "{}\u200b -q a", "{} \u2013q a"]
    for line in (*(each.format(mark).encode() for each in pasted), pasted[0].format(mark).encode("cp1252")):
        with pytest.raises(InvalidStage, match=r"Line 2 of the script.*only looks like"):
            dialect.SYNTAX.header(b"#!/bin/bash\n" + line + b"\ntrue\n")

    sound = f"# a\xa0note\n{mark} -q voilà # b\xa0\u2013 c\n{mark} -q 'a\xa0b'\necho \xa0\n"
    assert [each.value for each in dialect.SYNTAX.read(dialect.SYNTAX.header(sound.encode()))] == ["voilà", "a\xa0b"]
