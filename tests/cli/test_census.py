"""What is live, as seen by a scheduler's own inspector and by the one that any scheduler gets."""

import os
from pathlib import Path

import pytest

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli.conformance import conformance
from airflow_hpc_provider._core.engine.state.store import FolderStore, load_ledger
from airflow_hpc_provider._core.engine.watch import inspection
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK


@pytest.fixture
def stage(make_hook, slurm, tmp_path):
    """The scheduler, and the ledger of three jobs that stay queued."""
    hook = make_hook(SlurmHook, slurm.connection(work_dir=str(tmp_path / "it's $(work) *"), **QUICK))
    stage_id = hook.submit_stage("waiting", [{"command": "true", "resources": {"queue": "down"}}] * 3)
    return hook._watcher.scheduler, load_ledger(FolderStore(hook.state_dir / stage_id))


@pytest.mark.parametrize("general", [False, True])
def test_job_whose_reply_was_lost_is_seen_with_its_id(stage, slurm, monkeypatch, general):
    scheduler, ledger = stage
    native_id, ledger.submissions[0].native_id = ledger.submissions[0].native_id, None
    if general:
        monkeypatch.setattr(type(scheduler), "census", Scheduler.census)

    [[presence]] = portal.run(inspection.census(scheduler, [(ledger, set())]))

    assert (presence.native_id, presence.counts) == (native_id, {"queued": 3})
    assert ledger.submissions[0].native_id is None
    assert len(slurm.live_jobs()) == 3


def test_submission_that_may_yet_arrive_is_listed_until_it_is_abandoned(stage):
    scheduler, ledger = stage
    late = Submission(slots={3}, attempt=1, try_number=1, submitted_at=0)
    ledger.submissions = [late]

    [[presence]] = portal.run(inspection.census(scheduler, [(ledger, set())]))
    portal.run(scheduler.find(ledger, late, abandon=True))

    assert (presence.token, presence.native_id) == (late.token, None)
    assert portal.run(inspection.census(scheduler, [(ledger, set())])) == [[]]


def test_jobs_are_seen_after_their_folder_has_gone(stage):
    scheduler, ledger = stage
    portal.run(scheduler.staging.remove(ledger))

    assert portal.run(scheduler.staging.folders([ledger])) == []
    assert portal.run(inspection.census(scheduler, [(ledger, set())]))[0][0].counts == {"queued": 3}


def test_folder_is_as_old_as_its_last_ending_and_links_are_not_followed(stage):
    scheduler, ledger = stage
    root, token = Path(ledger.handle["folder"]), ledger.submissions[0].token
    os.utime(root, (1000, 1000))
    os.utime(root / "tokens" / token / "ends", (2000, 2000))
    root.with_name("link").symlink_to(root)

    [folder] = portal.run(scheduler.staging.folders([]))

    assert (folder.path, folder.tokens, folder.changed_at) == (str(root), {token}, 2000)
    assert portal.run(inspection.ledger_for(scheduler, folder)).stage_id == ledger.stage_id


def test_test_job_can_be_a_function_that_needs_no_source(make_hook, tmp_path):
    hook = make_hook(LocalHook, {"conn_type": "local", "extra": {"work_dir": str(tmp_path), **QUICK}})
    hook._watcher.scheduler.tested_by_function = True

    assert next(conformance(hook, None, 120, hook.log)).status == "ok"
