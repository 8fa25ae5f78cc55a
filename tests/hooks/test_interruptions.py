"""A hook's process is stopped, or what it stored is damaged."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, Trace, endings
from tests.rigs.waiting import wait_for


@pytest.fixture
def connection(tmp_path):
    return {"conn_type": "local", "extra": {"work_dir": str(tmp_path / "work"), **QUICK}}


@pytest.fixture
def hook(make_hook, connection):
    return make_hook(LocalHook, connection)


def in_a_process(hook, method, job):
    program = (
        "import json, sys; from airflow_hpc_provider.hooks.local import LocalHook\n"
        f"LocalHook(*sys.argv[1:3]).{method}('s', [json.loads(sys.argv[3])])"
    )
    return subprocess.Popen([sys.executable, "-c", program, hook.conn_id, hook.state_dir, json.dumps(job)])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_cancels_the_stage(hook, tmp_path, number):
    trace = Trace(tmp_path / "trace")
    with in_a_process(hook, "run_stage", Job(command=trace.linger)) as process:
        wait_for(trace.runs)
        process.send_signal(number)
    (folder,) = hook.state_dir.iterdir()
    assert process.returncode in (128 + number, -number)
    assert not trace.survivors()
    assert endings(hook.get_stage_results(folder.name)) == [("cancelled", "cancelled")]


def test_stage_whose_submitter_was_killed_in_its_upload_fails_as_never_sent(make_hook, connection, tmp_path):
    (tmp_path / "bin").mkdir()
    # With these options, tar takes the pieces of the inputs.
    (tmp_path / "bin/tar").write_text(
        f'#!/bin/sh\n[ "$1" = -xmo ] || exec {shutil.which("tar")} "$@"\n'
        f"touch {tmp_path}/uploading; while [ -e {tmp_path}/big ]; do sleep 0.1; done\n"
    )
    (tmp_path / "bin/tar").chmod(0o755)
    with (tmp_path / "big").open("wb") as file:
        file.truncate(60 * 1024**2)
    hook = make_hook(LocalHook, connection)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        with in_a_process(hook, "submit_stage", Job(command="true", inputs=[str(tmp_path / "big")])) as process:
            wait_for((tmp_path / "uploading").exists)
            process.kill()
    (tmp_path / "big").unlink()
    (folder,) = hook.state_dir.iterdir()

    assert hook.check_stage_status(folder.name).status == "failed"
    assert "never sent" in hook.get_stage_results(folder.name).error_message
    assert not list((tmp_path / "work").glob("s-*"))


def test_truncated_ledger_names_the_file_and_the_remedy(hook):
    stage_id = hook.submit_stage("s", [Job(command="true")])
    file = hook.state_dir / stage_id / "ledger.json"
    file.write_text(file.read_text()[:50])
    with pytest.raises(HpcError, match=rf"{file} is damaged.*Restore it"):
        hook.check_stage_status(stage_id)


def test_retry_for_a_bad_output_downloads_only_that_jobs_outputs(hook, tmp_path):
    out = [{"path": "out", "download_to": tmp_path / "got"}]
    # Its second attempt marks the other's download, which a second download would undo.
    first, second = 'echo { > "$HPC_OBJECTIVES"', f"echo X > {tmp_path}/got/good/out"
    again = f'echo 2 > out; if [ "$HPC_ATTEMPT" = 1 ]; then {first}; else {second}; fi'
    jobs = [Job(name="good", command="echo 1 > out", outputs=out), Job(name="bad", command=again, outputs=out)]
    result = hook.run_stage("s", jobs, {**FAST, "retry_max": 1})
    assert [job.attempts for job in result.job_statuses] == [1, 2]
    assert result.artifacts["good/out"] == {"location": str(tmp_path / "got/good/out"), "size": 2}
    assert [(tmp_path / "got" / name / "out").read_text() for name in ("good", "bad")] == ["X\n", "2\n"]


def test_backslash_in_work_dir_is_refused_before_anything_is_submitted(slurm, make_hook, tmp_path):
    hook = make_hook(SlurmHook, slurm.connection(work_dir=str(tmp_path / "a\\b")))
    with pytest.raises(InvalidStage, match="work_dir with no backslash"):
        hook.run_stage("s", [Job(command="true")])
    assert not slurm.faults.calls("sbatch")


def test_local_job_that_cannot_be_started_fails_with_the_cause(hook, tmp_path):
    trace = Trace(tmp_path / "trace")
    stage_id = hook.submit_stage("s", [Job(command=trace.wait)] * 3, {**FAST, "max_concurrent": 1})
    (token,) = (tmp_path / "work").glob("s-*/tokens/*")
    (token / "2.log").mkdir()
    trace.go()
    wait_for(lambda: hook.check_stage_status(stage_id).completed_jobs == 3)
    first, second, third = hook.get_stage_results(stage_id).job_statuses
    assert (first.status, second.message, third.status) == (
        "completed",
        "could not be started: Is a directory",
        "completed",
    )
