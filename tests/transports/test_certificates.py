"""Certificates that expire, on a real sshd."""

import asyncio
import concurrent.futures
import json
import multiprocessing
import os
import subprocess
import time

import pytest

from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import AccessDenied, CredentialExpired
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.cli.conftest import check, hpc  # noqa: F401
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.rigs.authority import SAID, Authority
from tests.rigs.waiting import wait_for
from tests.transports.reach import transport_to, works


@pytest.fixture
def ca(sshd, tmp_path):
    return Authority(sshd, tmp_path)


@pytest.fixture
def connection(sshd, ca):
    return lambda **extras: sshd.connection("local", **{**QUICK, "key_file": str(ca.key), **extras})


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield pool


def test_a_valid_certificate_is_not_renewed(kind, connection, ca):
    ca.sign(3600)
    assert works(connection(transport=kind, renew_command=ca.command()))
    assert ca.renewals() == 0


def test_a_certificate_may_be_given_as_text(kind, connection, ca):
    text = ca.sign(3600)
    ca.certificate.unlink()
    key = {"private_key": ca.key.read_text(), "key_file": None} if kind == "ssh" else {}
    assert works(connection(transport=kind, certificate=text, **key))


@pytest.mark.parametrize("state", ["expired", "about to expire", "no certificate", "no key"])
def test_it_is_renewed_before_the_login(kind, connection, ca, sshd, state, capfd):
    command = ca.command()
    if state == "no key":
        ca.key.rename(ca.key.with_name("issued"))
        command = ca.command(then="cp issued key")
    elif state != "no certificate":
        ca.sign(-60 if state == "expired" else 100)
    assert works(connection(transport=kind, renew_command=command))
    assert (ca.renewals(), sshd.logins(), ca.refusals()) == (1, 1, 0)
    assert SAID not in "".join(capfd.readouterr())


def test_one_that_lasts_only_minutes_is_not_renewed_at_every_login(connection, ca):
    for _ in range(3):
        assert works(connection(renew_command=ca.command(120)))
    assert ca.renewals() == 1


def test_a_certificate_that_the_command_prints_is_used(kind, connection, ca):
    stale = ca.sign(-60)
    command = ca.command(then="cat key-cert.pub; rm key-cert.pub")
    key = {"private_key": ca.key.read_text(), "key_file": None} if kind == "ssh" else {}
    for _ in range(2):
        assert works(connection(transport=kind, certificate=stale, renew_command=command, **key))
    assert ca.renewals() == 1


def test_expiry_is_named_and_the_site_sees_one_try(kind, connection, ca):
    ca.sign(-60)
    for _ in range(3):
        with pytest.raises(CredentialExpired, match=r"key-cert\.pub, expired at 20\d\d-.* UTC\. Renew it"):
            works(connection(transport=kind))
    assert ca.refusals() == 1


def test_a_key_that_is_good_by_itself_outlives_its_certificate(kind, connection, ca, sshd):
    ca.sign(-60)
    (sshd.folder / "user_key.pub").write_text(ca.key.with_suffix(".pub").read_text())
    assert works(connection(transport=kind))


def test_a_certificate_that_the_config_names_is_seen_to_expire(kind, connection, ca, dot_ssh):
    (dot_ssh / "config").write_text(f"IdentityFile {ca.key}\n")
    ca.sign(-60)
    with pytest.raises(CredentialExpired, match="expired at"):
        works(connection(transport=kind, key_file=None))
    assert works(connection(transport=kind, key_file=None, renew_command=ca.command()))


