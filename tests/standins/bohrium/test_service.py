import base64
import io
import json
import zipfile

import httpx
import pytest

from tests.standins.bohrium import PROFILES, BohriumStandIn


@pytest.fixture(params=PROFILES)
def bohrium(request):
    with BohriumStandIn(PROFILES[request.param]) as bohrium:
        yield bohrium


@pytest.fixture
def http(bohrium):
    with httpx.Client(base_url=f"{bohrium.url}/openapi/", trust_env=False, timeout=60) as client:
        yield client


def call(bohrium, http, method, path, **arguments):
    headers = {"Authorization": f"Bearer {bohrium.access_key}", "accessKey": bohrium.access_key}
    return http.request(method, path, headers=headers, **arguments)


def upload(bohrium, http, key, token):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("run.sh", "echo hello | tee out.txt")
    parameter = base64.b64encode(json.dumps({"path": key}).encode()).decode()
    headers = {"Authorization": f"Bearer {token}", "X-Storage-Param": parameter}
    return http.post(f"{bohrium.storage_url}/api/upload/binary", headers=headers, content=content.getvalue())


def prepare(bohrium, http):
    """A function that adds a created and uploaded job, with these changes to the body."""
    project = {"projectId": bohrium.project_id}
    created = call(bohrium, http, "POST", f"{bohrium.api_version}/job/create", json=project).json()["data"]
    key = created["storePath"] + "in.zip"
    upload(bohrium, http, key, created["token"])
    body = {**project, "jobId": created["jobId"], "jobType": "container", "ossPath": [key]}
    body.update(imageName=bohrium.IMAGE, scassType=bohrium.MACHINE, cmd="bash run.sh", outFiles=["out.txt"])
    body.update(inputFileType=3, inputFileMethod=1)
    path = "v4/job/add" if bohrium.api_version == "v4" else "v2/job/add"
    return lambda **changes: call(bohrium, http, "POST", path, json={**body, **changes})


def test_wrong_requests_start_nothing(bohrium, http):
    add = prepare(bohrium, http)
    for changes in [{"ossPath": "a"}, {"ossPath": ["a"]}, {"imageName": None}, {"jobId": 5}, {"nnode": "2"}]:
        assert add(**changes).json()["code"] == 1000, changes
    assert add(cmd="cd x && curl y").status_code == 405
    assert http.get("v1/ak/get").json()["code"] == 2000
    assert not bohrium.submissions()
    assert not bohrium.key_leaks()
    assert upload(bohrium, http, "jobs/x", bohrium.access_key).status_code == 401
    assert [request.host for request in bohrium.key_leaks()] == ["storage"]


def test_lost_reply_leaves_a_job_that_a_second_add_may_double(bohrium, http):
    add = prepare(bohrium, http)
    bohrium.arm("lost_reply")
    with pytest.raises(httpx.RemoteProtocolError):
        add()
    assert len(bohrium.jobs) == 1
    add()
    assert len(bohrium.jobs) == 1 + (bohrium.quirks.second_add == "duplicate")


def test_listing_is_paged_and_may_lag(bohrium, http):
    bohrium.hold()
    ids = [prepare(bohrium, http)().json()["data"]["jobId"] for _ in range(3)]
    for _ in range(bohrium.quirks.list_lag):
        assert call(bohrium, http, "GET", "v1/job/list").json()["data"]["items"] == []
    page = call(bohrium, http, "GET", "v1/job/list", params={"page": 2, "pageSize": 2}).json()["data"]
    assert [(item["id"], item["status"]) for item in page["items"]] == [(ids[0], bohrium.quirks.queued_status)]


def test_result_can_be_cut_short_or_unsafe(bohrium, http):
    bohrium.unsafe_zip = "parent"
    job_id = prepare(bohrium, http)().json()["data"]["jobId"]

    def link():
        return call(bohrium, http, "GET", f"v1/job/{job_id}").json()["data"]["resultUrl"]

    bohrium.arm("download_cut")
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(bohrium.wait_until(link))
    assert zipfile.ZipFile(io.BytesIO(http.get(link()).content)).namelist() == ["out.txt", "../escaped"]
    assert "hello" in call(bohrium, http, "GET", f"v1/job/{job_id}/log").json()["data"]["log"]
