"""`JobStatus.files`."""

from pathlib import Path

from tests.contract.suite import finish


def test_files_says_where_each_output_is_and_never_where_it_was(hook, policy, tmp_path):
    command = "echo a > small; printf '\\0' > raw"
    jobs = [
        {"name": "kept", "command": command, "outputs": ["small", {"path": "raw", "download_to": "got"}]},
        {"name": "mine", "command": command, "outputs": ["small"], "working_dir": tmp_path / "mine"},
    ]
    kept, mine = hook.run_stage("s", jobs, policy).job_statuses
    downloaded = {"location": str(tmp_path / "got/kept/raw"), "size": 1, "conn_id": None}
    assert kept.files == {
        "small": {"location": f"{kept.work_dir}/small", "size": 2, "conn_id": hook.conn_id},
        "raw": downloaded,
    }
    assert mine.files == {"small": {"location": str(tmp_path / "mine/small"), "size": 2, "conn_id": hook.conn_id}}

    stage_id = hook.submit_stage("s", jobs, policy | {"cleanup": "on_success"})
    for cleaned, own in (finish(hook, stage_id).job_statuses, hook.list_stages()[-1].job_statuses):
        assert not Path(cleaned.work_dir).exists()
        assert cleaned.files == {"small": {"location": None, "size": 2, "conn_id": None}, "raw": downloaded}
        assert own.files == mine.files
