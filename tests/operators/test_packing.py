"""Packed stages under a real Airflow on a real Slurm."""

import json

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from tests.operators.scenes import MARKS, TASK, side_by_side

pytestmark = MARKS

PACKED = {"pack": {"cpus": 2}}

_LARGE = """
def jobs():
    yield {{"name": "broken", "command": "echo why >&2; exit 3"}}
    yield {slow!r}
    for number in range(50_000):
        yield {{"command": "sleep 600"}}

SlurmOperator(
    task_id="stage", conn_id=NAME, stage_name=NAME, jobs_from=jobs,
    policy={{"poll_interval": 2, "pack": {{"cpus": 2}}, "fail_fast": True}},
)
"""


def start(scene, **arguments):
    jobs = [scene.job("a", 'echo 1 > "$HPC_OBJECTIVES"'), scene.job("b"), scene.job("c", after="b")]
    scene.start(jobs=jobs, policy=PACKED, **arguments)
    scene.release("a")
    scene.wait_for_runs(a=1, b=1)
    scene.wait_until_watched()
    scene.wait(lambda: scene.xcoms().get("objectives") == {"a": 1}, "the first job's objectives")


@side_by_side
def test_a_packed_stage_shows_results_early_and_needs_one_submission(scene):
    start(scene)
    scene.succeeds(a=1, b=1, c=1)
    assert len(scene.faults.calls("sbatch")) == 1


@side_by_side
def test_clear_ends_the_allocation_and_reuses_what_is_done(scene):
    start(scene, reuse_completed=True)
    scene.clear(**({"keep_task_state": True} if SINCE_3_4 else {}))
    scene.wait_for_runs(a=1, b=2)
    scene.succeeds(tries=2, a=1, b=2, c=1)


@side_by_side
def test_a_templates_secret_in_an_option_reaches_each_allocation_and_nothing_that_users_read(scene):
    scene.airflow.add_connection(f"{scene.name}_licence", {"conn_type": "generic", "password": "s3cret-option"})
    pack = {"cpus": 2, "options": {"comment": f"{{{{ conn.{scene.name}_licence.password }}}}"}}
    then = f'{scene.slurm.bin}/squeue -h -j "$SLURM_JOB_ID" -o "%i %k" >>seen; [ "$HPC_ATTEMPT" = 2 ]'
    scene.start(jobs=[scene.job("a", then)], policy={"pack": pack, "retry_max": 1, "idle_timeout": 0})
    scene.wait_for_runs(a=1)
    scene.wait_until_watched()

    stored = scene.airflow.state_store(scene.run, TASK)
    assert stored["hpc.pack-options"]["encrypted"]
    assert "s3cret" not in json.dumps([stored, scene.xcoms(), scene.airflow.api("GET", "/variables"), scene.log()])
    scene.succeeds(a=2)
    comments = dict(line.split() for line in (scene.folder / "seen").read_text().splitlines())
    assert list(comments.values()) == ["s3cret-option"] * 2


@side_by_side
def test_marking_failed_ends_the_allocation(scene):
    start(scene)
    scene.mark("failed")
    scene.wait_until_no_jobs()
    assert scene.runs() == {"a": 1, "b": 1}


@side_by_side
def test_a_large_stage_puts_no_part_of_its_results_in_xcom(scene):
    scene.connect()
    scene.write(_LARGE.format(slow=scene.job("a")))
    scene.trigger()
    scene.wait(lambda: "return_value" in scene.xcoms(), "the result")
    xcoms = scene.xcoms()
    result = xcoms["return_value"]
    assert (xcoms["objectives"], xcoms["results_details"]) == (None, None)
    assert result["counts"] == xcoms["stage_status"]["counts"] == {"failed": 1, "cancelled": 50_001}
    assert (result["job_statuses"], len(result["failures"]), result["failures"][0]["stderr"]) == (None, 100, "why\n")
    assert result["results_location"].startswith(str(scene.work_dir))
    scene.wait_until_no_jobs()
