"""One table of cases for both ways of running a job, and what only the runner has to get right."""

import signal
import sys

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.remote.runner.shares import Need, Pool
from airflow_hpc_provider.hooks.lsf import LsfHook
from tests.conftest import QUICK
from tests.contract.command_site import CommandSite
from tests.contract.suite import FAST, finish
from tests.rigs.waiting import wait_for
from tests.standins.lsf import LsfStandIn

FILES = "mkdir -p d/e; touch r0.txt r1.txt rx.txt .r2.txt 'r[1].txt' d/r3.txt d/e/r4.txt"
GOOD = None, 0
# The command, its outputs, its reason and exit code, and the files that it gives.
CASES = {
    "star": (FILES, "r*.txt", GOOD, ["r0.txt", "r1.txt", "r[1].txt", "rx.txt"]),
    "hidden": (FILES, ".*.txt", GOOD, [".r2.txt"]),
    "one character": (FILES, "r?.txt", GOOD, ["r0.txt", "r1.txt", "rx.txt"]),
    "named class": (FILES, "r[[:digit:]].txt", GOOD, ["r0.txt", "r1.txt"]),
    "caret": (FILES, "r[^0].txt", GOOD, ["r1.txt", "rx.txt"]),
    "exclamation": (FILES, "r[!0x].txt", GOOD, ["r1.txt"]),
    "brackets in a name": (FILES, "r[1].txt", GOOD, ["r[1].txt"]),
    "any depth": (FILES, "d/**/r*.txt", GOOD, ["d/e/r4.txt", "d/r3.txt"]),
    "one level": (FILES, "*/*.txt", GOOD, ["d/r3.txt"]),
    "braces": (FILES, "r{0,1}.txt", ("missing_output", 0), []),
    "folder": (f"{FILES} d/.h d/.airflow-hpc-x", "d", GOOD, ["d/.h", "d/e/r4.txt", "d/r3.txt"]),
    "empty folder": ("mkdir out", "out", ("missing_output", 0), []),
    "link to itself": ("mkdir out; touch out/r; ln -s . out/latest", "out", GOOD, ["out/r"]),
    "loop under a glob": ("mkdir out; touch out/r; ln -s . out/a; ln -s . out/b", "**/r", GOOD, None),
    "link to a file": ("touch real; ln -s real r", "r", GOOD, ["r"]),
    "link to a folder": ("mkdir real; touch real/r; ln -s real out", "out", GOOD, ["out/r"]),
    "broken link": ("ln -s nowhere r", "r", ("missing_output", 0), []),
    "pipe": ("mkfifo r", "r", ("missing_output", 0), []),
    "odd name": ("touch $'a b\\nc'", "a*", GOOD, ["a b\nc"]),
    "fails with output": ("touch r; exit 3", "r", ("exit_code", 3), ["r"]),
    "fails without": ("exit 255", "r", ("exit_code", 255), []),
    "not found": ("nosuchtool", [], ("exit_code", 127), []),
    "pipefail": ("false | true", [], ("exit_code", 1), []),
    "closed pipe": ("yes | head -n 1", [], ("exit_code", 141), []),
    **{
        name: (f"kill -{name} $$; sleep 5", [], ("exit_code", 128 + signal.Signals[f"SIG{name}"]), [])
        for name in ("INT", "SEGV", "USR1", "USR2", "KILL")
    },
    "no input": ("! read -r line; [ ! -e /dev/fd/9 ]", [], GOOD, []),
    "leaves a process": ("sleep 30 &", [], GOOD, []),
    "garbles": ("echo '{' > $HPC_OBJECTIVES", [], ("bad_output", 0), []),
    "too slow": ("touch r; sleep 60", "r", ("timeout", 143), ["r"]),
    "too slow, but polite": ("trap 'exit 0' TERM; sleep 60 & wait", [], ("timeout", 0), []),
}


def test_the_wrapper_and_the_runner_agree(hook):
    jobs = [Job(name=name, command=command, outputs=outputs) for name, (command, outputs, *_) in CASES.items()]
    stages = [hook.submit_stage("s", jobs, FAST | {"timeout_sec": 5} | more) for more in ({}, {"pack": {"cpus": 4}})]

    plain, packed = (
        {job.name: ((job.reason, job.return_code), sorted(job.outputs)) for job in finish(hook, each).job_statuses}
        for each in stages
    )

    assert packed == plain
    assert plain == {
        name: (ending, plain[name][1] if files is None else files) for name, (*_, ending, files) in CASES.items()
    }


def test_a_script_finds_the_same_commands_either_way(hook, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/bash\ntype -t conda module; echo end\n")

    plain, packed = (
        hook.run_stage("s", [Job(script=str(tmp_path / "job.sh"))], FAST | more).job_statuses[0].stdout
        for more in ({}, {"pack": {"cpus": 1}})
    )

    assert packed == plain
    assert plain.endswith("end\n")


def test_a_mapped_file_does_not_count_as_memory_and_shared_memory_does(hook):
    def job(source):
        text = f"import mmap, os, time; m = {source}; m[::4096]; time.sleep(3)"
        return Job(command=f'truncate -s 300M f; {sys.executable} -c "{text}"; rm f', resources={"memory": "200MB"})

    jobs = [job("mmap.mmap(os.open('f', 0), 0, prot=1)"), job("mmap.mmap(-1, 300 << 20)")]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 2, "memory": "1G"}})

    assert [job.reason for job in result.job_statuses] == [None, "out_of_memory"]


@pytest.mark.parametrize(("devices", "cuda"), [(["kfd"], "0,1"), (["nvidia0"], "5,6"), (["kfd", "nvidia0"], "5,6")])
def test_gpus_are_numbered_as_their_maker_counts(tmp_path, devices, cuda):
    for name in devices:
        (tmp_path / name).touch()
    given = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"], "4,5,6")
    pool = Pool({"cpus": 4, "memory": 0, "gpus": 3}, given, str(tmp_path))
    pool.take(Need(1, 0, 1))

    assert pool.gpu_variables(pool.take(Need(1, 0, 2))) == {"CUDA_VISIBLE_DEVICES": cuda, "ROCR_VISIBLE_DEVICES": "5,6"}


def test_jobs_that_lsfs_usr2_ends_at_the_allocations_limit_run_again_for_free(make_hook, trace):
    with LsfStandIn() as cluster:
        hook = make_hook(LsfHook, CommandSite(LsfHook, cluster).connection(**QUICK))
        jobs = [Job(command=f'{trace.count}; [ "$HPC_ATTEMPT" = 2 ] || sleep 600')] * 2
        stage_id = hook.submit_stage("s", jobs, FAST | {"pack": {"cpus": 2}})
        wait_for(lambda: len(trace.runs()) == 2)
        (allocation,) = cluster.jobs

        cluster.evict(allocation, "timeout")

        statuses = finish(hook, stage_id).job_statuses
    assert [(job.status, job.history[0]["reason"]) for job in statuses] == [("completed", "timeout")] * 2
