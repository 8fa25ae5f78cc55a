"""The tab in Chromium, inside a real Airflow that is served under a prefix."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._core.model.observations import JobFiles, Observation
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for
from tests.ui.browsing import MARKUP, cells, names, open_tab
from tests.ui.scene import Scene

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]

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

with DAG("campaign"):
    LocalOperator(
        task_id="mixed",
        conn_id="here",
        policy={"poll_interval": 1, "continue_on": [85], "max_slices": 9},
        jobs=[
            *({"name": f"code_{n}", "command": f"echo cause {n} >&2; exit {n}"} for n in (3, 42, 127)),
            {"name": "forgetful", "command": "touch a", "outputs": ["a", "mesh.h5"]},
            {"name": "garbled", "command": "echo '{not json' > $HPC_OBJECTIVES"},
            {"name": "maybe", "command": "echo '!!bool maybe' > a", "outputs": {"path": "a", "format": "yaml"}},
            *(
                {"name": f"e{at}", "command": "cp $HPC_PARAMS $HPC_OBJECTIVES", "params": {"energy": energy, "n": at}}
                for at, energy in enumerate([-1.5, 0.5, -76.4, 0.25, -10.25])
            ),
            {"name": "long", "command": "[ $HPC_SLICE = 3 ] || exit 85; sleep 600"},
            {"name": "next", "command": "true", "after": ["long", "e0"]},
            {"name": "doomed", "command": "true", "after": "code_3"},
        ],
    )
    SlurmOperator(
        task_id="twice",
        conn_id="unhurried",
        deferrable=False,
        retries=1,
        policy={"poll_interval": 1},
        command="[ $HPC_ATTEMPT = 2 ] || { echo no licence >&2; exit 42; }; trap '' TERM; sleep 600",
    )

def many():
    yield {"name": "bad", "command": "until [ -e $GATE ]; do sleep 0.2; done; echo no ligand >&2; exit 3"}
    yield from [{"command": "sleep 600"}] * 50_000


def propose(progress):
    at = len(progress.params)
    command = f"echo {[5, 2, 3][at]} > $HPC_OBJECTIVES" if at < 3 else "sleep 600"
    return [{"name": f"trial_{at}", "command": command}] if at < 3 and not progress.live or at == 3 else []


with DAG("packed"):
    policy = {"poll_interval": 1, "pack": {"cpus": 4}}
    LocalOperator(task_id="search", conn_id="here", propose=propose, policy=policy)
    LocalOperator(
        task_id="large",
        conn_id="here",
        jobs_from=many,
        job_defaults={"env": {"GATE": "{{ dag_run.conf.gate }}"}},
        policy={**policy, "fail_fast": True},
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
        for key, value in json.loads(Path(dag_run.conf["xcom"]).read_text())[ti.task_id].items():
            ti.xcom_push(key, value)

    other(), replay(), replay.override(task_id="crowded")()
"""


@pytest.fixture(scope="module", autouse=True)
def dags(airflow):
    airflow.write_dag("tab.py", DAGS)


def test_a_stage_is_shown_while_deferred_and_afterwards(airflow, accounted_slurm, page, browser, statsd, tmp_path):
    statsd[1].clear()
    airflow.add_connection("cluster", accounted_slurm.connection(**QUICK, job_url=f"{airflow.url}/portal/{{id}}"))
    run = airflow.trigger("stage", {"gate": str(tmp_path / "gate")})
    tab = open_tab(page, airflow, run, "sweep", by_its_link=True)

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
        r"::group::Job '<img.*exited with code 3.*\nstderr \| <script>.*\n::endgroup::", airflow.log(run, "sweep")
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
    tab.locator("#job").get_by_role("button", name="Close").click()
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


