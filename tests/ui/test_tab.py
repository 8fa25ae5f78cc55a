"""The tab in Chromium, inside a real Airflow that is served under a prefix."""

import asyncio
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import httpx
import pytest
from playwright.sync_api import expect

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._core.model.observations import JobFiles, Observation
from tests.conftest import QUICK
from tests.rigs.airflow import AirflowRig
from tests.rigs.waiting import wait_for
from tests.ui.scene import Scene

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]

MARKUP = "<img src=x onerror=top.pwned=1><b id=bold>"
DAGS = """
import json
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator

WAIT = 'until [ -e "{{ dag_run.conf.gate }}" ]; do sleep 0.2; done'
MARKUP = "<img src=x onerror=top.pwned=1><b id=bold>"

with DAG("stage"):
    SlurmOperator(
        task_id="sweep",
        conn_id="cluster",
        job_defaults={"resources": {"memory": "1GB"}},
        policy={"poll_interval": 1, "min_success_ratio": 0.5},
        jobs=[
            {"name": "quick", "command": 'echo 10 > "$HPC_OBJECTIVES"'},
            {"name": MARKUP, "command": f"echo '<script>top.pwned=1</script>{MARKUP}' >&2; exit 3"},
            {"name": "slow", "command": f'{WAIT}; echo 9 > "$HPC_OBJECTIVES"'},
            {"name": "stuck", "command": "true", "resources": {"queue": "down"}},
        ],
    )

with DAG("mapped"):
    LocalOperator.partial(task_id="each", conn_id="here", policy={"poll_interval": 1}).expand(
        job=[{"name": "first", "command": "echo early"}, {"name": "second", "command": "echo so far; sleep 600"}]
    )

with DAG("plain"):

    @task
    def other():
        return 1

    @task
    def replay(ti, dag_run):
        for key, value in json.loads(Path(dag_run.conf["xcom"]).read_text()).items():
            ti.xcom_push(key, value)

    other(), replay()
"""


@pytest.fixture(scope="module")
def statsd():
    """The port of a StatsD server, and the lines that it has received."""
    lines = []
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))

        def listen():
            while packet := server.recv(65536):
                lines.extend(line for line in packet.decode().splitlines() if ".hpc." in line)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        yield server.getsockname()[1], lines
        server.sendto(b"", server.getsockname())
        listener.join(10)


@pytest.fixture(scope="module")
def airflow(statsd):
    config = {"metrics.statsd_on": True, "metrics.statsd_host": "127.0.0.1", "metrics.statsd_port": statsd[0]}
    with AirflowRig(url_prefix="/team/a", config=config) as rig:
        rig.write_dag("tab.py", DAGS)
        yield rig


@pytest.fixture
def page(browser, airflow):
    context = browser.new_context(viewport={"width": 1500, "height": 1100}, color_scheme="light")
    context.set_default_timeout(240_000)
    token = airflow.http.headers["Authorization"].removeprefix("Bearer ")
    context.add_cookies([{"name": "_token", "value": token, "url": f"{airflow.url}/"}])
    page, errors, foreign = context.new_page(), [], []
    page.on("pageerror", lambda error: "hpc-tab" in (error.stack or "") and errors.append(error))
    # Airflow 3.3.0's own page asks for its version without the prefix.
    ours = (airflow.url, "blob:", urljoin(airflow.url, "/api/v2/version"))
    page.on("request", lambda request: request.url.startswith(ours) or foreign.append(request.url))
    yield page
    context.close()
    assert (errors, foreign) == ([], [])


def open_tab(page, airflow, run, task):
    page.goto(f"{airflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/{task}")
    page.get_by_role("link", name="HPC", exact=True).click()
    return page.frame_locator("iframe[title=HPC]")


def names(tab):
    return tab.locator("#rows [role=row] > :first-child")


