"""How jobs end when something comes between: a cancel between slices, a closed pipe, a deleted stage folder."""

import shutil

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.rigs.waiting import wait_for


@pytest.fixture
def hook(make_hook, tmp_path):
    extra = {"work_dir": str(tmp_path / "work"), "cpus": 8, **QUICK, "grace_period": 1}
    return make_hook(LocalHook, {"conn_type": "local", "extra": extra})


@pytest.mark.parametrize("whole_stage", [False, True])
@pytest.mark.parametrize("pack", [None, {"cpus": 1}], ids=["plain", "packed"])
def test_a_cancel_just_after_a_slice_cancels_the_job(hook, trace, tmp_path, pack, whole_stage):
    job = Job(name="long", command=f"{trace.count}; exit 85")
    stage_id = hook.submit_stage("s", [job], {**FAST, "continue_on": 85, "pack": pack})
    wait_for(lambda: list(tmp_path.glob("work/*/tokens/*/ends/1")))

    assert hook.cancel_stage(stage_id) if whole_stage else hook.cancel_job(stage_id, "long")

    (status,) = finish(hook, stage_id).job_statuses
    assert (status.status, status.reason, status.message) == (
        "cancelled",
        "cancelled",
        "was cancelled after its slice 1",
    )
    assert trace.runs() == ["long"]


def test_a_cancel_after_the_last_slice_comes_too_late(hook, tmp_path):
    stage_id = hook.submit_stage(
        "s", [Job(name="long", command="exit 85")], {**FAST, "continue_on": 85, "max_slices": 1}
    )
    wait_for(lambda: list(tmp_path.glob("work/*/tokens/*/ends/1")))

    assert not hook.cancel_job(stage_id, "long")
    assert finish(hook, stage_id).job_statuses[0].status == "failed"


@pytest.mark.parametrize("pack", [None, {"cpus": 3}], ids=["plain", "packed"])
def test_a_closed_pipe_is_explained_with_remedies_that_work(hook, pack):
    texts = [
        "seq 1000000 | head -n 1",
        "{ seq 1000000 || true; } | head -n 1",
        "set +o pipefail; seq 1000000 | head -n 1",
    ]

    broken, *mended = hook.run_stage("s", [Job(command=text) for text in texts], {**FAST, "pack": pack}).job_statuses

    assert all(words in broken.message for words in ("141", "had closed", "|| true; } | head", "set +o pipefail"))
    assert [(each.status, each.stdout) for each in mended] == [("completed", "1\n")] * 2


def test_deleted_folders_cancel_their_jobs_and_the_other_stages_go_on(hook, trace, tmp_path):
    doomed = [hook.submit_stage("doomed", [Job(command=trace.linger)], FAST) for _ in range(2)]
    healthy = hook.submit_stage("healthy", [Job(name="late", command="sleep 4; echo 7")], FAST)
    wait_for(lambda: len(trace.runs()) == 2)
    for folder in tmp_path.glob("work/doomed-*"):
        shutil.rmtree(folder)
    arrivals = hook.as_completed(*doomed, healthy, timeout=60)

    assert next(arrivals).stdout == "7\n"
    with pytest.raises(HpcError, match="has been deleted") as raised:
        next(arrivals)

    assert raised.type is HpcError
    assert trace.survivors() == []


def test_a_check_that_finds_the_folder_deleted_cancels_the_jobs(hook, trace, tmp_path):
    stage_id = hook.submit_stage("s", [Job(command=trace.linger)], FAST)
    wait_for(trace.runs)
    shutil.rmtree(next(tmp_path.glob("work/s-*")))

    with pytest.raises(HpcError, match="has been deleted"):
        finish(hook, stage_id)

    assert trace.survivors() == []
