"""Connections that stop working while jobs run, under a real Airflow on a real Slurm."""

import pytest

from tests.operators.scenes import MARKS, side_by_side

pytestmark = MARKS


@pytest.mark.parametrize("deferrable", [True, False])
@side_by_side
def test_unknown_extra_is_waited_out_by_a_worker_that_has_live_jobs(scene, deferrable):
    jobs = [scene.job("a"), scene.job("b", '[ "$HPC_ATTEMPT" = 2 ]')]
    scene.start(jobs=jobs, policy={"retry_max": 1}, deferrable=deferrable, retries=int(not deferrable))
    scene.wait_for_runs(a=1, b=1)
    scene.wait_until_watched() if deferrable else scene.wait_for_looks(1)
    scene.connect(proxy_jump="gate")
    scene.release("b") if deferrable else scene.worker().kill()
    scene.wait_for_log("(did you mean 'jump_host'?)")
    assert scene.live_jobs()
    scene.connect()
    scene.succeeds(tries=1 if deferrable else 2, a=1, b=2)


def test_unknown_extra_is_waited_out_by_a_new_triggerer(busy_airflow, new_scene):
    kept, marked = scenes = new_scene(), new_scene()
    for scene in scenes:
        scene.start()
    for scene in scenes:
        scene.wait_for_runs(a=1, b=1)
        scene.wait_until_watched()
        scene.connect(proxy_jump="gate")
    busy_airflow.triggerers[0].stop()
    busy_airflow.start_triggerer()
    for scene in scenes:
        scene.wait_for_log("(did you mean 'jump_host'?)")
        scene.wait_for_state("deferred")
        assert len(scene.live_jobs()) == 2
    marked.mark("failed")
    marked.wait_for_log("must go")
    for scene in scenes:
        scene.connect()
    kept.succeeds(a=1, b=1)
    marked.wait_until_no_jobs()
