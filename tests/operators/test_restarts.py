"""Faults that hit every task at once: the triggerer's, and the Slurm controller's."""

import base64
import time
import zlib

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from tests.operators.scenes import MARKS, TASK

pytestmark = MARKS


def watched(*scenes):
    for scene in scenes:
        scene.start()
    for scene in scenes:
        scene.wait_for_runs(a=1, b=1)
        scene.wait_until_watched()
    return scenes


def test_stopped_triggerer_costs_no_job_and_a_clear_meanwhile_is_cleaned_up(busy_airflow, new_scene):
    untouched, cleared = watched(new_scene(), new_scene())
    busy_airflow.triggerers[0].stop()
    cleared.clear()
    cleared.wait_for_runs(a=2, b=2)
    assert len(untouched.live_jobs()) == 2
    untouched.release()
    busy_airflow.start_triggerer()
    untouched.succeeds(a=1, b=1)
    cleared.succeeds(tries=2, a=2, b=2)


def test_restarted_triggerer_goes_on_with_the_log_and_repeats_none_of_it(busy_airflow, new_scene):
    scene = new_scene()
    job = scene.job("a", then="echo after; until [ -e end ]; do sleep 0.5; done")
    scene.start(job={**job, "command": f"echo before\n{job['command']}"})
    scene.wait_for_log("stdout | before")

    def live_view():
        live = busy_airflow.xcom(scene.run, TASK, "_hpc_live_1")
        return zlib.decompress(base64.b64decode(live["view"])) if live else b""

    scene.wait(lambda: b"before" in live_view(), "the line in the HPC tab")
    busy_airflow.triggerers[0].stop()
    scene.release()
    busy_airflow.start_triggerer()
    scene.wait_for_log("stdout | after")
    assert scene.log().count("stdout | before") == 1
    (scene.folder / "end").touch()
    scene.succeeds(a=1)


def test_triggerer_replaced_while_stalled_and_then_its_replacement_killed(busy_airflow, new_scene):
    def holder():
        return (busy_airflow.task(scene.run, TASK)["triggerer_job"] or {}).get("id")

    (scene,) = watched(new_scene())
    stalled, stalled_id = busy_airflow.triggerers[0], holder()
    assert stalled_id
    stalled.pause()
    since = time.time()
    replacement = busy_airflow.start_triggerer()
    scene.wait_until_watched(since=since)
    stalled.resume()
    scene.wait_for_log("without on_kill" if SINCE_3_4 else "invoking on_kill")
    scene.wait_for_log("trigger completed")

    # If the replacement missed a heartbeat, it was the one that gave way, and the trigger does not start again.
    replacement.kill()
    scene.wait(lambda: holder() == stalled_id, "the first triggerer to have the trigger")
    scene.succeeds(a=1, b=1)
    assert not scene.faults.calls("scancel")


def test_controller_that_is_down_is_waited_for(busy_slurm, new_scene):
    (scene,), late = watched(new_scene()), new_scene()
    busy_slurm.stop_controller()
    late.start()
    scene.wait_for_log("the jobs are unaffected")
    late.wait_for_state("deferred")
    busy_slurm.start_controller()
    late.release()
    scene.succeeds(a=1, b=1)
    late.succeeds(a=1, b=1)
