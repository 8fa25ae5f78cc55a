"""What bsub is asked for, and what is made of bjobs's replies."""

import json
from dataclasses import replace

import pytest

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.schedulers.batch.short_options import words
from airflow_hpc_provider._core.schedulers.lsf import options, replies
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import InvalidStage

GB = 1024**3


def arguments(request, directives="", **raised):
    header = (f"#BSUB {directives}",)
    first = options.admit(request, header)
    return " ".join(words(dict(sorted(options.merged(replace(first, **raised), first, header).items()))))


@pytest.mark.parametrize(
    ("asked", "directives", "expected"),
    [
        (
            Request(nodes=2, tasks_per_node=2, cpus=3, gpus=1, memory=GB, walltime=3601, queue="q", account="p"),
            "",
            "-M 2048MB -P p -R span[ptile=6] -R rusage[mem=1024MB/host] -W 61 -gpu num=1 -n 12 -q q",
        ),
        (Request(), '-M 4000 -R"rusage[mem=4000]" -W 10:30 -W 5', "-M 4000 -R rusage[mem=4000] -W 10:30"),
        (
            Request(cpus=2, memory=GB),
            '-n8 -R "span[ptile=4] rusage[tmp=5:mem=9]"',
            "-M 1024MB -R rusage[tmp=5] -R span[hosts=1] -R rusage[mem=1024MB/host] -n 2",
        ),
        (Request(gpus=2), "-gpu num=1:mode=shared -alloc_flags smt1", "-alloc_flags smt1 -gpu num=2:mode=shared"),
        (Request(gpus=0), "-gpu -", ""),
        (Request(cpus=4, options={"R": "span[ptile=2]", "x": True}), "", "-R span[ptile=2] -n 4 -x"),
    ],
)
def test_resources_replace_what_means_the_same(asked, directives, expected):
    assert arguments(asked, directives) == expected


def test_a_retry_raises_what_a_script_or_an_option_asked_for():
    asked, directives = Request(options={"W": "1:30"}), "-M 1GB -R rusage[mem=1GB]"
    first = options.admit(asked, (f"#BSUB {directives}",))
    assert (first.memory, first.walltime) == (GB, 5400)
    assert arguments(asked, directives, memory=2 * GB, walltime=10800) == "-M 2048MB -R rusage[mem=2048MB/host] -W 180"


@pytest.mark.parametrize(
    ("given", "said"),
    [({"M": 4000}, "depends on the site"), ({"K": True}, "already waits"), ({"J": "a[1-3]"}, "cannot make an array")],
)
def test_bad_options_are_refused(given, said):
    with pytest.raises(InvalidStage, match=said):
        options.admit(Request(options=given), None)


def test_a_listing_counts_after_a_warning_but_only_if_it_is_whole():
    job = {"JOBID": "7", "STAT": "DONE", "EXIT_REASON": "TERM_MEMLIMIT: x", "CPU_USED": "01:00:05", "COMMAND": "s3cret"}
    text = "Cannot connect to LSF. Please wait ...\n" + json.dumps({"COMMAND": "bjobs", "JOBS": 1, "RECORDS": [job]})
    (row,) = replies.queue_rows(Reply(0, text.encode(), ""))
    assert (row.id, row.observation.state, row.cpu_seconds) == ("7", "out_of_memory", 3605)
    assert replies.queue_rows(Reply(255, b"", "No job found\n")) == []
    for broken in (text[:-2], text.replace('"JOBS": 1', '"JOBS": 2')):
        with pytest.raises(UnreadableReply) as error:
            replies.queue_rows(Reply(0, broken.encode(), ""))
        assert "s3cret" not in str(error.value)
