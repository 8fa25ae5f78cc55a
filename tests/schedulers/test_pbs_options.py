"""What qsub is asked for, and what is made of qstat's replies."""

import subprocess
from dataclasses import replace

import pytest

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.schedulers.pbs import options, replies
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

GB = 1024**3
WHOLE = Request(nodes=2, tasks_per_node=2, cpus=3, gpus=1, memory=GB, walltime=90061)


def limits(request, directives="", torque=False, **raised):
    header = (f"#PBS {directives}",)
    first = options.admit(request, header, torque=torque)
    return " ".join(options.merged(replace(first, **raised), first, header, torque=torque).get("-l", []))


@pytest.mark.parametrize(
    ("asked", "directives", "torque", "expected"),
    [
        (Request(), "", False, ""),
        (
            WHOLE,
            "",
            False,
            "walltime=25:01:01 select=2:ncpus=6:mpiprocs=2:ompthreads=3:ngpus=1:mem=1024mb place=scatter",
        ),
        (WHOLE, "", True, "walltime=25:01:01 nodes=2:ppn=6:gpus=1 mem=2048mb"),
        (Request(), "-l select=1:mem=1gb+2:mem=4gb", False, "select=1:mem=1gb+2:mem=4gb"),
        (Request(cpus=8, gpus=0), "-lselect=2:ncpus=4:ngpus=1:model=x", False, "select=2:model=x:ncpus=8"),
        (Request(cpus=8, memory=GB), "-l ncpus=4,mem=9gb", False, "ncpus=8 mem=1024mb"),
        (Request(memory=GB), "-l nodes=3:ppn=2,pmem=1gb", True, "nodes=3:ppn=2 mem=3072mb"),
        (Request(cpus=2, memory=GB, options={"l": "select=4:ncpus=8"}), "", False, "select=4:ncpus=8:mem=1024mb"),
        (Request(walltime=60, options={"l": ["walltime=10:30"]}), "-l walltime=5", False, "walltime=10:30"),
    ],
)
def test_resources_are_written_in_the_style_that_is_there(asked, directives, torque, expected):
    assert limits(asked, directives, torque) == expected


def test_an_attribute_keeps_its_commas():
    header = ("#PBS -W depend=afterok:1,afterany:2,umask=022",)
    assert options.merged(Request(), Request(), header, torque=False) == {
        "-W": ["depend=afterok:1,afterany:2", "umask=022"]
    }


def test_a_retry_raises_what_a_script_or_an_option_asked_for():
    asked, directives = Request(options={"l": "walltime=10:30"}), "-l select=2:mem=1gb:ncpus=4"
    first = options.admit(asked, (f"#PBS {directives}",), torque=False)
    assert (first.memory, first.walltime) == (GB, 630)
    assert limits(asked, directives, memory=2 * GB, walltime=1260) == "select=2:ncpus=4:mem=2048mb walltime=00:21:00"


@pytest.mark.parametrize(
    ("asked", "header", "words"),
    [
        (Request(options={"W": "block=true"}), None, "already waits"),
        (Request(options={"J": "1-3"}), None, "one job for each element"),
        (Request(options={"walltime": 5}), None, "not 'walltime'"),
        (Request(options={"P": True}), None, "needs a value"),
        (Request(options={"N": "a\nb"}), None, "one line"),
        (Request(options={"V": "yes"}), None, "takes no value"),
        (Request(queue="workq@other"), None, "PBS_SERVER"),
        (Request(), ("#PBS -J many",), "cannot be read"),
        (Request(), ("#PBS walltime=5",), "should be"),
        (Request(nodes=2), ("#PBS -l select=1+1",), "cannot change the chunks"),
    ],
)
def test_bad_options_are_refused(asked, header, words):
    with pytest.raises(InvalidStage, match=words):
        options.admit(asked, header, torque=False)


def test_only_the_label_leaves_the_login_node_of_all_the_variables():
    listing = (
        "Job Id: 7.x\n    job_state = R\n    Variable_List = KEY=s3cret,AIRFLOW_HPC_\n\tJOB=hpc-0a,\n\tB=s3cret\n\n"
    )
    kept = subprocess.run(
        ["bash", "-c", replies.FILTER], input=listing.encode(), capture_output=True, check=True
    ).stdout
    assert b"s3cret" not in kept
    assert [(row.id, row.label) for row in replies.rows(Reply(0, kept, ""), (), torque=False)] == [("7", "hpc-0a")]


def test_the_rest_of_a_reply_holds_when_one_job_has_finished():
    reply = Reply(35, b"Job Id: 8.x\n    job_state = Q\n", "qstat: 7.x Job has finished, use -x or -H")
    assert [row.id for row in replies.rows(reply, (), torque=False)] == ["8"]
    with pytest.raises(ClusterUnreachable):
        replies.rows(replace(reply, code=255), (), torque=False)
    with pytest.raises(UnreadableReply):
        replies.rows(Reply(0, reply.out + b"Job Id: 9.x\n", ""), (), torque=False)
