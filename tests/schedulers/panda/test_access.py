"""Credentials, TLS, and what stays out of the watching process and the jobs' sight."""

import base64
import json
import re
import subprocess
import sys

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage
from tests.contract.suite import FAST, finish

JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+")

WATCH = """
import sys
import airflow_hpc_provider.operators.panda
from airflow_hpc_provider.hooks.panda import PandaHook

result = PandaHook(sys.argv[1], sys.argv[2]).run_stage("s", [{"command": "true"}], {"poll_interval": 0.5})
assert result.success, result.error_message
assert not {"idds", "pandaclient"} & {name.partition(".")[0] for name in sys.modules}
"""


def test_a_token_and_a_proxy_work_side_by_side(connect, grid):
    alice = connect("alice", idds_url=grid.idds_url)
    bob = connect("bob", x509_file=str(grid.proxy("bob")), ca_path=str(grid.ca_dir))
    stages = [(hook, hook.submit_stage("s", [Job(command="true")], FAST)) for hook in (alice, bob)]
    assert [finish(hook, stage_id).success for hook, stage_id in stages] == [True, True]
    assert [(each["user"], each["name"].split(".")[1]) for each in grid.requests()] == [("alice",) * 2, ("bob",) * 2]


def test_renewed_credentials_are_picked_up(connect, grid, tmp_path):
    token, proxy = tmp_path / "token", tmp_path / "proxy"
    hooks = connect(oidc_file=str(token)), connect(x509_file=str(proxy))
    for user, lifetime in (("alice", 3600), ("bob", 7200)):
        token.write_text(grid.token(user) + "\n")
        proxy.write_bytes(grid.proxy(user, lifetime=lifetime).read_bytes())
        for hook in hooks:
            portal.run(hook._watcher.scheduler.identify())
        assert grid.calls(user=user)["ping"] == 2


def test_bad_access_fails_at_once_and_says_why(site, make_hook, grid):
    good = site.connection()
    expired = grid.token(lifetime=-60)
    cases = [
        (good | {"password": expired}, "denied access"),
        (site.connection(vo="other"), "denied access"),
        (site.connection(ca_path=None), "not trusted"),
        (good | {"host": grid.url.replace("127.0.0.1", "localhost")}, "not trusted"),
        (site.connection(x509_file=str(grid.proxy(lifetime=-60))), "expired"),
        (site.connection(x509_file="/absent"), "cannot be read"),
        (site.connection(x509_file=str(grid.ca_file)), "not a proxy"),
    ]
    for connection, expected in cases:
        with pytest.raises(ClusterUnreachable, match=expected) as caught:
            make_hook(site.hook_class, connection).submit_stage("s", [Job(command="true")])
        assert not JWT.search(str(caught.value))
    assert not grid.calls()
    stranger = make_hook(site.hook_class, site.connection(x509_file=str(grid.proxy(trusted=False))))
    assert not stranger.test_connection()[0]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"host": None}, "has no host"),
        ({"host": "http://127.0.0.1:1"}, "https://"),
        ({"password": None}, "exactly one of"),
        ({"extra": {}}, "no vo"),
    ],
)
def test_an_incomplete_connection_is_explained(site, make_hook, change, expected):
    with pytest.raises(InvalidStage, match=expected):
        make_hook(site.hook_class, site.connection() | change).submit_stage("s", [Job(command="true")])


def test_no_secret_reaches_a_command_line_a_result_or_a_ledger(hook, grid, monkeypatch):
    monkeypatch.setenv("OIDC_AUTH_ID_TOKEN", grid.token("ambient"))
    # The stand-in's pilot keeps its token in the job's home.
    job = Job(command="env > env.txt; cat ~/token; cp ~/token .", outputs=["env.txt", "token"], env={"KEY": "s3cret"})
    result = hook.run_stage("s", [job], FAST)
    assert set(result.job_statuses[0].stdout) == set(result.artifacts["job_0/token"]) == {"*"}
    seen = result.artifacts["job_0/env.txt"]
    assert "KEY=s3cret" in seen
    assert not re.search(r"PANDA_AUTH|IDDS_|lib_py|\*\*\*", seen)

    (work,) = grid.works()
    decoded = [base64.b64decode(word).decode() for word in work["command_line"].split() if len(word) > 200]
    assert decoded
    kept = [path.read_text() for path in hook.state_dir.rglob("*.json") if not path.stem.startswith("result")]
    for text in [*decoded, *kept, json.dumps(work["task_parameters"])]:
        assert "s3cret" not in text
        assert not JWT.search(text)


def test_the_libraries_never_load_in_the_process_that_watches(hook):
    subprocess.run([sys.executable, "-c", WATCH, hook.conn_id, hook.state_dir], check=True)


def test_a_missing_extra_is_explained(hook, grid, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandaclient", None)
    with pytest.raises(InvalidStage, match=r"pip install 'airflow-hpc-provider\[panda\]'"):
        hook.submit_stage("s", [Job(command="true")])
    assert not grid.calls()