def test_a_stage_is_shown_while_deferred_and_afterwards(airflow, accounted_slurm, page, browser, statsd, tmp_path):
    airflow.add_connection("cluster", accounted_slurm.connection(**QUICK, job_url=f"{airflow.url}/portal/{{id}}"))
    run = airflow.trigger("stage", {"gate": str(tmp_path / "gate")})
    tab = open_tab(page, airflow, run, "sweep")

    expect(tab.locator("#states button")).to_have_text(["1 completed", "1 failed", "1 running", "1 queued"])
    assert airflow.task_state(run, "sweep") == "deferred"
    expect(tab.locator("#headline")).to_have_text("2 of 4 jobs have ended")
    expect(tab.locator("#reasons")).to_contain_text("1 queued: the partition is down")
    expect(names(tab)).to_have_text([MARKUP, "slow", "stuck", "quick"])
    names(tab).first.click()
    expect(tab.locator("#job pre")).to_have_text(f"<script>top.pwned=1</script>{MARKUP}")
    tab.locator("#grid").hover(position={"x": 36, "y": 10})
    expect(tab.locator("#tip")).to_contain_text(MARKUP)
    wait_for(lambda: "the partition is down" in airflow.log(run, "sweep"))
    assert re.search(
        r"::group::Job '<img.*exited with an error.*\nstderr \| <script>.*\n::endgroup::", airflow.log(run, "sweep")
    )
    link = airflow.api("GET", f"{run.path}/taskInstances/sweep/links")["extra_links"]["Job page"]
    assert re.fullmatch(rf"{airflow.url}/portal/\d+", link)

    (tmp_path / "gate").touch()
    stuck = accounted_slurm.run("squeue", "-h", "-p", "down", "-o", "%i").strip()
    accounted_slurm.run("scontrol", "update", f"JobId={stuck}", "Partition=batch")
    expect(tab.locator("#freshness")).to_contain_text("Ended")
    expect(tab.locator("#job")).to_contain_text("exited with code 3")
    expect(tab.locator("#figures")).to_contain_text("CPU efficiency")
    expect(tab.locator("img, #bold")).to_have_count(0)
    assert page.evaluate("window.pwned") is None
    with page.context.expect_page() as opened:
        tab.locator("#job a").click()
    assert opened.value.url == f"{link}_2"
    opened.value.close()

    assert airflow.wait_for_run(run) == "success"
    page.reload()
    expect(tab.locator("#states button")).to_have_text(["3 completed", "1 failed"])
    tab.get_by_role("button", name="Objectives").click()
    expect(names(tab)).to_have_text(["slow", "quick", MARKUP, "stuck"])
    log = airflow.log(run, "sweep")
    assert "Stage 'sweep' has ended: 3 completed, 1 failed (exit_code).\nQueued: median" in log
    assert "deprecated" not in log

    def total(name):
        return sum(int(line.split(":")[1].split("|")[0]) for line in statsd[1] if line.startswith(f"airflow.{name}:"))

    wait_for(lambda: total("hpc.jobs_ended.completed") >= 3, message=lambda: statsd[1])
    assert (total("hpc.jobs_submitted"), total("hpc.jobs_ended.exit_code")) == (4, 1)
    assert {"airflow.hpc.queue_wait", "airflow.hpc.poll_duration"} <= {line.split(":")[0] for line in statsd[1]}

    # Without the session, neither the page nor the address that it reads gives anything away.
    with browser.new_context() as anonymous:
        stranger = anonymous.new_page()
        stranger.goto(f"{airflow.url}/hpc-tab/index.html?dag=stage&run={run.run_id}&task=sweep", timeout=240_000)
        expect(stranger.locator("#message")).to_have_text("Log in to Airflow to see this task's jobs.")
        assert "quick" not in stranger.content()
    address = f"/api/v2{run.path}/taskInstances/sweep/xcomEntries/_hpc_stage"
    assert airflow.http.get(address).status_code == 200
    assert httpx.get(airflow.url + address, trust_env=False, timeout=120).status_code == 401


