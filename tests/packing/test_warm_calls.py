# ruff: noqa: PTH109, PTH123, PTH208, UP031
"""Packed calls of one function start from a warm process, and must not be able to tell."""

import os
import sys
from pathlib import Path

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.staging.packs.definitions import _only_activates
from tests.contract.suite import FAST, finish
from tests.files.trees import write
from tests.rigs.waiting import wait_for

OLD_PYTHON = Path(__file__).parents[2] / ".venv-python/bin/python3"
SEEN = []


def square(x):
    return x * x


def act(deed):
    import ctypes
    import json
    import multiprocessing
    import os
    import random
    import signal
    import sys
    import threading
    import time

    with open("/proc/%d/cmdline" % os.getpid()) as file:
        is_warm = "warm_calls" in file.read()
    found = [len(SEEN), hasattr(json, "mark"), os.environ.get("MARK"), os.listdir(), threading.active_count()]
    found += [
        os.umask(0o077),
        os.environ["HPC_JOB_NAME"],
        os.environ["HPC_JOB_INDEX"],
        os.environ["PWD"] == os.getcwd(),
    ]
    SEEN.append(open("unclosed", "w"))  # noqa: SIM115
    SEEN[0].write(deed)
    json.mark, os.environ["MARK"] = 1, deed
    print(deed)
    if deed == "crashes":
        ctypes.string_at(0)
    elif deed == "exits":
        sys.exit(3)
    elif deed == "raises":
        raise KeyError(deed)
    elif deed == "hangs":
        time.sleep(60)
    elif deed == "hogs":
        SEEN.append(b"x" * 300 * 2**20)
        time.sleep(60)
    elif deed == "kills its group":
        os.killpg(0, signal.SIGTERM)
    elif deed == "leaks":
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        threading.Timer(0.2, print, ["late"]).start()
    elif deed == "prints in C":
        ctypes.CDLL(None).printf(b"from C")
    elif deed == "spawns":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(square, [3]))
    os.chdir("/")
    return {"found": found, "is_warm": is_warm, "drawn": random.random()}


@pytest.mark.parametrize("python", [sys.executable, OLD_PYTHON], ids=["ours", "3.6"])
def test_no_call_spoils_another(hook, python):
    endings = {
        "first": (None, 0, ""),
        "crashes": ("exit_code", 139, ""),
        "exits": ("exit_code", 3, ""),
        "raises": ("exit_code", 1, ""),
        "hangs": ("timeout", 143, ""),
        "hogs": ("out_of_memory", 137, ""),
        "kills its group": ("exit_code", 143, ""),
        "leaks": (None, 0, "late\n"),
        "prints in C": (None, 0, "from C"),
        "spawns": (None, 0, "[9]\n"),
        "last é": (None, 0, ""),
    }
    limits = {"hangs": {"walltime": "2s"}, "hogs": {"memory": "100M"}}
    jobs = [
        Job(
            name=deed,
            function=act,
            params={"deed": deed},
            python=python,
            outputs="unclosed",
            resources=limits.get(deed, {}),
        )
        for deed in endings
    ]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 2, "memory": "2G"}})

    got = {
        job.name: (job.reason, job.return_code, job.stdout.removeprefix(f"{job.name}\n")) for job in result.job_statuses
    }
    assert got == endings, result.error_message
    assert result.job_statuses[3].stderr.startswith("Traceback (most recent call last):\n  File")
    assert "warm_calls" not in result.job_statuses[3].stderr
    good = {index: job for index, job in enumerate(result.job_statuses) if not job.reason}
    umask = good[0].objectives["found"][5]
    for index, job in good.items():
        assert job.objectives["found"] == [0, False, None, [], 1, umask, job.name, str(index), True]
        assert job.outputs == {"unclosed": job.name}
    assert sum(not job.objectives["is_warm"] for job in good.values()) <= 1
    assert len({job.objectives["drawn"] for job in good.values()}) == len(good)


def draws():
    import ctypes
    import sys

    was_loaded = "numpy" in sys.modules
    import numpy

    with open("/proc/self/maps") as file:
        blas = next(line.split()[-1] for line in file if "openblas" in line)
    return [was_loaded, numpy.random.rand(), ctypes.cdll.LoadLibrary(blas).scipy_openblas_get_num_threads64_()]


def sets_the_stage():
    import os
    import sys

    os.environ["OMP_NUM_THREADS"], was_loaded = "1", "numpy" in sys.modules
    import numpy  # noqa: F401

    return was_loaded


