"""The DAG that cleans up after tasks which ended while no triggerer had them."""

from tests.operators.scenes import MARKS

pytestmark = MARKS

SWEEP_DAG = """
from airflow_hpc_provider.sweep import sweep_dag

dag = sweep_dag(schedule=None)
"""


def test_it_cancels_the_jobs_of_ended_tasks_and_no_others(busy_airflow, new_scene):
    # Earlier tests' tasks may have left some, for clusters that are gone.
    for variable in busy_airflow.api("GET", "/variables", limit=100)["variables"]:
        busy_airflow.api("DELETE", f"/variables/{variable['key']}")
    marked, packed, deleted, unreachable, spared, healthy = scenes = [new_scene() for _ in range(6)]
    busy_airflow.triggerers[0].stop()
    busy_airflow.write_dag("hpc_sweep.py", SWEEP_DAG)
    for scene in scenes:
        scene.start(policy={"pack": {"cpus": 2}} if scene is packed else {}, cancel_on_kill=scene is not spared)
    for scene in scenes:
        scene.wait_for_runs(a=1, b=1)
        scene.wait_for_state("deferred")
    for scene in (marked, packed, unreachable, spared):
        scene.mark("failed")
    busy_airflow.pause(deleted.name)
    busy_airflow.mark_run(deleted.run, "failed")
    busy_airflow.api("DELETE", deleted.run.path)
    busy_airflow.api("DELETE", f"/connections/{unreachable.name}")
    assert all(scene.live_jobs() for scene in scenes)

    run = busy_airflow.trigger("hpc_sweep")
    assert busy_airflow.wait_for_run(run) == "failed"
    assert f"There is no connection '{unreachable.name}'" in busy_airflow.log(run, "cancel_orphans")
    assert [bool(scene.live_jobs()) for scene in scenes] == [False, False, False, True, True, True]

    unreachable.connect()
    run = busy_airflow.trigger("hpc_sweep")
    busy_airflow.wait_for_run(run)
    assert [name.partition(".")[0] for name in busy_airflow.xcom(run, "cancel_orphans")] == [unreachable.name]
    assert [bool(scene.live_jobs()) for scene in scenes] == [False, False, False, False, True, True]
    busy_airflow.start_triggerer()
    healthy.succeeds(a=1, b=1)
