"""Files that change between a job's end and their collection."""

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for


def test_a_part_of_a_file_never_passes_for_the_whole(slurm, make_hook, tmp_path):
    hook = make_hook(SlurmHook, slurm.connection(**{**QUICK, "grace_period": 1}))
    specs = {"grown": {}, "shrunk": {"format": "json"}, "gone": {}, "spare": {"required": False}}
    jobs = [
        {"command": f"echo 1234 > {name}", "working_dir": tmp_path, "outputs": {"path": name, **spec}}
        for name, spec in specs.items()
    ]
    stage = hook.submit_stage("changing", jobs)
    wait_for(lambda: not slurm.live_jobs())
    (tmp_path / "grown").write_text("x" * 10_000)
    (tmp_path / "shrunk").write_text("12")
    (tmp_path / "gone").unlink()
    (tmp_path / "spare").unlink()

    wait_for(lambda: hook.check_stage_status(stage).status == "failed")

    grown, *others = hook.get_stage_results(stage).job_statuses
    assert (grown.status, grown.outputs["grown"]["location"]) == ("completed", f"{tmp_path}/grown")
    assert [job.reason for job in others] == ["bad_output", "missing_output", None]
