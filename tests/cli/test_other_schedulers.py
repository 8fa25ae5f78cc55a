"""What the commands do to one stage, on the schedulers that have only a stand-in."""

import logging

import pytest

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli import check, sweep
from airflow_hpc_provider._airflow.cli.survey import OwnStage
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._core.engine import inspection
from airflow_hpc_provider._core.engine.store import FolderStore, load_ledger
from airflow_hpc_provider.testing._sshd import Sshd
from tests.conftest import QUICK
from tests.contract.test_bohrium import BohriumSite
from tests.contract.test_clusterx import ClusterxSite
from tests.contract.test_unischeduler import UniSchedulerSite
from tests.standins.bohrium import BohriumStandIn
from tests.standins.clusterx import ClusterxStandIn
from tests.standins.unischeduler import UniSchedulerStandIn


@pytest.fixture(params=["bohrium", "clusterx", "unischeduler"])
def site(request, tmp_path):
    if request.param == "bohrium":
        with BohriumStandIn() as service:
            yield BohriumSite(service, tmp_path)
    elif request.param == "clusterx":
        with ClusterxStandIn() as platform:
            yield ClusterxSite(platform)
    else:
        with Sshd() as sshd, UniSchedulerStandIn() as cluster:
            yield UniSchedulerSite(cluster, sshd)


def test_connection_is_checked_and_an_orphan_is_seen_and_cancelled(site, make_hook):
    hook = make_hook(site.hook_class, site.connection(**QUICK))
    scheduler = hook._watcher.scheduler

    findings = [*check.diagnose(hook), check.run_test_job(hook, None, 240, logging.getLogger())]

    assert [each for each in findings if each.status != "ok"] == []

    stage_id = hook.submit_stage("orphan", [{"command": "sleep 600"}] * 2)
    ledger = load_ledger(FolderStore(hook.state_dir / stage_id))
    ids = {submission.native_id for submission in ledger.submissions}
    ledger.submissions[-1].native_id = None
    [live] = portal.run(inspection.census(scheduler, [(ledger, set())]))

    assert {each.native_id for each in live} == ids
    assert sum(each.counts.total() for each in live) == 2
    assert [each.path for each in portal.run(scheduler.staging.folders([]))] == [
        *filter(None, [ledger.handle.get("folder")])
    ]

    stage = OwnStage(TaskKey("dag", "run", "task", -1), ledger, live=live)

    assert portal.run(sweep.cancel_stage(hook._watcher, stage)).action == "cancelled"
    assert not site.live_jobs()
    assert portal.run(inspection.census(scheduler, [(ledger, set())])) == [[]]
