"""One hook, from many threads and for many stages, on a real Slurm."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, endings, finish
from tests.rigs.waiting import wait_for
from tests.scale import stages


def test_eight_threads_share_a_new_hook_and_one_login(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK))

    def run(number):
        return hook.run_stage("s", [{"command": f'echo {number} > "$HPC_OBJECTIVES"'}], FAST)

    with ThreadPoolExecutor(8) as pool:
        assert [result.job_statuses[0].objectives for result in pool.map(run, range(8))] == list(range(8))
    assert slurm.logins() == 1


def test_checks_share_a_poll_and_cancels_a_command(slurm, make_hook):
    hook = make_hook(SlurmHook, stages.on_down(slurm, min_poll_interval=1))
    ids = [hook.submit_stage("s", stages.waiting_jobs(1), {"poll_interval": 600}) for _ in range(8)]

    for stage_id in ids:
        assert hook.check_stage_status(stage_id).counts == {"queued": 1}
        time.sleep(0.2)
    assert all(stages.ledger_of(hook, stage_id).looked_at for stage_id in ids)
    assert len(slurm.faults.calls("squeue")) <= 2

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(hook.cancel_stage, ids))
    assert len(slurm.faults.calls("scancel")) <= 3
    assert not slurm.live_jobs()


def test_one_call_cancels_many_stages_with_one_command(slurm, make_hook):
    hook = make_hook(SlurmHook, stages.on_down(slurm, min_poll_interval=1))
    ids = [hook.submit_stage("s", stages.waiting_jobs(1), {"poll_interval": 600}) for _ in range(9)]
    *doomed, spared = ids

    with pytest.raises(KeyError, match="no stage 'mistyped'"):
        hook.cancel_stage(*doomed, "mistyped")
    assert not slurm.faults.calls("scancel")

    assert hook.cancel_stage(*doomed, doomed[0])
    assert len(slurm.faults.calls("scancel")) == 1
    assert len(slurm.live_jobs()) == 1

    assert not hook.cancel_stage(doomed[0], spared)
    assert not slurm.live_jobs()
    assert [endings(finish(hook, each)) for each in ids] == [[("cancelled", "cancelled")]] * 9


def test_stage_that_one_hook_runs_is_cancelled_by_another_and_by_a_thread(slurm, make_hook):
    hook = make_hook(SlurmHook, stages.on_down(slurm, **QUICK))
    for canceller in (hook, SlurmHook(hook.conn_id, hook.state_dir)):
        before = set(hook.state_dir.glob("*"))
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(hook.run_stage, "s", stages.waiting_jobs(1), FAST)
            wait_for(slurm.live_jobs)
            (folder,) = set(hook.state_dir.glob("*")) - before
            assert canceller.cancel_stage(folder.name)
            assert endings(running.result(120)) == [("cancelled", "cancelled")]
        assert not finish(canceller, folder.name).success
        canceller._close()
