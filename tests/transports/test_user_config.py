"""A config that the system's ``ssh`` logs in with also works for the built-in transport."""

import contextlib
import shutil
import subprocess

import pytest

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.testing._sshd import Sshd
from tests.rigs.waiting import wait_for
from tests.transports.reach import new_key, works

CONFIGS = {
    "missing_key": "IdentityFile {here}/absent",
    "missing_key_only": "IdentitiesOnly yes\nIdentityFile {here}/absent",
    "not_a_key": "IdentityFile {here}/junk\nIdentityFile {here}",
    "locked_key": "IdentityFile {here}/locked",
    "public_key": "IdentityFile {here}/locked.pub",
    "missing_certificate": "CertificateFile {here}/absent",
    "missing_known_hosts": "UserKnownHostsFile {here}/absent {here}/hosts",
    "bad_known_hosts_line": "UserKnownHostsFile {here}/junk {here}/hosts",
    "known_hosts_tokens": "UserKnownHostsFile {here}/%h-%n",
    "global_known_hosts": "UserKnownHostsFile {here}/absent\nGlobalKnownHostsFile {here}/absent {here}/hosts",
}


@pytest.fixture
def configure(sshd, dot_ssh):
    """`configure(lines)` puts them ahead of a config that works for the alias "cluster"."""
    (dot_ssh / "junk").write_bytes(b"one-word\n@odd a b\n\xff\n")
    new_key(dot_ssh / "locked", passphrase="sesame")
    shutil.copy(sshd.key_file, dot_ssh / "key")
    for name in ("hosts", f"{sshd.host}-cluster"):
        (dot_ssh / name).write_text(f"[{sshd.host}]:{sshd.port} {sshd.host_key}\n")

    def write(lines, key="key"):
        base = f"Host *\nHostName {sshd.host}\nPort {sshd.port}\nUserKnownHostsFile {dot_ssh}/hosts\n"
        (dot_ssh / "config").write_text(f"{lines.format(here=dot_ssh)}\n{base}IdentityFile {dot_ssh / key}\n")

    return write


def cluster(kind, **extras):
    return {"host": "cluster", "extra": {"transport": kind, **extras}}


@pytest.mark.parametrize("name", CONFIGS)
def test_both_transports_log_in(configure, name):
    configure(CONFIGS[name])
    assert works(cluster("openssh"))
    assert works(cluster("ssh"))


def test_a_key_may_be_named_in_the_final_pass(kind, configure):
    configure("Match final\nIdentityFile {here}/key", key="locked")
    assert works(cluster(kind))


def test_a_host_that_no_file_knows_is_refused(kind, configure):
    configure("UserKnownHostsFile {here}/absent {here}/junk")
    with pytest.raises(AccessDenied, match="host key"):
        works(cluster(kind))


@pytest.mark.parametrize("named_by", ["config", "connection"])
def test_a_jump_host_passes_over_missing_files_too(kind, configure, dot_ssh, named_by):
    with Sshd() as jump:
        (dot_ssh / "gate").write_text(f"[{jump.host}]:{jump.port} {jump.host_key}\n")
        configure(
            "IdentityFile {here}/absent\nUserKnownHostsFile {here}/absent {here}/gate {here}/hosts\n"
            f"Host gate\nPort {jump.port}\nIdentityFile {jump.key_file}\n"
            f"Host cluster\n{'ProxyJump gate' if named_by == 'config' else ''}"
        )
        extras = {"jump_host": "gate", "key_file": str(dot_ssh / "key")} if named_by == "connection" else {}
        assert works(cluster(kind, **extras))
        assert jump.logins() == 1


@pytest.mark.parametrize(("named", "accepted"), [("half", True), ("half.pub", True), ("locked", False)])
def test_identities_only_picks_an_agents_key_by_its_public_half(
    kind, configure, sshd, dot_ssh, monkeypatch, tmp_path_factory, named, accepted
):
    shutil.copy(sshd.folder / "user_key.pub", dot_ssh / "half.pub")
    configure("IdentitiesOnly yes", key=named)
    socket = tmp_path_factory.mktemp("agent") / "socket"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(socket.exists)
            subprocess.run(["ssh-add", "-q", sshd.key_file], check=True)
            with contextlib.nullcontext() if accepted else pytest.raises(AccessDenied):
                assert works(cluster(kind))
        finally:
            agent.terminate()


@pytest.mark.parametrize(("lines", "message"), [("ProxyJump gate", "leads back"), ("Port 22 23", "config line 1")])
def test_a_config_that_cannot_be_used_is_named(configure, lines, message):
    configure(lines)
    with pytest.raises(InvalidStage, match=f"{message}.*set transport to openssh"):
        works(cluster("ssh"))
