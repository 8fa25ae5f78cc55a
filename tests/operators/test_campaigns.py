"""Stages that grow, and chains, under a real Airflow on a real Slurm."""

import pytest

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from tests.operators.scenes import MARKS, side_by_side

pytestmark = MARKS

_SEARCH = """
def propose(progress):
    import os, signal
    if progress.ended and not (FOLDER / "struck").exists():
        (FOLDER / "struck").touch()
        {trouble}
    return [job for job in {jobs!r}[: len(progress.ended) + 1] if job["name"] not in progress.params]

SlurmOperator(
    task_id="stage", conn_id=NAME, stage_name=NAME, propose=propose, policy={{"poll_interval": 2}},
    retries=1, retry_delay=timedelta(0),
)
"""


def search(scene, trouble="pass"):
    scene.connect()
    scene.write(_SEARCH.format(trouble=trouble, jobs=[scene.job("a"), scene.job("b")]))
    scene.trigger()
    scene.wait_for_runs(a=1)


def chain(scene, **arguments):
    scene.start(
        jobs=[scene.job("a", 'echo 1 > "$HPC_OBJECTIVES"'), scene.job("b", after="a"), scene.job("c", after="b")],
        **arguments,
    )
    scene.release("a")
    scene.wait_for_runs(a=1, b=1)
    scene.wait_until_watched()


@pytest.mark.parametrize("trouble", ["os.kill(os.getpid(), signal.SIGKILL)", "raise ValueError('no more ideas')"])
@side_by_side
def test_a_try_that_ends_in_propose_keeps_the_finished_work(scene, trouble):
    search(scene, trouble)
    scene.succeeds(tries=2, a=1, b=1)


@side_by_side
def test_clear_in_the_middle_of_a_chain_reuses_what_is_done(scene):
    chain(scene, reuse_completed=True)
    scene.clear(**({"keep_task_state": True} if SINCE_3_4 else {}))
    scene.wait_for_runs(a=1, b=2)
    scene.succeeds(tries=2, a=1, b=2, c=1)


@side_by_side
def test_results_show_while_deferred_and_marking_failed_ends_the_chain(scene):
    chain(scene)
    scene.wait(lambda: scene.xcoms().get("objectives") == {"a": 1}, "the first job's objectives")
    scene.wait(lambda: scene.xcoms().get("results_details", {}).get("a", {}).get("status"), "its details")
    assert scene.xcoms()["stage_status"]["job_statuses"] is None
    scene.mark("failed")
    scene.wait_until_no_jobs()
    assert scene.runs() == {"a": 1, "b": 1}


def test_a_search_outlasts_its_triggerer(busy_airflow, new_scene):
    search(scene := new_scene())
    scene.wait_until_watched()
    busy_airflow.triggerers[0].kill()
    scene.release("a")
    busy_airflow.start_triggerer()
    scene.wait_for_runs(a=1, b=1)
    scene.wait(lambda: list(scene.xcoms().get("results_details", ())) == ["a"], "the first job's details")
    scene.succeeds(a=1, b=1)
