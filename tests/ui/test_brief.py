"""What a stage stores for the HPC page, and what the page makes of several."""

import json

import pytest

from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._airflow.display import publishing
from airflow_hpc_provider._airflow.display.brief import Brief
from airflow_hpc_provider._core.model.observations import JobFiles, Observation
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Allocation, Queue, Submission
from airflow_hpc_provider.ui import fleet
from tests.ui.scene import Scene
from tests.ui.test_observer import DONE, RUNNING, in_a_loop, stage_of

pytestmark = pytest.mark.usefixtures("xcom")


def stored(xcom):
    return publishing.brief_in((xcom.values.get("_hpc_brief") or xcom.values["_hpc_live_1"])["brief"])


@in_a_loop
async def test_every_queued_job_has_a_cause(xcom):
    scene = Scene(list("abcdef"), max_concurrent=4).submit(range(4)).worker()
    ahead = Observation("queued", note="others are ahead")
    await scene.look({0: RUNNING, 1: ahead, 2: ahead, 3: Observation("queued")})

    brief = stored(xcom)
    assert brief.counts == {"running": 1, "queued": 5}
    assert dict(brief.waits) == {
        "others are ahead": 2,
        "held back by policy.max_concurrent": 2,
        "in the scheduler's queue": 1,
    }


@in_a_loop
async def test_a_failure_counts_though_its_retry_completes_and_a_slice_does_not(xcom):
    scene = stage_of(4, retry_max=1, continue_on=("timeout",))
    ends = ["out_of_memory", "timeout", "preempted", "exit_code"]
    await scene.look({slot: Observation(end, nodes="n[1-2]" if slot else "n1") for slot, end in enumerate(ends)})
    await scene.submit(attempt=2).look({0: DONE, 1: DONE, 2: DONE, 3: Observation("exit_code")})
    reasons = {"out_of_memory": 1, "preempted": 1, "exit_code": 1}
    assert (stored(xcom).reasons, stored(xcom).nodes) == (reasons, {"n1": 2, "n2": 1})

    # Only the job's own record names this node.
    scene.end({3: JobFiles(3, nodes="n9")})
    assert (stored(xcom).reasons, stored(xcom).nodes) == (reasons, {"n1": 2, "n2": 1, "n9": 1})


@in_a_loop
async def test_a_million_packed_jobs_have_a_small_brief_that_says_why_their_allocation_waits(xcom):
    scene, slots = Scene(["a", "b"]), Slots(range(10**6))
    sent = {"attempt": 1, "try_number": 1, "submitted_at": 5, "native_id": "7"}
    scene.ledger.slots = slots
    scene.ledger.submissions = [
        Submission(slots=slots, queue=Queue(width=8), ended={"exit_code": Slots(range(0, 10**6, 4))}, **sent),
        Submission(slots={10**6}, allocation=Allocation(tools="first"), **sent),
    ]
    await scene.worker().look({10**6: Observation("queued", note="others are ahead")})

    assert stored(xcom).waits == [("waiting for an allocation: others are ahead", 750_000)]
    assert stored(xcom).reasons == {"exit_code": 250_000}
    assert len(json.dumps(xcom.values["_hpc_live_1"]["brief"])) < 500


@in_a_loop
async def test_a_packed_job_waits_for_its_parent_and_not_for_an_allocation(xcom):
    scene = Scene(["parent", "child"]).submit()
    scene.ledger.link(0, 1)
    scene.ledger.submissions[0].queue = Queue(width=8)
    scene.worker()

    assert dict(stored(xcom).waits) == {"waiting for an allocation": 1, "waiting for an earlier job": 1}


def stage(*, at, seen_at, outage_since=None, watched_at=None):
    brief = Brief(name="s", connection="c", at=at, seen_at=seen_at, outage_since=outage_since)
    return fleet._Stage(TaskKey("d", "r", "t", -1), brief, watched_at is not None, watched_at or at)


QUIET, ENDED = stage(at=10, seen_at=10, watched_at=999), stage(at=50, seen_at=49)
CUT_OFF = stage(at=100, seen_at=90, outage_since=100, watched_at=999)


@pytest.mark.parametrize(
    ("stages", "reachable", "seen_at"),
    [
        ([QUIET, ENDED], True, 999),
        ([ENDED], None, 49),
        ([stage(at=10, seen_at=10, watched_at=500)], None, 500),
        ([CUT_OFF, QUIET, ENDED], False, 90),
        ([stage(at=200, seen_at=199, watched_at=999), CUT_OFF], True, 999),
        ([stage(at=200, seen_at=199), CUT_OFF], False, 199),
    ],
    ids=["quiet", "idle", "no triggerer", "one knows of the outage", "a later look", "still cut off"],
)
def test_a_connection_goes_by_the_latest_evidence(stages, reachable, seen_at):
    (row,) = fleet._connections(stages, now=1000)
    assert (row["reachable"], row["seen_at"]) == (reachable, seen_at)


@pytest.mark.parametrize("text", ["", "AAAA", "é", publishing._packed({"name": 1})])
def test_a_damaged_brief_is_told_from_a_whole_one(text):
    assert publishing.brief_in(text) is None