def test_numpy_is_imported_once_for_each_share_and_draws_afresh(hook):
    jobs = [Job(function=draws, resources={"cpus": cpus}) for cpus in (1, 2) for _ in range(4)]
    jobs = [Job(job, python=sys.executable) for job in (*jobs, *[Job(function=sets_the_stage)] * 3)]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 4}})

    assert result.success, result.error_message
    loaded, drawn, threads = zip(*(job.objectives for job in result.job_statuses[:8]), strict=True)
    assert loaded == (False, True, True, True) * 2
    assert (len(set(drawn)), threads) == (8, (1,) * 4 + (min(2, len(os.sched_getaffinity(0))),) * 4)
    assert [job.objectives for job in result.job_statuses[8:]] == [False] * 3


def measures(text):
    return len(text)


def test_params_of_any_size_arrive(hook):
    sizes = [1, 2, 10_000, 20_000, 1_000_000, 3]

    result = hook.run_stage(
        "s",
        [Job(function=measures, params={"text": "é" * (n // 2) + "'" * (n - n // 2)}) for n in sizes],
        FAST | {"pack": {"cpus": 2}},
    )

    assert [job.objectives for job in result.job_statuses] == sizes


def reads():
    import os
    import statistics

    with open("in") as file:
        return [file.read(), getattr(statistics, "OWN", None), os.environ.get("CHOSEN")]


def test_each_call_has_its_own_inputs_modules_and_setup(hook, tmp_path):
    write(tmp_path, {"env/bin/activate": f"echo >> {tmp_path}/activations; export CHOSEN=yes"})
    write(tmp_path, {"src/model.py": "import os\ndef run(x): return [x, os.environ['HPC_JOB_NAME']]"})
    activates = f"source {tmp_path}/env/bin/activate"
    jobs = [Job(function=reads, inputs=[{"text": str(n), "path": "in"}], setup=activates) for n in range(6)]
    jobs[5]["inputs"].append({"text": "OWN = 1", "path": "statistics.py"})
    jobs += [Job(function=reads, setup="echo -n $HPC_JOB_INDEX > in") for _ in range(3)]
    jobs += [Job(function="model:run", source_dir=tmp_path / "src", params={"x": x}) for x in range(3)]
    jobs += [Job(function=reads, setup=f"source {tmp_path}/gone/activate")] * 3

    statuses = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 4}}).job_statuses

    assert [job.objectives for job in statuses[:12]] == [
        *([str(n), 1 if n == 5 else None, "yes"] for n in range(6)),
        *([str(n), None, None] for n in (6, 7, 8)),
        *([x, f"job_{9 + x}"] for x in range(3)),
    ]
    assert (tmp_path / "activations").read_text() == "\n\n"
    assert all("setup entry 1 failed" in job.stderr for job in statuses[12:])


@pytest.mark.parametrize(
    ("setup", "is_shared"),
    [
        ("module purge; module load gcc/12 python/3.11\nconda activate lab  ", True),
        ('source "$HOME/venv/bin/activate" && export A="b c" PATH=~/bin:$PATH', True),
        ("source venv/bin/activate", False),
        ("export SEED=$HPC_JOB_INDEX", False),
        ("export OUT=$(mktemp -d)", False),
        ("module list > modules.txt", False),
        ("ulimit -s unlimited; mkdir out", False),
    ],
)
def test_setup_is_shared_only_if_it_just_chooses_software(setup, is_shared):
    assert _only_activates((setup,)) == is_shared


def test_calls_can_be_cancelled_while_their_warm_process_hangs_and_it_ends_with_the_allocation(hook, tmp_path):
    write(tmp_path, {"env/activate": f"echo $$ >> {tmp_path}/pids; sleep 600"})
    jobs = [Job(function=square, params={"x": x}, setup=f"source {tmp_path}/env/activate") for x in range(3)]
    stage_id = hook.submit_stage("s", jobs, FAST | {"pack": {"cpus": 4}})
    wait_for(lambda: (tmp_path / "pids").exists() and len((tmp_path / "pids").read_text().split()) == 2)

    assert all(hook.cancel_job(stage_id, f"job_{x}") for x in (2, 1, 0))

    assert {job.status for job in finish(hook, stage_id).job_statuses} == {"cancelled"}
    wait_for(lambda: not any(Path("/proc", pid, "cwd").exists() for pid in (tmp_path / "pids").read_text().split()))
