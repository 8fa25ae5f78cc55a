import zipfile
from pathlib import Path

import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.exceptions import HpcError
from tests.contract.suite import endings, finish

FAST = {"poll_interval": 0.2}


def archive_downloads(bohrium):
    links = bohrium.storage._links
    return sum(links.get(request.query.get("signature"), b"").startswith(b"PK") for request in bohrium.requests)


def test_only_outputs_come_back_and_the_archive_is_kept(bohrium, hook, tmp_path):
    bohrium.arm("log_fails", None)
    command = "echo junk > scratch; printf '\\0' > 'é 景.bin'; echo linked > ../x; ln -s ../x link.txt"
    (job,) = hook.run_stage("s", [Job(name="../a", command=command, outputs=["*.bin", "link.txt"])], FAST).job_statuses
    assert job.outputs["link.txt"] == "linked\n"
    assert Path(job.outputs["é 景.bin"]["location"]).read_bytes() == b"\0"
    assert sorted(path.name for path in Path(job.work_dir).iterdir()) == ["link.txt", "é 景.bin"]
    (kept,) = (tmp_path / "results").glob(f"s-*/backup/a-{job.native_id}.zip")
    assert kept.read_bytes() == bohrium.jobs[job.native_id].notes["result"]
    assert not any("scratch" in name for name in zipfile.ZipFile(kept).namelist())
    assert archive_downloads(bohrium) == 1


def test_archive_need_not_be_kept_and_cleanup_removes_the_folder(hook_with, tmp_path):
    hook = hook_with(keep_archive=False)
    assert hook.run_stage("kept", [Job(command="true")], FAST).success
    assert hook.run_stage("removed", [Job(command="true")], Policy(FAST, cleanup="on_success")).success
    (folder,) = (tmp_path / "results").iterdir()
    assert folder.name.startswith("kept-")
    assert sorted(path.name for path in folder.iterdir()) == ["jobs", "tokens"]


def test_outputs_come_from_a_working_dir_elsewhere(hook, tmp_path):
    job = Job(command="pwd > where.txt", working_dir=str(tmp_path / "personal"), outputs="where.txt")
    assert hook.run_stage("s", [job], FAST).artifacts == {"job_0/where.txt": f"{tmp_path}/personal\n"}


@pytest.mark.parametrize("kind", ["parent", "absolute", "symlink"])
def test_unsafe_archive_is_not_unpacked(bohrium, hook, tmp_path, kind):
    bohrium.unsafe_zip = kind
    result = hook.run_stage("s", [Job(command="true")], FAST)
    assert endings(result) == [("failed", "bad_output")]
    assert "is a link or leads out of its folder" in result.error_message
    assert not bohrium.escape_path.exists()
    assert [path.suffix for path in (tmp_path / "results").rglob("*") if path.is_file()] == [".zip"]


def test_job_cannot_write_another_jobs_results(hook):
    forge = "mkdir -p ../../../results/jobs/0; echo forged > ../../../results/jobs/0/1.out"
    jobs = [Job(command="echo mine"), Job(command=forge)]
    assert hook.run_stage("s", jobs, FAST).job_statuses[0].stdout == "mine\n"


def test_oversized_results_fail_their_job_alone(hook_with):
    jobs = [Job(command="head -c 2000000 /dev/zero > big", outputs="big"), Job(command="true")]
    result = hook_with(max_result_size="1MB").run_stage("s", jobs, FAST)
    assert endings(result) == [("failed", "bad_output"), ("completed", None)]
    assert "max_result_size" in result.error_message


@pytest.mark.parametrize("bohrium", ["newer"], indirect=True)
@pytest.mark.parametrize("fault", ["download_fails", "download_cut"])
def test_failed_download_is_repeated_with_a_fresh_link(bohrium, hook, fault):
    download = bohrium.storage.download

    def failing_now_and_then(request):
        # The verdict, the archive in its stead, and later the archive for the results.
        if bohrium.calls["download"] in (1, 2, 4):
            bohrium.arm(fault)
        return download(request)

    failing_now_and_then.__name__ = "download"
    bohrium.storage.download = failing_now_and_then
    result = hook.run_stage("s", [Job(command="echo 1 > out", outputs="out")], FAST)
    assert result.artifacts == {"job_0/out": "1\n"}
    assert (bohrium.calls["add"], bohrium.calls["download"]) == (1, 5)


def test_verdict_is_read_from_the_archive_when_no_logs_are_listed(bohrium, hook):
    detail = bohrium.api.detail
    bohrium.api.detail = lambda request, job: {**detail(request, job), "jobFiles": None}
    result = hook.run_stage("s", [Job(command="true"), Job(command="false")], FAST)
    assert endings(result) == [("completed", None), ("failed", "exit_code")]


def test_unwritable_results_dir_does_not_cost_the_job(bohrium, hook, tmp_path):
    (tmp_path / "results").touch()
    stage_id = hook.submit_stage("s", [Job(command="true")], Policy(FAST, retry_max=1))
    with pytest.raises(HpcError, match="results_dir"):
        finish(hook, stage_id)
    (tmp_path / "results").unlink()
    assert finish(hook, stage_id).success
    assert bohrium.calls["add"] == 1