def test_results_waits_slices_and_tries_are_true_while_jobs_run(airflow, accounted_slurm, page, sign_in, tmp_path):
    airflow.add_connection("here", {"conn_type": "local", "extra": {"work_dir": str(tmp_path), "cpus": 4, **QUICK}})
    airflow.add_connection("unhurried", accounted_slurm.connection(min_poll_interval=2))
    run = airflow.trigger("campaign")
    tab = open_tab(page, airflow, run, "mixed")

    expect(tab.locator("#states button")).to_have_text(
        ["5 completed", "6 failed", "1 cancelled", "1 running", "1 queued"]
    )
    for name, why in {
        "code_3": "exited with code 3",
        "code_127": "exited with code 127",
        "forgetful": "did not write the required output 'mesh.h5'",
        "garbled": "the objectives file is not valid JSON",
        "maybe": "output 'a' is not valid YAML",
        "next": "waits for long",
        "doomed": "comes after 'code_3', which did not complete",
    }.items():
        expect(cells(tab, name)).to_contain_text(why)
    expect(tab.locator("#reasons")).to_contain_text("2 wrote a result that cannot be used")
    tab.get_by_role("button", name="energy").click()
    expect(names(tab).first).to_have_text("e2")
    assert names(tab).all_inner_texts()[:5] == ["e2", "e4", "e0", "e3", "e1"]
    tab.get_by_role("button", name="Best").click()
    expect(tab.locator("#record")).to_have_text("-76.4 by e2")
    tab.get_by_label("Which is best").select_option("highest")
    tab.get_by_label("Objective", exact=True).select_option("n")
    expect(tab.locator("#record")).to_have_text("4 by e4")

    cells(tab, "next").click()
    tab.locator("#job").get_by_role("button", name="long").click()
    expect(tab.locator("#job dl")).to_contain_text("Slice3 of at most 9")
    expect(tab.locator("#job .attempt")).to_contain_text(
        ["(slice 1) was continued", "(slice 2) was continued", "(slice 3) running"]
    )
    expect(tab.locator("#figures")).not_to_contain_text("Retried")
    page.evaluate("localStorage.setItem('timezone', JSON.stringify('Asia/Kolkata'))")
    expect(tab.locator("#job dl")).to_contain_text("GMT+5:30")
    page.set_viewport_size({"width": 1280, "height": 800})
    tab.locator("#table").press("Escape")
    tab.locator("#table").evaluate("table => table.scrollTo(0, 0)")
    expect(names(tab).nth(6)).to_be_in_viewport(timeout=5000)

    expect(tab.locator("#freshness")).to_have_text("Live")
    airflow.triggerers[0].pause()
    try:
        expect(tab.locator("#freshness")).to_have_text(re.compile(r"As of \d+ s ago"))
        expect(tab.locator("#notices")).to_contain_text("No triggerer has watched the jobs since")
        ran, age = cells(tab, "long").inner_text(), tab.locator("#freshness").inner_text()
        expect(tab.locator("#freshness")).not_to_have_text(age)
        assert cells(tab, "long").inner_text() == ran
    finally:
        airflow.triggerers[0].resume()
    expect(tab.locator("#freshness")).to_have_text("Live")
    airflow.mark(run, "mixed", "failed")
    expect(cells(tab, "long")).to_contain_text("cancelled")
    cells(tab, "code_42").click()
    expect(tab.locator("#job")).to_contain_text(re.compile("exited with code 42.*cause 42", re.DOTALL))

    tab = open_tab(page, airflow, run, "twice")
    expect(tab.locator("#place")).to_contain_text("try 2")
    expect(tab.locator("#headline")).to_have_text("job_0: running")
    airflow.mark(run, "twice", "failed")
    expect(tab.locator("#freshness")).to_contain_text("Ended")
    assert tab.locator("#headline").inner_text() == "job_0: cancelled"
    expect(tab.locator("#job .why")).to_contain_text("was cancelled")
    first = tab.locator("#job .attempt").first
    expect(first).to_contain_text(re.compile(r"\(try 1\) exited with code 42.*no licence", re.DOTALL))

    for user in ("no_dag", "no_xcom"):
        page.goto("about:blank")
        page.context.clear_cookies()
        page.context.add_cookies([{"name": "_token", "value": sign_in(user), "url": f"{airflow.url}/"}])
        page.goto(f"{airflow.url}/hpc-tab/index.html?dag=campaign&run={run.run_id}&task=mixed")
        expect(page.locator("#message")).to_have_text("You may not read this task, or its XCom, which holds its jobs.")
        assert "forgetful" not in page.content()


