"""What the tab reads beyond its own view, in Chromium, inside a real Airflow that is served under a prefix.

The task "plain" runs on Slurm over SSH, and the others on the Local scheduler.
"""

import csv
import random
import re
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider.testing._sshd import Sshd
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for
from tests.ui.browsing import MARKUP, cells, names, open_tab

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]

SECRET = "tok-9f3a7c1e55d2"
DAGS = r'''
from airflow.sdk import DAG

from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator

MARKUP = "<img src=x onerror=top.pwned=1><b id=bold>"
GATE = "until [ -e $GATE ]; do sleep 0.2; done"
PLOT = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="240" height="120" onload="top.pwned=1">'
    '<script>top.pwned=1</script><path d="M10 10Q60 110 230 105" fill="none" stroke="blue"/></svg>'
)
TRAIN = """for n in $(seq 30); do
    echo "{\\"epoch\\": $n, \\"loss\\": $((RATE * 1000 / (n + 4)))e-3, \\"val\\": {\\"score\\": $((n * RATE))}}"
done >> $HPC_REPORTS; echo 'not json' >> $HPC_REPORTS; echo "{\\"loss\\": $RATE, \\"n\\": -$RATE}" > $HPC_OBJECTIVES"""
JOBS = [
    {"name": "talker", "command": f"seq -f 'line %g' 30000; echo \"key $TOKEN {MARKUP}\"; {GATE}; echo goodbye"},
    {
        "name": "maker",
        "command": f"""echo '{PLOT}' > plot.svg; echo '<script>top.pwned=1</script>' > page.html
            printf '\\0\\1\\377' > raw.bin; echo "key $TOKEN" > leak.txt; echo private > unlisted.txt
            printf '\\0old' > changing.bin; head -c 11000000 /dev/zero > big.bin""",
        "outputs": ["plot.svg", "page.html", "leak.txt", "*.bin"],
    },
    {"name": "=quiet", "command": "true"},
    {"name": "flaky", "command": "echo attempt $HPC_ATTEMPT; [ $HPC_ATTEMPT = 2 ]"},
    *({"name": f"train_{n}", "command": TRAIN, "env": {"RATE": str(n)}, "after": "maker"} for n in (1, 2, 3)),
    {"name": "sum", "command": "true", "after": ["train_1", "train_2", "train_3", "talker"]},
]
DEFAULTS = {"env": {"GATE": "{{ dag_run.conf.gates }}/{{ task.task_id }}"}, "secrets": {"TOKEN": "var:token"}}

with DAG("reading"):
    policy, shared = {"poll_interval": 1, "retry_max": 1}, {"jobs": JOBS, "job_defaults": DEFAULTS}
    SlurmOperator(task_id="plain", conn_id="reading_slurm", policy=policy, **shared)
    LocalOperator(task_id="packed", conn_id="reading", policy={**policy, "pack": {"cpus": 4}}, **shared)

# It holds a secret that only the stage which runs it knows for one.
MAKER = {"name": "maker", "command": "echo tok-9f3a7c1e55d2 | tee key; printf '\\0' > b.bin", "outputs": "*"}
KEYED = {"command": "true", "secrets": {"TOKEN": "var:token"}}
ONCE = {"conn_id": "reading", "policy": {"poll_interval": 1}, "reuse_completed": "any_task"}
with DAG("sharing"):
    LocalOperator(task_id="first", jobs=[MAKER, KEYED], **ONCE) >> LocalOperator(task_id="again", jobs=[MAKER], **ONCE)
    tidy = {"name": "maker", "command": "echo 42 > a.txt", "outputs": ["a.txt"]}
    LocalOperator(task_id="tidy", conn_id="reading", job=tidy, policy={"poll_interval": 1, "cleanup": "on_success"})

with DAG("borrowing"):
    LocalOperator(task_id="other", jobs=[MAKER], **ONCE)


def many():
    yield {"name": "bad", "command": "echo no ligand >&2; exit 3"}
    yield from ({"name": f"dock.{n}", "command": "echo docking; sleep 600"} for n in range(70_000))


with DAG("screening"):
    LocalOperator(task_id="screen", conn_id="reading", jobs_from=many, policy={"poll_interval": 1, "pack": {"cpus": 2}})
'''


