"""`per_task`: one process for each of a job's tasks."""

import os
import runpy
from pathlib import Path

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from airflow_hpc_provider.hooks.gridengine import GridEngineHook
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.hooks.pbs import PbsHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from tests.conftest import EXAMPLES, QUICK
from tests.contract.command_site import CommandSite
from tests.contract.suite import FAST
from tests.contract.test_clusterx import ClusterxSite
from tests.files.trees import write
from tests.rigs import apptainer
from tests.standins.clusterx import PROFILES, ClusterxStandIn
from tests.standins.lsf import LsfStandIn
from tests.standins.pbs import PbsStandIn

FOUR = {"nodes": 2, "tasks_per_node": 2}


def meet(failing=None):
    """Each rank tells rank 0 who it is, at the address that they were given."""
    import json
    import os
    import socket
    import sys
    import time

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    own = [rank, int(os.environ["LOCAL_RANK"]), os.environ.get("SLURMD_NODENAME"), os.environ.get("FROM_SETUP")]
    if rank:
        while (link := socket.socket()).connect_ex(address):
            time.sleep(0.1)
        if rank == failing:
            raise KeyError("the cause")
        link.sendall(json.dumps(own).encode())
        return "not the first"
    with socket.create_server(address) as server:
        try:
            return sorted([own, *(json.loads(server.accept()[0].recv(999)) for _ in range(size - 1))])
        except ValueError:
            print("a consequence\n" * 1000, file=sys.stderr)
            raise


def jobs_of(resources, **more):
    fields = {"per_task": True, "resources": resources, "setup": "export FROM_SETUP='a b'"} | more
    return [
        Job(name="meets", function=meet, **fields),
        Job(
            name="raises",
            function=meet,
            params={"failing": resources["tasks_per_node"] * resources.get("nodes", 1) - 1},
            **fields,
        ),
        Job(name="hangs", command="[ $RANK != $((WORLD_SIZE - 1)) ] || { echo why >&2; exit 7; }; sleep 600", **fields),
    ]


def check(result, nodes):
    meets, raises, hangs = result.job_statuses[:3]
    last, per_node = len(nodes) - 1, len(nodes) // 2 if len(nodes) == 4 else len(nodes)
    assert meets.objectives == [[rank, rank % per_node, node, "a b"] for rank, node in enumerate(nodes)], meets.stderr
    assert raises.reason == "exit_code"
    assert f"KeyError: 'the cause'\n    airflow-hpc: rank {last} of {len(nodes)} was the first" in result.error_message
    assert (hangs.return_code, hangs.stderr.splitlines()[-2]) == (7, "why")


@pytest.fixture
def local(make_hook, tmp_path):
    return make_hook(LocalHook, {"conn_type": "local", "extra": {"work_dir": str(tmp_path / "w"), "cpus": 8, **QUICK}})


def test_ranks_meet_and_fail_on_one_node(local):
    check(local.run_stage("s", jobs_of({"tasks_per_node": 2}), FAST), [None, None])


def test_ranks_meet_and_fail_on_two_nodes_of_slurm_also_in_containers(slurm, make_hook, tmp_path):
    hook = make_hook(SlurmHook, slurm.connection(login_setup=f"PATH={apptainer.BIN}:$PATH", **QUICK))
    contained = Job(
        command='ls /in-container > r$RANK; echo "$SLURM_PROCID" > "$HPC_OBJECTIVES"',
        per_task=True,
        env=apptainer.ENV,
        outputs="r*",
        resources={"nodes": 2, "image": apptainer.tiny_image(tmp_path)},
    )
    directed = Job(command="#SBATCH --ntasks=3\necho $RANK/$WORLD_SIZE", per_task=True)

    result = hook.run_stage("s", [*jobs_of(FOUR), contained, directed], FAST)

    check(result, ["node1", "node1", "node2", "node2"])
    contained, directed = result.job_statuses[3:]
    assert (contained.objectives, contained.outputs) == (0, dict.fromkeys(["r0", "r1"], "/in-container\n"))
    assert sorted(directed.stdout.split()) == ["0/3", "1/3", "2/3"]
    assert slurm.live_jobs() == []