def test_packed_stages_show_how_full_their_allocations_are(airflow, page, tmp_path):
    airflow.add_connection("here", {"conn_type": "local", "extra": {"work_dir": str(tmp_path), "cpus": 12, **QUICK}})
    run = airflow.trigger("packed", {"gate": str(tmp_path / "gate")})

    tab = open_tab(page, airflow, run, "search")
    expect(tab.locator("#states button")).to_have_text(["3 completed", "1 running"])
    expect(tab.locator("#record")).to_have_text("2 by trial_1")
    tab.get_by_role("button", name="Allocations").click()
    expect(tab.get_by_role("listitem").first).to_contain_text("25% full · 1 running")
    airflow.mark(run, "search", "failed")

    tab = open_tab(page, airflow, run, "large")
    expect(tab.locator("#states button")).to_have_text(["4 running", "49,997 queued"])
    expect(tab.locator("#figures")).to_have_text("Allocations1 running, 100% full")
    assert len(airflow.xcom(run, "large", "_hpc_live_1")["view"]) < 2000
    (tmp_path / "gate").touch()
    expect(tab.locator("#freshness")).to_contain_text("Ended")
    expect(tab.locator("#headline")).to_have_text("50,001 of 50,001 jobs have ended")
    cells(tab, "bad").click()
    expect(tab.locator("#job")).to_contain_text(re.compile("exited with code 3.*no ligand", re.DOTALL))


def test_each_mapped_task_shows_its_own_job_until_it_is_stopped(airflow, page, tmp_path):
    airflow.add_connection("here", {"conn_type": "local", "extra": {"work_dir": str(tmp_path), "cpus": 2, **QUICK}})
    run = airflow.trigger("mapped")
    airflow.wait_until_watched(run, "each", map_index=1)

    tab = open_tab(page, airflow, run, "each/mapped/1", by_its_link=True)
    expect(tab.locator("#headline")).to_have_text("second: running")
    expect(tab.locator("#job pre")).to_have_text("so far")
    assert airflow.log(run, "each", 1).count("stdout | so far") == 1
    airflow.mark(run, "each", "failed", map_index=1)
    expect(tab.locator("#headline")).to_have_text("second: cancelled")

    tab = open_tab(page, airflow, run, "each/mapped/0")
    expect(tab.locator("#headline")).to_have_text("first: completed")
    expect(tab.locator("#job pre")).to_have_text("early")


def look(scene, observations):
    with ThreadPoolExecutor() as aside:
        aside.submit(asyncio.run, scene.look(observations)).result()


def test_ten_thousand_jobs_in_both_themes_and_a_task_without_any(airflow, page, xcom, tmp_path):
    scene = Scene([f"point_{number}" for number in range(10_000)]).submit(ago=7200).worker()
    began = time.time() - 7000
    looks = {slot: Observation("out_of_memory" if slot % 1000 == 7 else "completed") for slot in scene.jobs}
    looks[5] = Observation("rejected", note="no such queue")
    look(scene, looks)
    scene.end(
        {
            at: JobFiles(started_at=began + at / 2, ended_at=began + at / 2 + 900, objectives=-at, cpu_seconds=5724)
            for at in looks
        }
    )
    views, xcom.values = {"replay": xcom.values}, {}
    crowded = Scene([f"j{number}" for number in range(5003)]).submit(ago=600).worker()
    first = Observation("running", started_at=crowded.ledger.submissions[0].submitted_at + 0.6)
    look(crowded, {slot: first if slot < 3 else Observation("queued") for slot in crowded.jobs})
    (tmp_path / "xcom.json").write_text(json.dumps({**views, "crowded": xcom.values}))
    run = airflow.trigger("plain", {"xcom": str(tmp_path / "xcom.json")})
    assert airflow.wait_for_run(run) == "success"

    tab = open_tab(page, airflow, run, "other")
    expect(tab.locator("#message")).to_have_text("Nothing to show: this task ran no HPC jobs.")

    tab = open_tab(page, airflow, run, "crowded")
    expect(tab.locator("#figures")).to_contain_text("Median wait so far10 min")

    tab = open_tab(page, airflow, run, "replay")
    expect(tab.locator("#headline")).to_have_text("10,000 of 10,000 jobs have ended")
    assert tab.locator("body *").count() < 1000
    expect(tab.locator("#figures")).to_contain_text("CPU efficiency100%")
    cells(tab, "point_5").click()
    expect(tab.locator("#job")).to_contain_text(re.compile("no such queue.*kept 6.4 cores busy, and was given 4"))
    expect(tab.locator("#job")).not_to_contain_text("Exit code")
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
        tab = open_tab(page, airflow, run, f"body.step?region_id={region}&region_index={number}", by_its_link=True)
        expect(tab.locator("#job pre")).to_have_text(f"pass {number}", timeout=60_000)