@pytest.fixture(scope="module", autouse=True)
def connection(airflow, tmp_path_factory):
    stored = {"conn_type": "local", "extra": {"work_dir": str(tmp_path_factory.mktemp("work")), "cpus": 16, **QUICK}}
    airflow.add_connection("reading", stored)
    airflow.api("POST", "/variables", {"key": "token", "value": SECRET})
    airflow.write_dag("reading.py", DAGS)
    return stored


@pytest.fixture(scope="module")
def gated(airflow, connection, _accounted_slurm, tmp_path_factory):
    """A run, and the folder in which a file with a task's id lets that task's last jobs end."""
    airflow.add_connection("reading_slurm", _accounted_slurm.connection(**QUICK))
    gates = tmp_path_factory.mktemp("gates")
    yield airflow.trigger("reading", {"gates": str(gates)}), gates
    _accounted_slurm.reset()


@pytest.fixture(scope="module")
def ended(airflow, gated):
    """The same run at its end, so the tests of its running jobs come first."""
    run, gates = gated
    for task in ("plain", "packed"):
        (gates / task).touch()
    assert airflow.wait_for_run(run) == "success", airflow.failures(run)
    return run


def small(page):
    page.set_viewport_size({"width": 1280, "height": 800})
    return page


def sheet_of(tab, job, part):
    if tab.locator("#sheet").is_visible():
        tab.locator("#sheet").get_by_role("button", name="Close").click()
    tab.get_by_label("Search jobs").fill(job)
    cells(tab, job).click()
    tab.locator("#job").get_by_role("button", name=part, exact=True).click()
    return tab.locator("#sheet")


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def rows_of(page, tab):
    _, data = saved(page, tab.get_by_role("button", name="CSV"))
    return {row["name"]: row for row in csv.DictReader(data.decode("utf-8-sig").splitlines())}


@pytest.mark.parametrize("task", ["plain", "packed"])
def test_a_running_jobs_log_is_followed_paged_and_searched(airflow, page, gated, task):
    run, gates = gated
    tab = open_tab(small(page), airflow, run, task)
    expect(tab.locator("#states button")).to_have_text(["6 completed", "1 running", "1 queued"])
    cells(tab, "train_2").click()
    expect(tab.locator("#job")).to_contain_text("Objectives")
    so_far = rows_of(page, tab)
    assert [so_far[name]["status"] for name in ("talker", "train_2", "sum")] == ["running", "completed", "queued"]
    assert so_far["train_2"]["objectives.loss"] == "2"
    expect(sheet_of(tab, "maker", "Files").get_by_alt_text("plot.svg")).to_have_js_property("naturalWidth", 240)

    sheet = sheet_of(tab, "talker", "Log")
    log = sheet.get_by_label("The log", exact=True)
    expect(log).to_contain_text(f"line 30000\nkey *** {MARKUP}")
    expect(sheet.get_by_label("Follow")).to_be_checked()
    (gates / task).touch()
    expect(log).to_contain_text("goodbye")

    sheet.get_by_role("button", name="Start").click()
    expect(log).to_have_text(re.compile(r"^line 1\s+line 2\s"))
    last = int(log.inner_text().split()[-1])
    sheet.get_by_role("button", name="Later").click()
    expect(log).to_have_text(re.compile(rf"^line {last + 1}\s"))
    for query, found in {SECRET[:8]: "0 lines", "LINE 1234": "11 lines"}.items():
        sheet.get_by_label("Search the log").fill(query)
        sheet.get_by_label("Search the log").press("Enter")
        expect(sheet.get_by_role("status")).to_have_text(found)
    sheet.get_by_role("button", name="line 12345").click()
    expect(log).to_have_text(re.compile(r"^line 12345\s"))
    expect(log.locator("mark").first).to_be_in_viewport()
    expect(tab.locator("#bold")).to_have_count(0)
    assert page.evaluate("window.pwned") is None