@pytest.mark.parametrize("on_slurm", [False, True], ids=["local", "slurm"])
def test_every_rank_is_warned_and_has_time_to_save(request, local, make_hook, on_slurm):
    hook = make_hook(SlurmHook, request.getfixturevalue("slurm").connection(**QUICK)) if on_slurm else local
    command = """trap 'sleep $((RANK * 5)); echo $RANK > saved$RANK; exit 85' USR1
        if [ $HPC_SLICE = 1 ]; then sleep 60 & wait; fi"""
    job = Job(command=command, per_task=True, outputs="saved*", resources={"tasks_per_node": 2, "walltime": "60s"})

    (job,) = hook.run_stage("s", [job], FAST | {"continue_on": 85, "warn_before": "56s"}).job_statuses

    assert (job.status, job.outputs) == ("completed", {"saved0": "0\n", "saved1": "1\n"}), job


# pbsdsh counts the lines of the node file from 0, runs a program in the user's home with none of the caller's
# variables, and exits with 0 whatever that does. The others hand a line to a shell on a named host.
LAUNCHERS = {
    "pbsdsh": '[ "$1 $2 $3" = "-n 4 --" ] && [[ $4 = /* ]] || exit 255; shift 3; cd; env -i PATH=/usr/bin:/bin "$@"; :',
    "blaunch": '[ "$1" = far ] || exit 255; shift; sh -c "$*"',
    "qrsh": '[ "$1 $2 $3" = "-inherit -nostdin far" ] || exit 255; shift 3; cd; env -i PATH=/usr/bin:/bin sh -c "$*"',
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_other_launchers_reach_the_second_node(request, make_hook, launcher):
    if launcher == "qrsh":
        rig = request.getfixturevalue("gridengine")
        hook, folder, resources = (
            make_hook(GridEngineHook, rig.connection(**QUICK)),
            rig.scratch(),
            {"tasks_per_node": 4},
        )
    else:
        rig = (PbsStandIn if launcher == "pbsdsh" else LsfStandIn)()
        request.addfinalizer(lambda: rig.__exit__(None, None, None))
        site = CommandSite(PbsHook if launcher == "pbsdsh" else LsfHook, rig.__enter__())
        hook, resources = make_hook(site.hook_class, site.connection(**QUICK)), FOUR
        folder = request.getfixturevalue("tmp_path")
    hosts = {"nodes": "near\n" * 4 + "far\n" * 4, "pe": "near 2 q UNDEFINED\nfar 2 q UNDEFINED\n"}
    write(folder, {launcher: f"#!/bin/bash\n{LAUNCHERS[launcher]}\n", **hosts})
    Path(folder, launcher).chmod(0o755)
    told = f"PBS_NODEFILE={folder}/nodes PE_HOSTFILE={folder}/pe LSB_MCPU_HOSTS='near 2 far 2'"
    setup = f"export FROM_SETUP='a b' PATH={folder}:$PATH {told}"

    check(hook.run_stage("s", jobs_of(resources, setup=setup), FAST), [None] * 4)


def test_clusterx_runs_the_ranks_of_each_node(make_hook):
    with ClusterxStandIn(PROFILES["brainpp"]) as platform:
        hook = make_hook(ClusterxHook, ClusterxSite(platform).connection(**QUICK))

        (job,) = hook.run_stage("s", jobs_of(FOUR)[:1], FAST).job_statuses

    assert job.objectives == [[rank, rank % 2, None, "a b"] for rank in range(4)], job


def test_what_has_no_launcher_is_refused(local, make_hook, tmp_path):
    (tmp_path / "s.sh").write_text("true")
    with pytest.raises(InvalidStage, match="a script starts its tasks itself"):
        local.run_stage("s", [Job(script=tmp_path / "s.sh", per_task=True)])
    with pytest.raises(InvalidStage, match="no way to start a process on another node of UniScheduler"):
        make_hook(UniSchedulerHook, {"conn_type": "unischeduler"}).run_stage("s", jobs_of(FOUR))


@pytest.mark.skipif("HPC_TORCH_PYTHON" not in os.environ, reason="HPC_TORCH_PYTHON names a Python with PyTorch")
def test_the_torch_example_trains_on_two_nodes(slurm, make_hook):
    example = runpy.run_path(str(EXAMPLES / "example_torch.py"))
    env = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    job = Job(
        function=example["fit"], python=os.environ["HPC_TORCH_PYTHON"], env=env, per_task=True, resources={"nodes": 2}
    )

    (job,) = make_hook(SlurmHook, slurm.connection(**QUICK)).run_stage("s", [job], FAST).job_statuses

    assert job.objectives == {"slope": 3.0, "ranks": 2}, job