def test_each_mapped_task_shows_its_own_job_until_it_is_stopped(airflow, page, tmp_path):
    airflow.add_connection("here", {"conn_type": "local", "extra": {"work_dir": str(tmp_path), "cpus": 2, **QUICK}})
    run = airflow.trigger("mapped")
    airflow.wait_until_watched(run, "each", map_index=1)

    tab = open_tab(page, airflow, run, "each/mapped/1")
    expect(tab.locator("#headline")).to_have_text("second: running")
    expect(tab.locator("#job pre")).to_have_text("so far")
    assert airflow.log(run, "each", 1).count("stdout | so far") == 1
    airflow.mark(run, "each", "failed", map_index=1)
    expect(tab.locator("#headline")).to_have_text("second: cancelled")

    tab = open_tab(page, airflow, run, "each/mapped/0")
    expect(tab.locator("#headline")).to_have_text("first: completed")
    expect(tab.locator("#job pre")).to_have_text("early")


def test_ten_thousand_jobs_in_both_themes_and_a_task_without_any(airflow, page, xcom, tmp_path):
    scene = Scene([f"point_{number}" for number in range(10_000)]).submit(ago=7200).worker()
    began = time.time() - 7000
    looks = {slot: Observation("out_of_memory" if slot % 1000 == 7 else "completed") for slot in scene.jobs}
    with ThreadPoolExecutor() as aside:
        aside.submit(asyncio.run, scene.look(looks)).result()
    scene.end({at: JobFiles(started_at=began + at / 2, ended_at=began + at / 2 + 900, objectives=-at) for at in looks})
    (tmp_path / "xcom.json").write_text(json.dumps(xcom.values))
    run = airflow.trigger("plain", {"xcom": str(tmp_path / "xcom.json")})
    assert airflow.wait_for_run(run) == "success"

    tab = open_tab(page, airflow, run, "other")
    expect(tab.locator("#message")).to_have_text("Nothing to show: this task ran no HPC jobs.")

    tab = open_tab(page, airflow, run, "replay")
    expect(tab.locator("#headline")).to_have_text("10,000 of 10,000 jobs have ended")
    assert tab.locator("body *").count() < 1000
    tab.locator("#table").press("End")
    expect(names(tab).last).to_have_text("point_9999")
    expect(names(tab).last).to_be_in_viewport()
    tab.locator("#table").press("Escape")
    tab.get_by_role("button", name="Objectives").click()
    expect(names(tab).first).to_have_text("point_9999")
    tab.get_by_role("button", name="10 ran out of memory").click()
    expect(tab.locator("#shown")).to_have_text("10 of 10,000 jobs")
    tab.get_by_role("searchbox").fill("POINT_30")
    expect(names(tab)).to_have_text(["point_3007"])
    tab.locator("#timeline").click(position={"x": 20, "y": 5})
    expect(tab.locator("#job h2")).to_have_text("point_3007")
    tab.get_by_role("button", name="Show all").click()
    tab.locator("#grid").click(position={"x": 1, "y": 1})
    expect(tab.locator("#job h2")).to_have_text("point_0")

    expect(tab.locator("html")).to_have_css("color-scheme", "light")
    page.evaluate("localStorage.setItem('theme', 'dark')")
    page.reload()
    expect(tab.locator("html")).to_have_css("color-scheme", "dark")


@pytest.mark.skipif(not SINCE_3_4, reason="Loops came with Airflow 3.4")
def test_each_pass_of_a_loop_shows_its_own_job(airflow, page, tmp_path):
    airflow.add_connection("here", {"conn_type": "local", "extra": {"work_dir": str(tmp_path), **QUICK}})
    airflow.write_dag(
        "passes.py",
        """
        from airflow.sdk import DAG, task_group
        from airflow_hpc_provider.operators.local import LocalOperator

        @task_group
        def body():
            LocalOperator(task_id="step", conn_id="here", command="echo pass {{ ti.region_index }}")

        with DAG("passes"):
            body.loop(max_iterations=2)
        """,
    )
    run = airflow.trigger("passes")
    assert airflow.wait_for_run(run) == "success"
    region = next(task["region_id"] for task in airflow.tasks(run) if task["task_id"] == "body.step")

    for number in (1, 2):
        tab = open_tab(page, airflow, run, f"body.step?region_id={region}&region_index={number}")
        expect(tab.locator("#job pre")).to_have_text(f"pass {number}", timeout=60_000)