@pytest.mark.parametrize("task", ["plain", "packed"])
def test_an_ended_stage_gives_its_logs_files_curves_and_results(airflow, page, ended, task):
    tab = open_tab(small(page), airflow, ended, task)
    tab.get_by_role("button", name="1 retried").click()
    expect(names(tab)).to_have_text(["flaky"])
    tab.get_by_role("button", name="Show all").click()
    rows = rows_of(page, tab)
    assert list(rows) == ["talker", "maker", "'=quiet", "flaky", "train_1", "train_2", "train_3", "sum"]
    assert (rows["train_3"]["objectives.n"], rows["train_3"]["status"]) == ("-3", "completed")

    sheet = tab.locator("#sheet")
    tab.get_by_role("button", name="Reports").click()
    expect(sheet.locator("figcaption")).to_have_text(["loss", "val.score"])
    expect(sheet.get_by_role("img", name="loss by epoch").locator("title")).to_have_text(
        ["train_1, completed: 0.029", "train_2, completed: 0.058", "train_3, completed: 0.088"]
    )
    sheet.get_by_role("button", name="Dependencies").click()
    expect(sheet.locator(".edge")).to_have_count(7)
    boxes = [sheet.get_by_role("button", name=f"{name}: completed") for name in ("maker", "train_2", "sum")]
    assert boxes[0].bounding_box()["x"] < boxes[1].bounding_box()["x"] < boxes[2].bounding_box()["x"]
    boxes[1].click()
    expect(tab.locator("#job h2")).to_have_text("train_2")

    tab.get_by_role("button", name="Best").click()
    tab.get_by_label("Objective", exact=True).select_option("n")
    page.reload()
    expect(tab.locator("#record")).to_have_text("-3 by train_3")
    expect(tab.locator("#job h2")).to_have_text("train_2")
    expect(sheet_of(tab, "train_2", "Reports").locator(".curve title")).to_have_text(
        ["train_2, completed: 0.058", "train_2, completed: 60"]
    )

    expect(sheet_of(tab, "=quiet", "Log")).to_contain_text("It has printed nothing on stdout.")
    expect(tab.locator("#job")).to_contain_text("It printed nothing.")
    log = sheet_of(tab, "flaky", "Log").get_by_label("The log", exact=True)
    expect(log).to_have_text("attempt 2")
    sheet.get_by_label("Attempt").select_option("1")
    expect(log).to_have_text("attempt 1")
    expect(sheet_of(tab, "talker", "Log")).to_contain_text(f"key *** {MARKUP}\ngoodbye")
    assert "goodbye" in Path(re.search(r"/[^, ]+", sheet.locator("p.path").inner_text())[0]).read_text()

    expect(sheet_of(tab, "maker", "Files").get_by_alt_text("plot.svg")).to_have_js_property("naturalWidth", 240)
    folder = Path(sheet.locator("dd").first.inner_text())
    assert saved(page, sheet.get_by_label("Download raw.bin")) == ("raw.bin", b"\0\1\377")
    assert saved(page, sheet.get_by_label("Download leak.txt")) == ("masked-leak.txt", b"key ***\n")
    assert saved(page, sheet.get_by_label("Download page.html")) == ("page.html", (folder / "page.html").read_bytes())
    expect(sheet.get_by_role("row", name="big.bin")).to_contain_text("over 10 MB")
    (folder / "changing.bin").unlink()
    (folder / "changing.bin").symlink_to("unlisted.txt")
    sheet.get_by_label("Download changing.bin").click()
    expect(sheet.get_by_role("alert")).to_contain_text("changing.bin has been changed or removed")
    assert page.evaluate("window.pwned") is None


