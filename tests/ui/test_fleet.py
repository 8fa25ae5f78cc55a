"""The HPC page in Chromium, inside a real Airflow that is served under a prefix."""

import os
import re
import socket

import httpx
import pytest
from playwright.sync_api import expect

from tests.conftest import QUICK
from tests.rigs.waiting import wait_for

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]

MARKUP = "<img src=x onerror=top.pwned=1>"
DAGS = f"""
from airflow.sdk import DAG

from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("fleet"):
    policy = {{"poll_interval": 1, "min_success_ratio": 0.1}}
    bad = [{{"name": f"bad_{{n}}", "command": "exit 3"}} for n in range(2)]
    LocalOperator(
        task_id="done",
        conn_id="fleet_idle",
        deferrable=False,
        policy={{**policy, "pack": {{"cpus": 2, "walltime": "10m"}}}},
        jobs=[*bad, {{"name": "good", "command": "sleep 1"}}],
    )
    long = {{"name": "long", "command": "sleep 600"}}
    jobs = [bad[0], long, *({{"name": f"next_{{n}}", "command": "true", "after": "long"}} for n in range(3))]
    going = LocalOperator.partial(task_id="going", stage_name={MARKUP!r}, conn_id="fleet_busy", policy=policy)
    going.expand(jobs=[jobs])
    SlurmOperator(task_id="cut_off", conn_id="fleet_down", command="true")
"""


@pytest.fixture(scope="module")
def run(airflow, tmp_path_factory):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        down = {"host": "127.0.0.1", "port": refusing.getsockname()[1], "login": "nobody", "password": "none-at-all"}
        airflow.add_connection("fleet_down", {"conn_type": "slurm", **down, "extra": {"look_for_keys": False}})
        for name in ("fleet_idle", "fleet_busy"):
            extra = {"work_dir": str(tmp_path_factory.mktemp(name)), "cpus": 2, **QUICK}
            airflow.add_connection(name, {"conn_type": "local", "extra": extra})
        airflow.write_dag("fleet.py", DAGS)
        run = airflow.trigger("fleet")
        airflow.wait_for_task(run, "done", "success")
        airflow.wait_until_watched(run, "going", map_index=0)
        airflow.wait_for_task(run, "cut_off", "deferred")
        yield run
        airflow.mark_run(run, "failed")
        wait_for(lambda: not airflow.http.get("/hpc-tab/api/fleet?search=fleet").json()["live"]["rows"])


def test_the_page_shows_connections_stages_failures_and_hours_and_leads_to_the_tabs(airflow, run, page):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{airflow.url}/")
    page.get_by_role("link", name="HPC", exact=True).click()
    fleet = page.frame_locator("iframe[title=HPC]")

    def card(name):
        return fleet.locator(".connection").filter(has_text=name)

    expect(card("fleet_busy")).to_contain_text("ReachableLast seen just now1 stage: 1 running, 3 queued")
    expect(card("fleet_down")).to_contain_text(re.compile("Out of reach since .*Not seen yet"))
    expect(card("fleet_idle")).to_contain_text("Not in useLast seen")
    going = fleet.locator("#live tr").filter(has_text="fleet.going[0]")
    cells = [f"fleet.going[0]{MARKUP}", run.run_id, "fleet_busy", "", "0", "1", "1", "3", re.compile("^3 wait.* job")]
    expect(going.locator("td")).to_have_text(cells)
    assert fleet.locator("img").count() == 0
    node = fleet.locator("#by-node > .sum").filter(has_text="on fleet_idle")
    expect(node).to_have_text(re.compile(f"^{socket.gethostname().partition('.')[0]}.* on fleet_idle1 stage2$"))
    reason = fleet.locator("#by-reason > .sum").filter(has_text="exited with an error")
    reason.get_by_role("button").click()
    expect(reason.locator(".parts .sum").filter(has_text="fleet.done")).to_have_text(f"fleet.done{run.run_id}2")
    expect(fleet.locator("#by-day > .sum")).to_have_count(7)
    expect(fleet.locator("#by-dag").get_by_role("link", name="fleet", exact=True)).to_be_visible()

    backgrounds = set()
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        expect(fleet.locator("html.dark")).to_have_count(int(theme == "dark"))
        backgrounds.add(fleet.locator("th").first.evaluate("cell => getComputedStyle(cell).backgroundColor"))
        if folder := os.environ.get("HPC_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/fleet-{theme}.png")
    assert len(backgrounds) == 2
    assert fleet.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")

    fleet.get_by_role("button", name="30 days").click()
    expect(fleet.locator("#by-day > .sum")).to_have_count(30)
    fleet.get_by_role("searchbox").fill("FLEET_busy going")
    expect(fleet.locator("#live tr")).to_have_count(1)
    going.get_by_role("link").click()
    expect(fleet.locator("#rows [role=row]")).to_have_count(5)
    assert re.fullmatch(f"{airflow.url}/dags/fleet/runs/.*/tasks/going/mapped/0/plugin/hpc", page.url)
    page.go_back()
    node.get_by_role("link").click()
    expect(fleet.locator("#rows [role=row]")).to_have_count(3)


def test_a_user_sees_only_the_dags_whose_xcoms_they_may_read(airflow, run, sign_in):
    def read(user, query="", route="fleet"):
        headers = {"Authorization": f"Bearer {sign_in(user)}"} if user else {}
        return httpx.get(f"{airflow.url}/hpc-tab/api/{route}?{query}", headers=headers, trust_env=False, timeout=120)

    for route in ("fleet", "fleet/live"):
        assert read(None, route=route).status_code == 401
        users = ("no_dag", "no_xcom", "other_team", "viewer")
        assert [user for user in users if "fleet" in read(user, route=route).raise_for_status().text] == ["viewer"]
    nothing = read("no_xcom").json()
    assert (nothing["connections"], nothing["live"]["total"], nothing["reasons"]["total"]) == ([], 0, 0)
    assert not any(day["amount"] for day in nothing["days"])

    seen = read("viewer", "zone=Asia/Calcutta").json()
    assert {"fleet_busy", "fleet_down", "fleet_idle"} <= {each["name"] for each in seen["connections"]}
    (hours,) = (each["amount"] for each in seen["dags"]["rows"] if each["name"] == "fleet")
    assert 2 / 3600 <= hours < 0.1
    assert sum(day["amount"] for day in seen["days"]) >= hours
    assert {read("viewer", query).status_code for query in ("days=0", "days=x", "zone=Mars", "zone=../x")} == {422}
