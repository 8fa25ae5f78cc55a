"""replies/ holds what HTCondor 23.9 printed."""

from pathlib import Path

import pytest

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.schedulers.htcondor import options, replies
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

QUEUE, HISTORY = ((Path(__file__).with_name("replies") / f"condor_{name}.xml").read_text() for name in ("q", "history"))


def said(text, code=0, err=""):
    return Reply(code, text.encode(), err)


def by_id(rows):
    return {f"{row.id}.{row.elements[0] - 1}": row for row in rows}


def test_queue_tells_the_holds_that_end_a_job_from_those_that_pass():
    rows = by_id(replies.queue_rows(said(f"Quota: 12 of 99\n{QUEUE}")))
    assert {job: (row.observation.state, row.stuck) for job, row in rows.items()} == {
        "14.0": ("running", None),
        "14.1": ("queued", None),
        "15.0": ("queued", "out_of_memory"),
        "16.0": ("queued", "timeout"),
        "17.0": ("queued", None),
        "18.0": ("queued", "rejected"),
        "19.0": ("queued", None),
    }
    assert {row.label for row in rows.values()} == {"hpc-0123456789abcdef"}
    assert "via condor_hold" in rows["14.1"].observation.note
    assert "no match found" in rows["17.0"].observation.note
    assert rows["19.0"].observation is replies.NOT_RELEASED


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("memory usage exceeded request_memory", "the owner is back", "preempted"),
        ("memory usage exceeded request_memory", "wall time exceeded", "timeout"),
        ("memory usage exceeded request_memory", "MemoryUsage &gt; 9 || RemoteWallClockTime &gt; 9", "preempted"),
        ("<i>21</i>", "<i>34</i>", "out_of_memory"),
        ("<i>21</i>", '<i>34</i></a><a n="HoldReasonSubCode"><i>102</i>', "out_of_memory"),
        ("<i>21</i>", '<i>34</i></a><a n="HoldReasonSubCode"><i>104</i>', "rejected"),
        ("<i>21</i></a>", '<i>21</i></a><a n="PeriodicRelease"><e>NumJobStarts &lt; 3</e></a>', None),
    ],
)
def test_other_sites_holds(old, new, outcome):
    assert old in QUEUE
    assert by_id(replies.queue_rows(said(QUEUE.replace(old, new))))["15.0"].stuck == outcome


def test_history_gives_endings_and_usage():
    rows = by_id(replies.history_rows(said(HISTORY)))
    assert {job: (row.observation.state, row.code) for job, row in rows.items()} == {
        "14.0": ("cancelled", 143),
        "20.0": ("exit_code", 3),
        "21.0": ("exit_code", 137),
        "22.0": ("completed", 0),
        "23.0": ("out_of_memory", 143),
    }
    assert (rows["14.0"].peak_memory_bytes, rows["14.0"].cores) == (4488 * 1024, 1)


@pytest.mark.parametrize("text", ["", "502 Bad Gateway", QUEUE[:900], QUEUE.replace("JobStatus", "Other")])
def test_part_of_a_listing_is_no_listing(text):
    with pytest.raises(UnreadableReply):
        replies.queue_rows(said(text))


def test_missing_history_is_told_from_an_outage():
    assert (
        replies.history_rows(said("", 1, "Error: No passed search file and configuration key HISTORY is unset."))
        is None
    )
    with pytest.raises(ClusterUnreachable):
        replies.history_rows(said("", 1, "Failed to connect to the schedd"))


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"options": {"RequestMemory": 5}}, "resources.memory"),
        ({"options": {"+Cmd": "x"}}, "command or script"),
        ({"options": {"rank": "1\nqueue 9"}}, "one line"),
        ({"options": {"rank": "1 \\"}}, "backslash"),
        ({"options": {"include : x": 1}}, "submit commands"),
        ({"options": {"output_directory": "out"}}, "use outputs"),
        ({"options": {"noop_job": True}}, "leave the job out"),
        ({"options": {"skip_if_dataflow": True}}, "leave the job out"),
        ({"options": {"leave_in_queue": True}}, "never leave the queue"),
        ({"account": "$ENV(HOME)"}, "accounting group"),
        ({"queue": "short"}, "resources.queue"),
    ],
)
def test_what_would_change_the_submit_description_is_refused(fields, remedy):
    with pytest.raises(InvalidStage, match=remedy):
        options.admit(Request(**fields))
