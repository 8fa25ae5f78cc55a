"""Results as they arrive, and jobs added to a stage, through a hook."""

from pathlib import Path

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider.exceptions import InvalidStage, StageTimeout
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.rigs.waiting import wait_for


@pytest.fixture
def hook(make_hook, tmp_path):
    return make_hook(
        LocalHook, {"conn_type": "local", "extra": {"work_dir": str(tmp_path / "work"), "cpus": 8, **QUICK}}
    )


def test_a_job_has_its_results_while_its_stage_runs(hook, trace):
    quick = Job(name="quick", command='echo hi; echo 7 > "$HPC_OBJECTIVES"; echo 1 > out', outputs="out")
    stage_id = hook.submit_stage("s", [quick, Job(command=trace.wait)], FAST)
    wait_for(lambda: hook.check_status(stage_id, "quick").status == "completed")
    status = hook.check_stage_status(stage_id)
    job = status.job_statuses[0]
    assert (status.status, job.stage_id) == ("running", stage_id)
    assert (job.return_code, job.objectives, job.stdout, job.outputs) == (0, 7, "hi\n", {"out": "1\n"})


def test_as_completed_yields_each_job_once_also_those_added_meanwhile(hook, trace):
    slow, quick = (
        hook.submit_job(Job(name="slow", command=trace.wait)),
        hook.submit_job(Job(name="a", command="echo 1 > f")),
    )
    with pytest.raises(StageTimeout, match="No job was cancelled"):
        list(hook.as_completed(slow, timeout=0.5))
    seen = []
    for job in hook.as_completed(slow, quick, timeout=120):
        seen.append((job.name, job.stdout))
        if job.name == "a":
            hook.add_jobs(quick, [Job(name="b", command="cat f", inputs={"job": "a", "source": "f"})])
        else:
            trace.go()
    assert seen == [("a", ""), ("b", "1\n"), ("slow", "")]
    listed = [(each.stage_id, each.status, len(each.job_statuses)) for each in hook.list_stages()]
    assert listed == [(slow, "completed", 1), (quick, "completed", 2)]


def test_another_hook_reopens_an_ended_stage_unless_it_was_cleaned_up(hook, tmp_path):
    kept = hook.submit_stage("s", [Job(command="true")], FAST, working_dir=str(tmp_path))
    cleaned = hook.submit_stage("s", [Job(command="true")], {**FAST, "cleanup": "on_success"})
    assert finish(hook, kept).success
    assert finish(hook, cleaned).success
    other = LocalHook(hook.conn_id, hook.state_dir)
    other.add_jobs(kept, [Job(command="pwd")])
    assert [(job.name, job.stdout) for job in finish(hook, kept).job_statuses] == [
        ("job_0", ""),
        ("job_1", f"{tmp_path}\n"),
    ]
    with pytest.raises(InvalidStage, match="cleaned up"):
        other.add_jobs(cleaned, [Job(command="true")])
    assert [job.status for job in other.as_completed(cleaned)] == ["completed"]


def test_a_stream_of_added_jobs_is_watched_too(hook):
    stage_id = hook.submit_stage("s", [Job(command="true")], FAST)
    wait_for(lambda: hook.add_jobs(stage_id, [Job(command="true")]) or hook.list_stages()[0].completed_jobs, interval=0)
    assert finish(hook, stage_id).success


def test_run_stage_cancels_at_its_timeout(hook, trace):
    with pytest.raises(StageTimeout, match="is cancelled"):
        hook.run_stage("s", [Job(command=trace.linger)], FAST, timeout=3)
    assert [each.status for each in hook.list_stages()] in (["cancelled"], [])
    assert not trace.survivors()


def test_a_given_verdict_stands_and_its_excess_goes_by_location(hook, monkeypatch):
    monkeypatch.setattr(budget, "OBJECTIVES_IN_ALL", 10)

    def propose(progress):
        return [Job(command='echo 123456 > "$HPC_OBJECTIVES"')] if len(progress.ended) < 2 else []

    result = hook.run_stage("s", None, {**FAST, "cleanup": "on_success"}, propose=propose)
    first, second = (job.objectives for job in result.job_statuses)
    assert (result.success, first, Path(second["location"]).read_text()) == (True, 123456, "123456\n")


def test_the_warning_reaches_the_program_and_spares_the_shell_around_it(hook):
    program = "import signal, sys, time; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(85)); time.sleep(100)"
    job = Job(command=f"[ $HPC_SLICE = 2 ] || python3 -c '{program}' | cat", resources={"walltime": "60s"})
    (status,) = hook.run_stage("s", [job], {**FAST, "continue_on": [85], "warn_before": "56s"}).job_statuses
    (first,) = status.history
    assert (status.status, first["return_code"]) == ("completed", 85)
    hours = first["metrics"]["core_hours"] + status.metrics.get("core_hours", 0)
    assert status.metrics["total_core_hours"] == pytest.approx(hours, abs=1e-6)


def test_an_input_from_a_job_is_a_copy_and_one_that_is_absent_is_named(hook, tmp_path):
    jobs = [
        Job(name="a", command="echo 1 > f; mkdir d; echo 2 > d/g", working_dir=str(tmp_path / "own folder")),
        Job(command="echo 3 >> f; cat f d/g", inputs=[{"job": "a", "source": "f"}, {"job": "a", "source": "d"}]),
        Job(command="true", inputs={"job": "a", "source": "absent"}),
    ]
    _, reader, failed = hook.run_stage("s", jobs, FAST).job_statuses
    assert (reader.stdout, (tmp_path / "own folder/f").read_text()) == ("1\n3\n2\n", "1\n")
    assert "absent is not there" in failed.stderr


def test_an_outputs_location_is_an_input_and_a_missing_one_is_refused(hook):
    (maker,) = hook.run_stage("s", [Job(command="head -c 300000 /dev/zero > big", outputs="big")], FAST).job_statuses
    (user,) = hook.run_stage("s", [Job(command="wc -c < big", inputs=maker.outputs["big"])], FAST).job_statuses
    assert user.stdout == "300000\n"
    with pytest.raises(InvalidStage, match="/nowhere is not there"):
        hook.run_stage("s", [Job(command="true", inputs={"remote": "/nowhere"})], FAST)