class Routes:
    def __init__(self, airflow, run, task):
        self.airflow, self.dag_id = airflow, run.dag_id
        stage_id = airflow.xcom(run, task, "stage_status")["stage_id"]
        self.query = {"run_id": run.run_id, "task_id": task, "stage_id": stage_id, "slot": 1, "name": "maker"}

    def __call__(self, route, headers=None, **query):
        method, body = ("POST", {}) if route == "results.csv" else ("GET", None)
        return httpx.request(
            method,
            f"{self.airflow.url}/hpc-tab/api/dags/{self.dag_id}/{route}",
            params={"path": "plot.svg", "slots": "4", "query": "a", **self.query, **query},
            json=body,
            headers={"Authorization": self.airflow.http.headers["Authorization"]} if headers is None else headers,
            trust_env=False,
            timeout=120,
        )


def test_each_route_needs_its_own_permission_and_serves_only_what_is_listed(airflow, ended, sign_in):
    ask = Routes(airflow, ended, "plain")
    of_logs, of_xcoms = ["log", "log/matches"], ["job", "output", "reports", "results.csv", "names", "names/matches"]

    def codes(user):
        headers = {"Authorization": f"Bearer {sign_in(user)}"} if user else {}
        return [{ask(route, headers).status_code for route in routes} for routes in (of_logs, of_xcoms)]

    assert codes(None) == [{401}, {401}]
    assert codes("no_dag") == [{403}, {403}]
    assert codes("no_xcom") == [{200}, {403}]
    assert codes("no_log") == [{403}, {200}]

    for path in ("unlisted.txt", "../1.out", "./plot.svg", "../../../origin.json"):
        assert ask("output", path=path).status_code == 404
    assert ask("output", slot=0).status_code == ask("log", slot=8).status_code == 404
    assert ask("log", stage_id="0" * 32).status_code == ask("log", task_id="packed").status_code == 404
    assert "the limit here is 10" in ask("output", path="big.bin").json()["detail"]
    for wrong in ({"slot": -1}, {"start": -1}, {"stream": "objectives"}, {"query": "a\0"}, {"query": "a" * 201}):
        assert ask("log/matches", **wrong).status_code == 422
    assert ask("names", slots="0-999999999").status_code == 422
    image, text = ask("output").headers, ask("output", path="page.html").headers
    assert (image["Content-Type"], text["Content-Type"]) == ("image/svg+xml", "application/octet-stream")
    assert image["Content-Disposition"].startswith("attachment")
    assert image["Content-Security-Policy"].startswith("sandbox; default-src 'none'")
    ask.dag_id = "screening"
    assert ask("log").status_code == 404


def test_a_reused_jobs_files_are_shown_only_in_its_own_dag_and_removed_ones_are_explained(airflow):
    run = airflow.trigger("sharing")
    assert airflow.wait_for_run(run) == "success"
    other = airflow.trigger("borrowing")
    assert airflow.wait_for_run(other) == "success"
    again, tidy, borrowed = (Routes(airflow, *each) for each in ((run, "again"), (run, "tidy"), (other, "other")))

    log = again("log", slot=0).json()
    assert (log["text"], "/first-" in log["path"]) == ("***\n", True)
    assert again("output", slot=0, path="key").content == b"***\n"
    assert again("output", slot=0, path="b.bin").content == b"\0"
    for reply in (borrowed("log", slot=0), borrowed("output", slot=0, path="b.bin")):
        assert "taken from another DAG" in reply.json()["detail"]
    assert "removed, as its policy's cleanup asks" in tidy("log", slot=0).json()["detail"]
    assert tidy("output", slot=0, path="a.txt").content == b"42\n"


