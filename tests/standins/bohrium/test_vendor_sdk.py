"""The vendor's own client must work against the stand-in, or the stand-in proves nothing."""

import json
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from tests.standins.bohrium import PROFILES, BohriumStandIn

# In a child, because importing the SDK changes logging and reads the environment.
SESSION = """
import json, os, time, zipfile
from bohrium import Bohrium
from bohrium.resources.tiefblue.tiefblue import Tiefblue

jobs, storage, project = Bohrium().job, Tiefblue(), int(os.environ["BOHRIUM_PROJECT_ID"])
group = jobs.create_job_group(project, "group")["groupId"]

def start(script, in_parts=False):
    created = jobs.create(project, "name", group)
    key, token = os.path.join(created["storePath"], "in.zip"), created["token"]
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("run.sh", "echo result > out.txt; echo started; " + script)
    if in_parts:
        content = open("in.zip", "rb").read()
        upload = storage.init_upload_by_part(key, token=token).json()["data"]["initialKey"]
        parts = [
            storage.upload_by_part(key, upload, len(part), number, part, token).json()["data"]["partString"]
            for number, part in enumerate([content[:50], content[50:]], 1)
        ]
        storage.complete_upload_by_part(key, upload, parts, token)
    else:
        storage.upload_From_file_multi_part(key, "in.zip", token=token)
    job = jobs.insert(
        job_id=created["jobId"], project_id=project, job_name="name", job_type="container", oss_path=key,
        image_name=os.environ["IMAGE"], scass_type="c2_m4_cpu", cmd="bash run.sh", out_files=["out.txt"],
        input_file_type=3, input_file_method=1,
    )["jobId"]
    while "started" not in jobs.log(job):
        time.sleep(0.05)
    return job

def end(job):
    while (detail := jobs.detail(job))["status"] not in (-1, 2, 5):
        time.sleep(0.05)
    return [detail["status"], detail["exitCode"], bool(detail["resultUrl"])]

def log_or_nothing(job, read=jobs.log):
    try:
        return read(job)
    except KeyError:  # no log yet
        return ""

jobs.log = log_or_nothing
good, bad = start("", in_parts=True), start("exit 7")
terminated, killed = start("sleep 300"), start("sleep 300")
jobs.terminate(terminated)
jobs.kill(killed)
endings = [end(job) for job in (good, bad, terminated, killed)]
jobs.download(good, "out.zip")
jobs.delete(good)
json.dump({"endings": endings, "deleted": jobs.detail(good)}, open("seen.json", "w"))
"""


@pytest.mark.parametrize(
    ("quirks", "sandbox"),
    [(PROFILES["older"], "0"), (replace(PROFILES["mixed"], v2_add=False), "1")],
    ids=["plain", "sandbox"],
)
def test_vendor_sdk_runs_jobs(quirks, sandbox, tmp_path):
    with BohriumStandIn(quirks) as bohrium:
        env = {
            "BOHRIUM_BASE_URL": bohrium.url,
            "TIEFBLUE_BASE_URL": bohrium.storage_url,
            "BOHRIUM_ACCESS_KEY": bohrium.access_key,
            "BOHRIUM_PROJECT_ID": str(bohrium.project_id),
            "BOHRIUM_USE_SANDBOX": sandbox,
            "IMAGE": bohrium.IMAGE,
        }
        command = [sys.executable, "-c", SESSION]
        child = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert child.returncode == 0, child.stderr[-3000:]
        assert not bohrium.live_jobs()
        assert (bohrium.calls["upload"], bohrium.calls["multipart_part"]) == (3, 2)
        # The SDK puts the key in every API URL, which shows that leaks are noticed.
        assert {request.host for request in bohrium.key_leaks()} == {"api"}
    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "endings": [[2, 0, True], [-1, 7, True], [2, 0, True], [-1, 0, False]],
        "deleted": None,
    }
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        assert archive.read("out.txt") == b"result\n"
