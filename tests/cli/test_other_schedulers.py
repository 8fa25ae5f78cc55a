"""What the commands do to one stage, on the schedulers that have only a stand-in."""

import json
import re

import pytest

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli import sweep
from airflow_hpc_provider._airflow.cli.survey import OwnStage
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._core.engine.state.store import FolderStore, load_ledger
from airflow_hpc_provider._core.engine.watch import inspection
from airflow_hpc_provider.testing._sshd import Sshd
from tests.cli.conftest import not_ok
from tests.conftest import QUICK
from tests.contract.test_bohrium import BohriumSite
from tests.contract.test_clusterx import ClusterxSite
from tests.contract.test_unischeduler import UniSchedulerSite
from tests.schedulers.panda.site import panda_site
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


def test_a_site_conforms_and_its_saved_exchanges_hold_no_secret(site, check, tmp_path):
    setup = {"login_setup": [*filter(None, [site.connection()["extra"].get("login_setup")]), "LICENCE='s3cret one'"]}
    connection = site.connection(**QUICK, job_defaults={"env": {"DB": "s3cret-two"}, "setup": "echo $DB"})
    # Bohrium has no login.
    connection["extra"] |= {} if isinstance(site, BohriumSite) else setup

    code, checks = check(connection, "--submit", "--save", str(tmp_path / "saved"))

    assert (code, not_ok(checks)) == (0, {})
    assert list(checks)[-4:] == ["test job", "exit code", "lookup", "cancel"]
    assert not site.live_jobs()
    saved = (tmp_path / "saved").read_text()
    assert checks["cancel"]["detail"].split()[1] in json.dumps(json.loads(saved)["exchanges"])
    grants = (
        [request.bearer or request.query["signature"] for request in site.stand_in.requests]
        if isinstance(site, BohriumSite)
        else []
    )
    assert [secret for secret in ("s3cret", *grants) if secret in saved] == []
    assert (tmp_path / "saved").stat().st_mode & 0o777 == 0o600


def test_panda_is_checked_on_the_grid_and_no_token_is_saved(check, tmp_path):
    with panda_site() as site:
        site.grid.configure(results="stomp_copied")
        connection = site.connection(**QUICK, command_jobs="local", work_dir=str(tmp_path / "work"))

        code, checks = check(connection, "--submit", "--save", str(tmp_path / "saved"))

        assert (code, not_ok(checks), site.live_jobs()) == (0, {}, [])
        tokens = [re.search(r'"_token": "([^"]+)"', work["context"])[1] for work in site.grid.works()]
        password = re.search(r"broker_password = (\w+)", (site.grid.folder / "idds.cfg").read_text())[1]
    saved = (tmp_path / "saved").read_text()
    assert len(tokens) == 3
    assert "transform_status" in saved
    # A job's files come back compressed, where a secret that it printed would not be recognised.
    assert '"eJ' not in saved
    assert [secret for secret in (connection["password"], password, *tokens) if secret in saved] == []


def test_a_logins_environment_is_not_saved(check, tmp_path, monkeypatch):
    (tmp_path / ".bash_profile").write_text("export LICENCE=s3cret-one OTHER='s3cret two'\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setenv("AMBIENT", "s3cret-three")

    check({"conn_type": "local", "extra": {"login_shell": True}}, "--save", str(tmp_path / "saved"))

    saved = (tmp_path / "saved").read_text()
    assert "export LICENCE=***" in saved
    assert "s3cret" not in saved


def test_a_site_that_hides_an_exit_code_is_told_so(check, tmp_path):
    with BohriumStandIn() as service:
        look = service.api._look
        # A site that calls every failure a stop.
        service.api._look = lambda job: (seen := look(job)) | ({"webStatus": 5} if seen["status"] == -1 else {})
        connection = BohriumSite(service, tmp_path).connection(**QUICK)

        code, checks = check(connection, "--submit")

    assert (code, not_ok(checks)) == (1, {"exit code": "failed"})
    assert re.search("assumes that a job that exits with 7.*reported as cancelled", checks["exit code"]["detail"])
    assert "--save" in checks["exit code"]["remedy"]


def test_a_site_that_renames_jobs_or_forbids_a_cancel_is_told_so(check):
    with ClusterxStandIn() as platform:
        record = platform._record
        platform._record = lambda job: record(job) | {"job_name": "renamed"}
        platform.arm("cancel_fails", times=5)

        code, checks = check(ClusterxSite(platform).connection(**QUICK | {"grace_period": 1}), "--submit")

    assert (code, not_ok(checks)) == (1, {"lookup": "failed", "cancel": "failed"})
    assert "was not found" in checks["lookup"]["detail"]
    assert "you may cancel" in checks["cancel"]["detail"]


def test_an_orphan_is_seen_and_cancelled(site, make_hook):
    hook = make_hook(site.hook_class, site.connection(**QUICK))
    scheduler = hook._watcher.scheduler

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
