"""Daily work in one real Airflow, which has the Amazon and OpenLineage providers. S3 is moto, on loopback."""

import base64
import contextlib
import csv
import json
import os
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.testing._daemon import LOOPBACK, Daemon, is_listening, reserve_port
from tests.conftest import QUICK
from tests.rigs.airflow import AirflowRig
from tests.rigs.waiting import wait_for

pytestmark = pytest.mark.xdist_group("own_airflow")

EXTRAS = Path(__file__).parents[2] / ".venv-extras"
PASSWORD, LICENCE = "it's-s3cret-one", "s3cret-two"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    assert EXTRAS.is_dir(), "Run `make setup` first."
    folder = tmp_path_factory.mktemp("daily")
    with contextlib.ExitStack() as stack:
        port = reserve_port(stack)
        url = f"http://{LOOPBACK}:{port}"
        env = {"PYTHONPATH": str(EXTRAS), "AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}
        command = [sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(port)]
        moto = Daemon(command, env=os.environ | env, log=folder / "moto.log")
        stack.callback(moto.close)
        site = {"conn_type": "local", "extra": {**QUICK, "work_dir": str(folder / "work"), "cpus": 8}}
        store = {"endpoint_url": url, "region_name": "us-east-1"}
        connections = {
            "site": site,
            "store": {"conn_type": "aws", "login": "key", "password": "unchecked", "extra": store},
            "svc": {"conn_type": "generic", "password": PASSWORD},
        }
        transport = {"type": "file", "log_file_path": str(folder / "lineage.jsonl"), "append": True}
        # It spares each forked worker this import.
        (folder / "plugins").mkdir()
        (folder / "plugins/preload.py").write_text("import airflow_hpc_provider.sensors.local\n")
        airflow = AirflowRig(
            connections=connections,
            config={
                "core.plugins_folder": folder / "plugins",
                "openlineage.transport": json.dumps(transport),
                "openlineage.selective_enable": True,
            },
            env=env | {"SCENE": str(folder), "AIRFLOW_VAR_LICENCE": LICENCE},
        )
        stack.enter_context(airflow)
        airflow.write_dag("daily.py", Path(__file__).with_name("dags.py.txt").read_text())
        moto.wait_until(lambda: is_listening(port))
        signed = {"Authorization": "AWS4-HMAC-SHA256 Credential=key/20260101/us-east-1/s3/aws4_request"}
        s3 = stack.enter_context(httpx.Client(base_url=url, headers=signed, trust_env=False))
        # These run side by side, while the first tests wait for their own.
        runs = {dag_id: airflow.trigger(dag_id) for dag_id in ("again", "daily", "secrets")}
        yield SimpleNamespace(airflow=airflow, folder=folder, s3=s3, site=site, runs=runs)


def runs_of(scene, *names):
    runs = (scene.folder / "runs").read_text().split()
    return [runs.count(name) for name in names]


def succeeds(airflow, run):
    assert airflow.wait_for_run(run) == "success", airflow.failures(run)
    return run


def tab_of(airflow, run, task_id, map_index=-1):
    """All that the tab could show, which is stored compressed."""
    values = airflow.xcoms(run, task_id, map_index).values()
    views = (each["view"] for each in values if isinstance(each, dict) and each.get("view"))
    return "".join(zlib.decompress(base64.b64decode(view)).decode() for view in views)


def test_files_come_from_s3_and_go_there_and_the_outlet_and_lineage_say_so(scene):
    airflow, s3 = scene.airflow, scene.s3
    for path, content in {"/lab": b"", "/lab/in/a.txt": b"1\n", "/lab/in/b é.txt": b"2\n"}.items():
        s3.put(path, content=content).raise_for_status()
    s3.put("/lab/in/zeros", content=bytes(6_000_000)).raise_for_status()

    run = succeeds(airflow, airflow.trigger("files"))

    assert s3.get("/lab/out/sum/sum.txt").text == "1\n2\n"
    assert s3.get("/lab/out/sum/big").content == bytes(6_000_000)
    assert ".part" not in s3.get("/lab").text
    (job,) = airflow.xcom(run, "stage")["job_statuses"]
    (event,) = airflow.api("GET", "/assets/events", source_dag_id="files")["asset_events"]
    assert (event["extra"]["stage_id"], event["extra"]["counts"]) == (job["stage_id"], {"completed": 1})
    assert event["extra"]["outputs"] == {
        "sum/sum.txt": "s3://store@lab/out/sum/sum.txt",
        "sum/big": "s3://store@lab/out/sum/big",
        "sum/small": f"{job['work_dir']}/small",
    }

    def completion():
        events = map(json.loads, (scene.folder / "lineage.jsonl").read_text().split("\n")[:-1])
        return next((e for e in events if (e["job"]["name"], e["eventType"]) == ("files.stage", "COMPLETE")), None)

    wait_for(completion)
    inputs, outputs = ({(e["namespace"], e["name"]) for e in completion()[side]} for side in ("inputs", "outputs"))
    assert inputs == {("s3://lab", "in")}
    assert outputs == {
        *(("s3://lab", name) for name in ("sums", "out/sum/sum.txt", "out/sum/big")),
        ("file", f"{job['work_dir']}/small"),
    }


def test_sensors_wait_in_the_triggerer(scene, make_hook):
    airflow, hook, folder = scene.airflow, make_hook(LocalHook, scene.site), scene.folder / "sensors"
    stage = hook.submit_job({"command": f"until [ -e {folder} ]; do sleep 0.2; done; touch {folder}/done; exit 1"})
    try:
        run = airflow.trigger("sensors", {"job": hook.check_stage_status(stage).job_statuses[0].native_id})
        for task in ("file", "job"):
            airflow.wait_until_watched(run, task)
    finally:
        folder.mkdir()

    succeeds(airflow, run)
    assert (airflow.xcom(run, "file"), airflow.task_state(run, "job")) == ([f"{folder}/done"], "skipped")


def test_rerun_runs_only_what_is_asked_for_and_usage_counts_every_attempt_once(scene):
    airflow, names = scene.airflow, ("a", "b", "c", "flaky")
    run = scene.runs["again"]
    assert airflow.wait_for_run(run) == "failed"

    out = airflow.cli("hpc", "rerun", *run, "stage", "--jobs", "a").stdout
    assert out.splitlines()[-2:] == ["Keeping 2 job(s), and running 2 again: a, b", "Cleared: stage, later"]
    assert (airflow.wait_for_run(run), runs_of(scene, *names)) == ("failed", [2, 2, 1, 1])
    a, b, _, flaky = airflow.xcom(run, "stage")["job_statuses"]
    assert (b["stdout"], flaky["reason"]) == (Path(a["work_dir"], "x").read_text(), "exit_code")

    (scene.folder / "mended").touch()
    airflow.cli("hpc", "rerun", *run, "stage", "--failed")
    succeeds(airflow, run)
    assert (runs_of(scene, *names), airflow.task_state(run, "later")) == ([2, 2, 1, 2], "success")

    lines = airflow.cli("hpc", "usage", "--by", "task", "-o", "csv").stdout.splitlines()
    row = next(row for row in csv.DictReader(lines) if row["task"] == "again.stage")
    # Only "a" has a walltime: twice two cores for half an hour.
    assert (row["attempts"], round(float(row["core_hours_asked"]), 1)) == ("7", 2.0)
    assert 0 < float(row["core_hours_used"]) < 0.1


def test_a_later_run_takes_what_has_not_changed(scene):
    airflow = scene.airflow
    first = succeeds(airflow, scene.runs["daily"])
    second = succeeds(airflow, airflow.trigger("daily"))

    assert runs_of(scene, "mesh", "solve") == [1, 2]
    (old, _), (mesh, solve) = (airflow.xcom(run, "stage")["job_statuses"] for run in (first, second))
    assert (mesh["stage_id"], airflow.xcom(second, "stage", "objectives")) == (old["stage_id"], {"mesh": 7})
    assert "may be out of date" not in airflow.log(second, "stage")
    assert solve["stdout"] == (scene.folder / second.run_id / "mesh/m").read_text()


def test_secrets_reach_the_job_and_nothing_else(scene):
    airflow = scene.airflow
    run = scene.runs["secrets"]
    try:
        wait_for(lambda: "+ : ***" in airflow.log(run, "stage"), timeout=200)
        wait_for(lambda: "+ : ***" in tab_of(airflow, run, "stage"))
        wait_for(lambda: all(f"attempt {n}: ***" in tab_of(airflow, run, "several", 0) for n in (1, 2)))
        while_it_ran = [tab_of(airflow, run, "stage"), tab_of(airflow, run, "several", 0), airflow.task(run, "stage")]
    finally:
        (scene.folder / "seen").touch()
    succeeds(airflow, run)

    (job,) = airflow.xcom(run, "stage")["job_statuses"]
    assert job["objectives"] == [len(LICENCE), len(PASSWORD)]
    assert "+ : *** '***'" in job["stderr"]
    seen = [
        while_it_ran,
        tab_of(airflow, run, "stage"),
        airflow.log_records(run, "several", 0),
        airflow.xcoms(run, "stage"),
        airflow.state_store(run, "stage"),
        airflow.log_records(run, "stage"),
    ]
    assert "s3cret" not in json.dumps(seen) + (scene.folder / "lineage.jsonl").read_text()
    (folder,) = scene.folder.glob("work/*/secrets")
    assert list(folder.iterdir()) == []

    # As a worker leaves it that is killed in its task's last try.
    (folder / "0123456789abcdef").write_text(LICENCE)
    airflow.cli("hpc", "sweep", "site", "--dag-id", "secrets", "--yes")
    assert list(folder.iterdir()) == []