def test_a_certificate_in_an_agent_is_renewed(kind, connection, ca, tmp_path, monkeypatch):
    socket = f"/tmp/agent-{os.getpid()}-{kind}"
    monkeypatch.setenv("SSH_AUTH_SOCK", socket)
    with subprocess.Popen(["ssh-agent", "-Da", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(lambda: os.path.exists(socket))  # noqa: PTH110
            ca.sign(-60)
            subprocess.run(["ssh-add", "-q", ca.key], check=True)
            assert works(connection(transport=kind, key_file=None, renew_command=ca.command(then="ssh-add key")))
        finally:
            agent.terminate()
    assert ca.renewals() == 1


def test_a_rejection_of_what_looks_valid_gets_one_renewal(kind, connection, ca, sshd):
    ca.sign(3600)
    trusted = sshd.folder / "user_key.pub"
    trusted.rename(ca.key.with_name("trusted"))
    for _ in range(2):
        with pytest.raises(AccessDenied, match="rejected the login"):
            works(connection(transport=kind, renew_command=ca.command()))
    assert ca.renewals() == 1
    assert works(connection(transport=kind, renew_command=ca.command(then=f"cp trusted {trusted}")))


@pytest.mark.parametrize(
    ("command", "error", "words"),
    [
        (f"echo {SAID}; echo {SAID} >&2; exit 3", CredentialExpired, "exited with code 3"),
        ("true", CredentialExpired, "gave no valid one"),
        ("sleep 600", CredentialExpired, "had not ended after 1 s"),
        ("no-such-program", AccessDenied, "exited with code 127"),
    ],
)
def test_a_command_that_fails_is_named_without_its_output(connection, ca, command, error, words):
    ca.sign(-60)
    with pytest.raises(error, match=f"expired at .* Its renew_command {words}") as caught:
        works(connection(renew_command=command, command_timeout=1))
    assert SAID not in str(caught.value)


def test_a_command_that_fails_is_not_hurried_and_spoils_no_valid_certificate(connection, ca):
    ca.sign(100)
    ca.down()
    for _ in range(3):
        assert works(connection(renew_command=ca.command()))
    assert ca.renewals() == 1


def test_a_thousand_waiting_stages_and_other_processes_renew_once(kind, connection, ca):
    ca.sign(-60)
    site = connection(transport=kind, renew_command=ca.command(then="sleep 1"))
    others = [multiprocessing.get_context("fork").Process(target=works, args=(site,)) for _ in range(4)]

    async def wait():
        given = {key: value for key, value in site.items() if key != "conn_type"}
        watcher = Watcher(LocalHook.scheduler_class(Endpoint("site", **given)))
        ledgers = [Ledger(stage_name="s", scheduler="local") for _ in range(1000)]
        await asyncio.gather(*(Tracker(watcher, each, None).look(by=time.time()) for each in ledgers))
        await watcher.close()
        return all(each.looked_at for each in ledgers)

    for each in others:
        each.start()
    assert asyncio.run(wait())
    for each in others:
        each.join()
    assert ([each.exitcode for each in others], ca.renewals(), ca.refusals()) == ([0] * 4, 1, 0)


def test_a_stage_waits_for_a_certificate_that_expired_before_it(kind, connection, ca, make_hook, pool):
    ca.sign(-60)
    hook = make_hook(LocalHook, connection(transport=kind, outage_limit=60))
    result = pool.submit(hook.run_stage, "s", [{"command": "true"}], FAST)
    wait_for(ca.refusals)
    ca.sign(3600)
    assert result.result().success
    assert ca.refusals() == 1


def test_a_certificate_that_expires_under_a_stage_is_renewed(kind, connection, ca, sshd, make_hook, trace):
    hook = make_hook(LocalHook, connection(transport=kind, renew_command=ca.command(2)))
    stage_id = hook.submit_stage("s", [{"command": f"{trace.count}; {trace.wait}"}], FAST)
    time.sleep(3)
    before = ca.renewals()
    sshd.drop_sessions()
    trace.go()
    assert finish(hook, stage_id).success
    assert (ca.renewals() - before, trace.runs()) == (1, ["job_0"])


def test_a_rejected_key_file_that_changes_is_tried_at_once(kind, connection, ca, sshd, make_hook, trace):
    ca.sign(3600)
    hook = make_hook(LocalHook, connection(transport=kind, outage_limit=20))
    stage_id = hook.submit_stage("s", [{"command": trace.wait}], FAST)
    ca.certificate.unlink()
    sshd.drop_sessions()
    wait_for(lambda: hook.check_stage_status(stage_id) and "[preauth]" in sshd.log())
    ca.sign(3600)
    trace.go()
    assert finish(hook, stage_id).success


def test_new_text_in_the_connection_reaches_a_stage_that_waits(connection, ca, make_hook, pool, monkeypatch):
    def site(seconds):
        text = ca.sign(seconds)
        return connection(key_file=None, private_key=ca.key.read_text(), certificate=text, outage_limit=60)

    hook = make_hook(LocalHook, site(-60))
    result = pool.submit(hook.run_stage, "s", [{"command": "true"}], FAST)
    wait_for(ca.refusals)
    monkeypatch.setenv(f"AIRFLOW_CONN_{hook.conn_id.upper()}", json.dumps(site(3600)))
    assert result.result().success


def test_check_names_the_expiry(connection, ca, check):  # noqa: F811
    ca.sign(-60)
    code, checks = check(connection())
    assert (code, checks["login"]["status"]) == (1, "failed")
    assert "expired at" in checks["login"]["detail"]


def test_mistakes_are_named(connection, ca):
    text = ca.sign(3600)
    with pytest.raises(InvalidStage, match="is not an SSH certificate"):
        transport_to(connection(certificate=ca.key.with_suffix(".pub").read_text()))
    with pytest.raises(InvalidStage, match="certificate needs its key"):
        transport_to(connection(certificate=text, key_file=None))
    ca.certificate.unlink()
    with pytest.raises(InvalidStage, match="mismatch"):
        works(connection(certificate=text, key_file=str(ca.key.with_name("ca"))))