def test_requests_share_one_login_and_a_refused_one_is_not_repeated(airflow, ended, connection):
    ask = Routes(airflow, ended, "packed")
    with Sshd() as sshd:
        try:
            airflow.add_connection("reading", sshd.connection("local", **connection["extra"]))
            assert ask("log", slot=0).json()["text"].endswith("goodbye\n")
            assert ask("output", path="raw.bin").content == b"\0\1\377"
            assert sshd.logins() == 1

            strange_key = str(sshd.folder / "host_key")
            airflow.add_connection("reading", sshd.connection("local", key_file=strange_key, **connection["extra"]))
            details = {ask("log", slot=0).json()["detail"] for _ in range(3)}
            assert len(details) == 1
            assert "cannot reach the cluster" in details.pop()
            assert wait_for(lambda: sshd.log().count("by authenticating user")) == 1
        finally:
            airflow.add_connection("reading", connection)


def test_the_page_gives_the_command_for_what_the_api_server_cannot_do(airflow, page, ended, connection):
    tab = open_tab(small(page), airflow, ended, "packed")
    airflow.api("DELETE", "/variables/token")
    try:
        alert = sheet_of(tab, "talker", "Log").get_by_role("alert")
        expect(alert).to_contain_text("cannot look up, and so cannot mask")
    finally:
        airflow.api("POST", "/variables", {"key": "token", "value": SECRET})

    airflow.add_connection("reading", {**connection, "host": "127.0.0.1", "port": 1, "login": "nobody"})
    try:
        alert.get_by_role("button", name="Try again").click()
        expect(alert).to_contain_text("Airflow's API server cannot reach the cluster")
        command = alert.locator("pre").inner_text().split()
    finally:
        airflow.add_connection("reading", connection)
    assert command[0] == "airflow"
    assert airflow.cli(*command[1:]).stdout.endswith(f"line 30000\nkey *** {MARKUP}\ngoodbye\n")
    alert.get_by_role("button", name="Try again").click()
    expect(tab.locator("#sheet")).to_contain_text("goodbye")


def test_a_large_stage_is_listed_filtered_and_searched_while_it_runs(airflow, page):
    run = airflow.trigger("screening")
    tab = open_tab(small(page), airflow, run, "screen")
    expect(tab.locator("#states button")).to_have_text(["1 failed", "2 running", "69,998 queued"])
    expect(names(tab).nth(3)).to_have_text("dock.2")
    cells(tab, "bad").click()
    expect(tab.locator("#job pre")).to_have_text("no ligand")
    expect(sheet_of(tab, "dock.1", "Log").get_by_label("The log", exact=True)).to_have_text("docking")
    tab.locator("#sheet").press("Escape")

    tab.get_by_label("Search jobs").fill("K.6 99")
    expected = [name for n in range(70_000) if "k.6" in (name := f"dock.{n}") and "99" in name]
    expect(tab.locator("#shown")).to_have_text(f"{len(expected)} of 70,001 jobs")
    tab.get_by_label("Next page").click()
    expect(names(tab).first).to_have_text(expected[200])
    tab.get_by_label("Search jobs").fill("jobs")
    expect(tab.locator("#shown")).to_have_text("0 of 70,001 jobs")
    tab.get_by_role("button", name="Show all").click()
    tab.get_by_role("button", name="2 running").click()
    expect(names(tab)).to_have_text(["dock.0", "dock.1"])

    airflow.mark(run, "screen", "failed")
    expect(tab.locator("#freshness")).not_to_have_text("Live")
    expect(tab.locator("#job")).not_to_contain_text("has been read yet")


def test_the_page_reads_every_kind_of_set_of_slots(airflow, page):
    scattered = random.Random(1).sample(range(300_000), 40_000)
    sets = [[], [7], range(5, 70_000), range(0, 10**6, 999), scattered, [*scattered, 400_000, *range(500_000, 700_000)]]
    page.goto(f"{airflow.url}/hpc-tab/index.html")

    for slots in map(Slots, sets):
        found = page.evaluate("async text => (await import('./roaring.js')).membersOf(text).join()", slots.as_roaring())
        assert found == ",".join(map(str, slots))
