"""Packed jobs that start several processes: by srun, by mpirun and by `per_task`, side by side."""

import subprocess
from pathlib import Path

import psutil
import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST
from tests.packing.conftest import connection
from tests.parallel.test_per_task import meet
from tests.rigs.slurm import RELEASE, SlurmRig

# Loopback only.
ENV = {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm"}
LAUNCH = {"srun": "srun --mpi=pmi2", "mpirun": "mpirun.mpich"}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("mpi") / "meet"
    subprocess.run(["mpicc.mpich", "-o", path, Path(__file__).with_name("meet.c")], check=True)
    return path


@pytest.fixture(scope="module", params=sorted({"20.11", "22.05", RELEASE}))
def rig(request):
    with SlurmRig(release=request.param) as rig:
        yield rig


@pytest.fixture
def hook(rig, make_hook):
    yield make_hook(SlurmHook, rig.connection(**QUICK))
    assert rig.live_jobs() == []


def together(folder, count):
    """Shell text that ends only once so many jobs have run it."""
    return f": >{folder}/$HPC_JOB_NAME.came; until [ $(ls {folder}/*.came | wc -l) = {count} ]; do sleep 0.1; done"


@pytest.mark.parametrize("nodes", [1, 2])
def test_parallel_jobs_run_side_by_side_each_in_its_share(rig, hook, program, tmp_path, nodes):
    shape = {"nodes": nodes, "tasks_per_node": 2 // nodes, "walltime": "40s"}
    step = f"""srun -n 1 -c 2 bash -c '{together(tmp_path, 4)}
        echo $SLURMD_NODENAME $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES
        scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID | grep -ow "CPUs=[0-9]*" >&2'
        echo $SLURMD_NODENAME $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES"""
    jobs = [
        *(
            Job(name=name, command=f"{how} {program} {tmp_path} 4", env=ENV, resources=shape)
            for name, how in LAUNCH.items()
        ),
        Job(
            name="ranks",
            function=meet,
            per_task=True,
            resources={"nodes": nodes, "tasks_per_node": 2, "walltime": "40s"},
        ),
        *(Job(name=f"step{n}", command=step, resources={"cpus": 2, "gpus": 1, "walltime": "40s"}) for n in range(2)),
    ]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"nodes": nodes, "cpus": 12, "gpus": 2, "memory": "8G"}})

    assert result.success, result.error_message
    by_srun, by_mpirun, ranks, *steps = result.job_statuses
    assert by_srun.objectives == by_mpirun.objectives == ["node1", f"node{nodes}"]
    assert ranks.objectives == [[rank, rank % 2, f"node{rank // 2 + 1}", None] for rank in range(2 * nodes)]
    lines = [job.stdout.splitlines() for job in steps]
    # 20.11 chooses a step's GPUs itself.
    alike = 2 if (rig.release, nodes) == ("20.11", 1) else 3
    assert all(step.split()[:alike] == job.split()[:alike] and step.split()[1] == "2" for step, job in lines), lines
    assert lines[0][0] != lines[1][0]
    assert [job.stderr.split()[-1] for job in steps] == ["CPUs=12"] * 2


@pytest.mark.parametrize("rig", [RELEASE], indirect=True)
def test_jobs_of_two_nodes_take_turns_with_others_and_leave_no_task_running(hook, tmp_path):
    hold = f"gpu={tmp_path}/$SLURMD_NODENAME.$CUDA_VISIBLE_DEVICES; mkdir $gpu; sleep 0.3; rmdir $gpu"
    linger = f"srun bash -c 'echo $$ >>{tmp_path}/pids; exec sleep 600'"
    await_both = f"until [ $(wc -l <{tmp_path}/pids) -ge 2 ]; do sleep 0.1; done"
    (tmp_path / "pids").touch()
    jobs = [
        *(Job(command=f"srun bash -ec '{hold}'", resources={"nodes": 1 + n % 2, "gpus": 1}) for n in range(10)),
        Job(name="leaves", command=f"{linger} & {await_both}", resources={"nodes": 2}),
        Job(name="slow", command=linger, after="leaves", resources={"nodes": 2, "walltime": "3s"}),
        Job(
            name="last",
            command=f"sleep 6; for p in $(<{tmp_path}/pids); do ! kill -0 $p || echo $p; done",
            after="leaves",
        ),
    ]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"nodes": 2, "cpus": 4, "gpus": 2}})

    assert [job.reason for job in result.job_statuses] == [None] * 11 + ["timeout", None], result.error_message
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert (len(pids), result.job_statuses[-1].stdout, any(map(psutil.pid_exists, pids))) == (4, "", False)
    assert len({job.native_id for job in result.job_statuses}) == 1


def test_mpirun_sees_the_jobs_tasks_without_slurm(make_hook, program, tmp_path):
    command = f"{LAUNCH['mpirun']} {program} {tmp_path} 2"
    jobs = [Job(command=command, env=ENV, resources={"tasks_per_node": n, "walltime": "40s"}) for n in (2, 3)]
    jobs.append(Job(command="echo $RANK", per_task=True, resources={"tasks_per_node": 2}))

    result = make_hook(LocalHook, connection(tmp_path)).run_stage("s", jobs, FAST | {"pack": {"cpus": 8}})

    assert [job.objectives for job in result.job_statuses[:2]] == [["here"] * 2, ["here"] * 3], result.error_message
    assert sorted(result.job_statuses[2].stdout.split()) == ["0", "1"]
