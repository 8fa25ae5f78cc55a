"""While a stage runs, the log, the tab and XCom tell what the result will."""

import time

import pytest

from airflow_hpc_provider._core.engine.watch.trigger_event import event_of, take_event
from airflow_hpc_provider._core.model.observations import JobFiles, Observation
from tests.ui.scene import Scene
from tests.ui.test_observer import DONE, FAILED, RUNNING, in_a_loop, stage_of

pytestmark = pytest.mark.usefixtures("xcom")


@in_a_loop
async def test_a_result_that_cannot_be_used_counts_everywhere_at_once(xcom):
    scene = stage_of(3)
    scene.cluster.left = {0: JobFiles(0, fault="bad_output", message="is not JSON"), 1: JobFiles(3)}

    lines = "\n".join(await scene.look({0: DONE, 1: FAILED, 2: RUNNING}))

    assert xcom.values["stage_status"]["counts"] == xcom.view()["status"]["counts"] == {"failed": 2, "running": 1}
    assert [each["status"] for each in xcom.view()["early"].values()] == ["failed", "failed"]
    for words in ("(2 failed); 1 running", "is not JSON", "exited with code 3"):
        assert words in lines


@in_a_loop
async def test_a_worker_takes_over_what_a_trigger_has_found_in_an_ended_submission():
    scene = Scene(["a", "b"]).submit([0]).submit([1])
    scene.ledger.submissions[0].end({0}, "completed")
    workers = scene.worker().ledger.model_copy(deep=True)
    scene.cluster.left = {0: JobFiles(0, fault="bad_output", message="is not JSON")}
    await scene.look({1: RUNNING})

    take_event(workers, event_of(scene.ledger, {scene.ledger.submissions[1].token}, None))

    assert (workers.submissions[0].outcomes(), workers.submissions[0].note_on(0, "bad_output")) == (
        {0: "bad_output"},
        "is not JSON",
    )


@in_a_loop
async def test_a_result_that_shows_late_waits_out_the_grace_period(xcom, monkeypatch):
    scene, late = stage_of(3), JobFiles(0, fault="missing_output", message="cannot be read", may_be_late=True)
    scene.cluster.left = {0: late, 1: late}
    await scene.look({0: DONE, 1: DONE, 2: RUNNING})
    assert xcom.values["stage_status"]["counts"] == {"completed": 2, "running": 1}

    del scene.cluster.left[0]
    later = time.time() + scene.cluster.site.grace_period + 1
    monkeypatch.setattr(time, "time", lambda: later)
    await scene.look({2: RUNNING})

    assert xcom.values["stage_status"]["counts"] == {"completed": 1, "failed": 1, "running": 1}
    assert xcom.values["objectives"] == {"j0": 0}


@in_a_loop
async def test_a_searchs_last_batch_is_in_xcom_before_a_worker_comes(xcom):
    scene = Scene(["a", "b"])
    scene.ledger.gives_early = scene.ledger.search.proposing = True
    scene.submit().worker()

    await scene.look({0: DONE, 1: DONE}, flush=False)
    await scene.trigger.hand_over()

    assert xcom.values["objectives"] == {"a": 0, "b": 1}


@in_a_loop
async def test_slices_go_by_one_name_and_all_are_told():
    scene = Scene(["long"], continue_on=("timeout",))
    for number in (1, 2, 3):
        scene.submit(attempt=number).ledger.submissions[-1].slice = number
        lines = await scene.worker().look({0: Observation("timeout") if number < 3 else DONE})

    assert lines[-1].startswith("Job 'long' (id 702, slice 3) completed")
    assert scene.end()[:3] == [
        "Job 'long' (id 700) ran slice 1.",
        "Job 'long' (id 701) ran slice 2.",
        "Job 'long' (id 702, slice 3) completed.",
    ]
