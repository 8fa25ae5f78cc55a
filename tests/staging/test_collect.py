"""What collecting makes of files that are empty, broken, or changed since their job ended."""

import pytest

from airflow_hpc_provider._core.staging.budget import CHECKED_EACH, MIB
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST
from tests.rigs.waiting import wait_for


def test_a_part_of_a_file_never_passes_for_the_whole(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection(**{**QUICK, "grace_period": 1}))
    specs = {"grown": {}, "shrunk": {"format": "json"}, "gone": {}, "spare": {"required": False}}
    jobs = [{"command": f"echo 1234 > {name}", "outputs": {"path": name, **spec}} for name, spec in specs.items()]
    stage = hook.submit_stage("changing", jobs)
    wait_for(lambda: not slurm.live_jobs())
    files = {path.name: path for path in slurm.work_dir.glob("changing-*/jobs/*/work/*")}
    files["grown"].write_text("x" * 10_000)
    files["shrunk"].write_text("12")
    files["gone"].unlink()
    files["spare"].unlink()

    wait_for(lambda: hook.check_stage_status(stage).status == "failed")

    grown, *others = hook.get_stage_results(stage).job_statuses
    assert (grown.status, grown.outputs["grown"]["location"]) == ("completed", str(files["grown"]))
    assert [job.reason for job in others] == ["bad_output", "missing_output", None]


@pytest.fixture
def local(make_hook, tmp_path):
    return make_hook(LocalHook, {"conn_type": "local", "extra": {**QUICK, "work_dir": str(tmp_path / "w"), "cpus": 4}})


@pytest.mark.parametrize("policy", [{}, {"pack": {"cpus": 2}}], ids=["plain", "packed"])
def test_empty_objectives_are_remarked_on(local, policy):
    jobs = [{"command": ": > $HPC_OBJECTIVES"}, {"command": "true"}]
    empty, silent = local.run_stage("s", jobs, FAST | policy).job_statuses
    assert (empty.status, empty.objectives, silent.message) == ("completed", None, None)
    assert "objectives file is empty" in empty.message


def test_a_format_is_checked_also_in_a_file_that_stays_out_of_xcom(local, tmp_path):
    def job(text, spaces=0, **spec):
        command = f"{{ echo '{text}'; head -c {spaces} /dev/zero | tr '\\0' ' '; }} > r"
        return {"command": command, "outputs": {"path": "r", "format": "json", **spec}}

    there = {"download_to": tmp_path / "got"}
    broken = [job("[1,", **there), job("[1,", MIB), job("[1,", 2 * MIB, **there), job("[1,", format="yaml", **there)]
    sound = [job('{"__type": 99999999999999999999999}', **there), job("[1]", MIB)]

    *judged, huge = local.run_stage("s", [*broken, *sound, job("[1,", CHECKED_EACH)], FAST).job_statuses

    assert [each.reason for each in judged] == ["bad_output"] * 4 + [None] * 2
    assert all("is not valid" in each.message for each in judged[:4])
    assert [each.message for each in judged[4:]] == [None] * 2
    assert (huge.status, "was not checked as JSON" in huge.message) == ("completed", True)
