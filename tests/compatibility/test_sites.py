"""A stage that 1.0 deferred, with one job completed and one due again, resumes on every scheduler."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

from tests.compatibility.sites import SITES, connection_of
from tests.compatibility.task import POLICY, StateStore, context, first_event

SAMPLES = Path(__file__).with_name("release-1.0")
# The keys in the handle of the ledger, and in that of the failed job's first submission.
HANDLES = {
    "local": ({"folder", "host"}, set()),
    "slurm_scripts": ({"folder"}, {"name"}),
    "unischeduler": ({"folder"}, {"walltime"}),
    "bohrium": ({"groups"}, {"group", "minutes", "job", "added"}),
    "clusterx_shared": ({"folder"}, {"name", "shared", "nodes", "limit"}),
    "clusterx_carried": (set(), {"name", "nodes", "limit"}),
    "panda": ({"grid"}, {"request"}),
}


def put_back(site, sample):
    def placed(content):
        for placeholder, place in (
            site.places() | {'"host": "localhost"': f'"host": "{socket.gethostname()}"'}
        ).items():
            content = content.replace(placeholder.encode(), place.encode())
        return content

    site.folder.mkdir()
    subprocess.run(["tar", "--no-same-owner", "-xzf", sample / "files.tar.gz"], cwd=site.folder, check=True)
    for path in list(site.folder.rglob("*")):
        if path.is_symlink():
            target = placed(bytes(path.readlink())).decode()
            path.unlink()
            path.symlink_to(target)
        elif path.is_file() and (content := placed(path.read_bytes())) != path.read_bytes():
            path.write_bytes(content)
    stored = {path.stem: json.loads(placed(path.read_bytes())) for path in sample.glob("*.json")}
    site.restore(stored["site"])
    return stored


@pytest.mark.parametrize("start", ["trigger", "event", "next_try"])
@pytest.mark.parametrize("name", SITES)
def test_stored_stage_resumes_to_its_end(name, start, request, monkeypatch, tmp_path):
    site = SITES[name](tmp_path / "site")
    with site.running(lambda: request.getfixturevalue("slurm")):
        monkeypatch.setenv("AIRFLOW_CONN_STORED", connection_of(site))
        stored = put_back(site, SAMPLES / name)
        store = StateStore(stored["state_store"])
        # A stage that has begun no longer depends on the DAG, until the next try compares the two.
        jobs = site.jobs() if start == "next_try" else [{"command": "echo changed"}]
        operator = site.operator(task_id="stage", conn_id="stored", jobs=jobs, policy=POLICY, deferrable=False)
        if start == "next_try":
            result = operator.execute(context(operator, store, try_number=2))
        else:
            event = stored["event"] if start == "event" else first_event(stored["trigger"])
            result = operator.execute_complete(context(operator, store), event)

    done, again = result["job_statuses"]
    assert (done["status"], done["attempts"], done["stdout"], done["objectives"]) == ("completed", 1, "said 1\n", 1)
    assert done["outputs"] == ({"out.json": [2]} if site.outputs else {})
    assert (again["status"], again["attempts"]) == ("completed", 2)
    assert again["objectives"] == {"double": 42, "input": "kept"}
    ledger = store["hpc.ledger"]
    *earlier, retry = ledger["submissions"]
    assert [each["token"] for each in earlier] == list(stored["event"]["submissions"])
    assert (retry["slots"], retry["attempt"]) == ("1", 2)
    assert ledger.get("handle", {}).keys() >= HANDLES[name][0]
    assert earlier[-1].get("handle", {}).keys() >= HANDLES[name][1]
