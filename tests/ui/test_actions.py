"""Stopping and rerunning jobs from the tab, in Chromium and a real Airflow."""

import httpx
import pytest
from playwright.sync_api import expect
from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

from airflow_hpc_provider._airflow.compat import database
from airflow_hpc_provider._airflow.compat.database import TaskKey
from tests.conftest import QUICK
from tests.ui.browsing import names, open_tab

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]

DAGS = """
from airflow.sdk import DAG, task

from airflow_hpc_provider.operators.local import LocalOperator

COMMANDS = {
    "good": "[ ! -e made ] && touch made",
    "flaky": "[ -e $HERE/mended ]",
    "child": "true",
    "hung": "[ -e $HERE/unstuck ] || sleep 600",
    "behind": "true",
    "slow": "until [ -e $HERE/gate ]; do sleep 0.2; done",
}
AFTER = {"child": ["flaky"], "behind": ["hung"]}
COUNTED = "echo >> $HERE/runs.$ME; %s && wc -l < $HERE/runs.$ME > $HPC_OBJECTIVES"

with DAG("steered"):
    stage = LocalOperator(
        task_id="stage",
        conn_id="steered",
        policy={"poll_interval": 1},
        jobs=[
            {
                "name": name,
                "command": COUNTED % ("{ " + command + "; }"),
                "after": AFTER.get(name, []),
                "env": {"ME": name, "HERE": "{{ dag_run.conf.here }}"},
            }
            for name, command in COMMANDS.items()
        ],
    )

    @task
    def values(result):
        return {job["name"]: job["objectives"] for job in result["job_statuses"]}

    values(stage.output)
"""


def act(tab, label, *, job=None, saying):
    if job:
        names(tab).filter(has_text=job).click()
    tab.get_by_role("button", name=label).click()
    expect(tab.locator("#consequences")).to_contain_text(saying)
    tab.locator("#agree").click()
    expect(tab.locator("#confirm")).to_be_hidden()


def defer_under_a_reused_trigger_id(airflow, run, monkeypatch):
    """Says that the task was woken from a trigger with the id of its present one, as SQLite can make it."""
    engine = create_engine(airflow.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"])
    monkeypatch.setattr(database, "create_session", sessionmaker(engine).begin)
    reused = airflow.task(run, "stage")["trigger"]["id"]
    assert database.has_left_trigger(TaskKey(*run, "stage", -1), reused)
    engine.dispose()
    assert airflow.task(run, "stage")["trigger"]["id"] != reused
    airflow.wait_until_watched(run, "stage")


def test_jobs_are_stopped_and_rerun_once_and_only_by_those_who_may(airflow, page, sign_in, monkeypatch, tmp_path):
    extra = {"work_dir": str(tmp_path / "work"), "cpus": 6, **QUICK}
    airflow.add_connection("steered", {"conn_type": "local", "extra": extra})
    airflow.write_dag("steered.py", DAGS)
    run = airflow.trigger("steered", {"here": str(tmp_path)})
    sent = []
    page.on("request", lambda request: request.method == "POST" and "/hpc-tab/" in request.url and sent.append(request))
    tab = open_tab(page, airflow, run, "stage")
    states = tab.locator("#states button")

    def send_again(request, token, **changes):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        body = request.post_data_json | changes
        return httpx.post(request.url, json=body, headers=headers, trust_env=False, timeout=120)

    expect(states).to_have_text(["1 completed", "1 failed", "1 cancelled", "2 running", "1 queued"])
    (tmp_path / "mended").touch()
    act(tab, "Rerun the failed jobs", saying="These will run again too: child.")
    expect(states).to_have_text(["3 completed", "2 running", "1 queued"])

    defer_under_a_reused_trigger_id(airflow, run, monkeypatch)
    airflow.triggerers[0].stop()
    airflow.reset_triggerers()
    act(tab, "Rerun this job", job="good", saying="No other job is affected.")
    asked, rerun = sent[-2:]
    expect(tab.locator("#job pre").first).to_have_text("2")
    admin = sign_in(airflow.username)
    assert send_again(rerun, admin).status_code == 200
    assert "no job 'nobody'" in send_again(rerun, admin, id="typo", names=["nobody"]).json()["detail"]
    assert "another try" in send_again(rerun, admin, id="late", try_number=7).json()["detail"]

    act(tab, "Stop this job", job="hung", saying="will not run: behind.")
    expect(states).to_have_text(["3 completed", "2 cancelled", "1 running"])
    for request in (asked, rerun, sent[-1]):
        tokens = [None, sign_in("viewer"), sign_in("other_team")]
        codes = [send_again(request, token, id="theirs", names=["slow"]).status_code for token in tokens]
        assert codes == [401, 403, 403]

    (tmp_path / "gate").touch()
    assert airflow.wait_for_run(run) == "failed"
    expect(tab.locator("#freshness")).to_contain_text("Ended")
    (tmp_path / "unstuck").touch()
    act(tab, "Rerun the failed jobs", saying="This clears: stage, values.")
    airflow.wait_for_task(run, "values", "success")
    assert send_again(sent[-1], admin).status_code == 200

    assert airflow.wait_for_run(run) == "success"
    assert airflow.task(run, "stage")["try_number"] == 2
    assert airflow.xcom(run, "values") == {"good": 2, "flaky": 2, "child": 1, "hung": 2, "behind": 1, "slow": 1}
    for event in ("hpc_rerun_jobs", "hpc_stop_jobs"):
        entries = airflow.api("GET", "/eventLogs", event=event)["event_logs"]
        filed = {(each["owner"], each["dag_id"], each["run_id"], each["task_id"]) for each in entries}
        assert filed == {("admin", *run, "stage")}
    assert send_again(rerun, admin, id="misfiled", dag_id="another").status_code == 422
    assert [each["event"] for each in airflow.log_records(run, "stage", -1, 2) if each.get("level") == "error"] == []
