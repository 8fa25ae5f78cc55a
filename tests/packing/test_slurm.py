"""Packing on two real nodes."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs import apptainer
from tests.rigs.waiting import wait_for


@pytest.fixture
def hook(slurm, make_hook):
    return make_hook(SlurmHook, slurm.connection(**QUICK))


@pytest.fixture
def runs(tmp_path):
    """A file to which each job adds its name when it starts."""
    (tmp_path / "runs").touch()
    return tmp_path / "runs"


@pytest.fixture
def in_background(hook):
    with ThreadPoolExecutor() as pool:
        yield lambda jobs, policy: pool.submit(hook.run_stage, "packed", jobs, policy, timeout=200)


def packed(policy=None, **pack):
    return Policy(policy, pack=Resources(**pack), poll_interval=0.5)


def counted(runs, name, command="", **fields):
    return Job(name=name, command=f"echo $HPC_JOB_NAME >>{runs}\n{command}", **fields)


def starts(runs):
    return Counter(runs.read_text().split())


def by_name(result):
    return {job.name: job for job in result.job_statuses}


def square(x):
    return x * x


def test_commands_scripts_and_functions_each_run_once_on_two_nodes(slurm, hook, runs, tmp_path):
    script = tmp_path / "script.sh"
    script.write_text('#!/bin/sh\necho "got $1"; echo careful >/dev/stderr; cat in.txt >out.txt\n')
    where = 'sleep 0.2; echo "\\"$SLURMD_NODENAME\\"" >"$HPC_OBJECTIVES"'
    jobs = [
        *(counted(runs, f"c{number}", where) for number in range(200)),
        Job(name="script", script=script, args=["a b"], inputs=[{"text": "hi", "path": "in.txt"}], outputs="out.txt"),
        Job(name="function", function=square, params={"x": 7}),
        counted(runs, "fails", "echo why >&2; exit 3"),
        counted(runs, "forgets", outputs="out.txt"),
        counted(runs, "garbles", 'echo "{not json" >"$HPC_OBJECTIVES"'),
    ]

    result = hook.run_stage("packed", jobs, packed(nodes=2, cpus=8))

    found = by_name(result)
    assert starts(runs) == Counter(job["name"] for job in jobs if "command" in job)
    assert {found[f"c{number}"].objectives for number in range(200)} == {"node1", "node2"}
    script = found["script"]
    assert (script.stdout, script.stderr, script.outputs) == ("got a b\n", "careful\n", {"out.txt": "hi"})
    assert found["function"].objectives == 49
    assert (found["fails"].reason, found["fails"].return_code, found["fails"].stderr) == ("exit_code", 3, "why\n")
    assert (found["forgets"].reason, found["garbles"].reason) == ("missing_output", "bad_output")
    assert Counter(job.status for job in result.job_statuses) == {"completed": 202, "failed": 3}
    assert len({job.native_id for job in result.job_statuses}) == 1
    assert re.fullmatch(r"\d+", found["fails"].native_id)
    assert len(slurm.faults.calls("sbatch")) == 1
    assert slurm.live_jobs() == []


def test_jobs_never_share_a_gpu(hook, tmp_path):
    hold = f"cd {tmp_path}; mkdir ${{CUDA_VISIBLE_DEVICES/,/ }}; sleep 0.3; rmdir ${{CUDA_VISIBLE_DEVICES/,/ }}"
    tell = 'echo "[$CUDA_VISIBLE_DEVICES]" >"$HPC_OBJECTIVES"'
    asked = [1, 2, 1] * 6
    jobs = [Job(command=f"{hold}; {tell}", resources=Resources(gpus=count)) for count in asked]

    result = hook.run_stage("packed", [*jobs, Job(command=tell)], packed(cpus=16, gpus=4))

    assert result.success, result.error_message
    assert [len(job.objectives) for job in result.job_statuses] == [*asked, 0]
    assert {gpu for job in result.job_statuses for gpu in job.objectives} == {0, 1, 2, 3}


def test_a_job_that_hangs_or_exhausts_memory_fails_alone(slurm, hook, runs):
    hog = "python3 -c 'import time; x = b\"x\" * 300 * 2**20; time.sleep(60)'"
    jobs = [
        counted(runs, "hangs", "sleep 600", resources=Resources(walltime="2s")),
        counted(runs, "hog", hog, resources=Resources(memory="100M")),
        *(counted(runs, f"healthy{number}", "sleep 3") for number in range(3)),
    ]

    result = hook.run_stage("packed", jobs, packed(cpus=8, memory="2G", walltime="10m"))

    assert [job.reason for job in result.job_statuses] == ["timeout", "out_of_memory", None, None, None]
    assert by_name(result)["hog"].metrics["peak_memory_bytes"] > 100 * 2**20
    assert set(starts(runs).values()) == {1}
    assert len(slurm.faults.calls("sbatch")) == 1


def first_run_hangs(runs):
    """Two quick jobs, two that hang the first time, and four that have to wait for those."""
    hang = f'[ "$(grep -cx $HPC_JOB_NAME {runs})" = 2 ] || sleep 600'
    names = ["quick0", "quick1", "cut0", "cut1", "late0", "late1", "late2", "late3"]
    return [counted(runs, name, hang if "cut" in name else "") for name in names]


def while_they_hang(slurm, runs):
    wait_for(lambda: {"cut0", "cut1"} <= starts(runs).keys())
    (allocation,) = slurm.live_jobs()
    return allocation.id


@pytest.mark.parametrize(
    ("command", "reason"),
    [("scontrol update JobId={} EndTime=now+1", "timeout"), ("scontrol requeue {}", "preempted")],
    ids=["time_limit", "requeue"],
)
def test_jobs_that_are_cut_off_run_again_for_free(slurm, in_background, runs, command, reason):
    running = in_background(first_run_hangs(runs), packed(cpus=2, walltime="10m"))
    first = while_they_hang(slurm, runs)

    slurm.run(*command.format(first).split())

    result = running.result()
    assert result.success, result.error_message
    assert {name for name, count in starts(runs).items() if count != 1} == {"cut0", "cut1"}
    cut = by_name(result)["cut0"]
    assert [(each["reason"], each["native_id"]) for each in cut.history] == [(reason, first)]
    assert cut.native_id != first
    assert slurm.live_jobs() == []


@pytest.mark.parametrize("signal", [[], ["--signal=KILL", "--full"]], ids=["cancelled", "killed"])
def test_a_killed_allocation_costs_only_the_jobs_that_it_was_running(slurm, in_background, runs, signal):
    running = in_background(first_run_hangs(runs), packed(cpus=2))

    slurm.run("scancel", *signal, while_they_hang(slurm, runs))

    found = by_name(running.result())
    assert {name for name, job in found.items() if job.status != "completed"} == {"cut0", "cut1"}
    assert found["cut0"].reason == "cancelled"
    assert starts(runs) == Counter(found.keys())
    assert slurm.live_jobs() == []


def test_cancelling_ends_the_allocations_and_their_jobs(slurm, hook, runs, tmp_path):
    jobs = [counted(runs, f"j{number}", f"echo $$ >>{tmp_path}/pids; exec sleep 600") for number in range(6)]
    stage = hook.submit_stage("packed", jobs, packed({"max_allocations": 2}, cpus=2))
    wait_for(lambda: len(starts(runs)) == 4)
    running, waiting = min(starts(runs)), "j5"

    assert hook.cancel_job(stage, waiting)
    assert hook.cancel_job(stage, running)
    wait_for(lambda: len(starts(runs)) == 5)
    assert len(slurm.live_jobs()) == 2
    assert hook.cancel_stage(stage)

    assert slurm.live_jobs() == []
    assert waiting not in starts(runs)
    assert not [pid for pid in (tmp_path / "pids").read_text().split() if (tmp_path / "/proc" / pid / "cwd").exists()]
    assert {job.status for job in hook.get_stage_results(stage).job_statuses} == {"cancelled"}


def test_an_allocation_that_is_refused_fails_its_jobs_with_the_reason(slurm, hook):
    result = hook.run_stage("packed", [Job(command="true")] * 3, packed(cpus=2, queue="nowhere"))

    assert {job.reason for job in result.job_statuses} == {"rejected"}
    assert "invalid partition" in result.job_statuses[0].message
    assert len(slurm.faults.calls("sbatch")) == 1


def test_an_allocation_whose_reply_is_lost_is_not_sent_twice(slurm, hook, runs):
    slurm.faults.lose_reply("sbatch")

    result = hook.run_stage("packed", [counted(runs, f"j{number}") for number in range(5)], packed(cpus=8))

    assert result.success
    assert set(starts(runs).values()) == {1}
    assert len(slurm.faults.calls("sbatch")) == 1


def test_nodes_may_have_python_3_6_and_jobs_may_have_images(slurm, make_hook, tmp_path):
    old = Path(__file__).parents[2] / ".venv-python/bin"
    hook = make_hook(SlurmHook, slurm.connection(login_setup=f"PATH={old}:{apptainer.BIN}:$PATH", **QUICK))
    jobs = [
        Job(name="version é", command="$(readlink /proc/$PPID/exe) -V; echo 1 >é.txt", outputs="*.txt"),
        Job(command="sleep 60", resources=Resources(walltime="1s")),
        Job(
            command='ls /in-container; cat "$HPC_PARAMS" >"$HPC_OBJECTIVES"',
            params={"x": 1},
            env=apptainer.ENV,
            resources=Resources(image=apptainer.tiny_image(tmp_path)),
        ),
    ]

    version, slow, contained = hook.run_stage("packed", jobs, packed(cpus=4)).job_statuses

    assert (version.stdout[:10], version.outputs, slow.reason) == ("Python 3.6", {"é.txt": "1\n"}, "timeout")
    assert (contained.stdout, contained.objectives) == ("/in-container\n", {"x": 1})


def test_a_plan_shows_the_allocations(slurm, hook):
    plan = hook.plan("packed", [Job(command="true")] * 5, packed({"max_allocations": 8}, cpus=2, walltime="1h"))

    assert [(each.accepted, len(each.jobs)) for each in plan] == [(True, 5)] * 3
    assert "--cpus-per-task=2" in plan[0].command
    assert slurm.live_jobs() == []


def test_a_script_with_directives_is_refused(hook):
    with pytest.raises(InvalidStage, match="no scheduler reads a packed job's directives"):
        hook.run_stage("packed", [Job(command="#SBATCH --gres=gpu:1\ntrue")], packed(cpus=2))


@pytest.mark.parametrize("width", [1, 2])
def test_a_packed_retry_leaves_the_node_that_failed_it_unless_there_is_no_other(hook, slurm, width):
    bad, good = sorted(set(slurm.run("sinfo", "-h", "-N", "-o", "%N").split()))
    jobs = [Job(command=f"[ $SLURMD_NODENAME != {bad} ] && sleep 1")] * 6 + [Job(command="false")]

    result = hook.run_stage("s", jobs, packed(Policy(retry_max=2, max_allocations=1), nodes=width, cpus=2), timeout=90)

    *lucky, doomed = (
        [node for each in (*job.history, job.model_dump()) for node in each["nodes"]] for job in result.job_statuses
    )
    assert [job.status for job in result.job_statuses] == ["completed"] * 6 + ["failed"]
    assert [bad, good] in lucky
    assert all(each in ([bad, good], [good]) for each in lucky)
    assert (sorted(doomed[:2]), len(doomed)) == ([bad, good], 3)
