import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider.exceptions import InvalidStage
from tests.rigs.waiting import wait_for
from tests.transports.reach import outputs, works

WORKER = """
import json, sys
from tests.transports.reach import outputs
print(json.dumps(outputs(json.loads(sys.argv[1]), *["sleep 0.3; echo done"] * 6)))
"""


@pytest.fixture
def sockets():
    # Short enough for the path of a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@contextlib.contextmanager
def running(*argv):
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_worker_processes_share_one_login_within_max_sessions(sshd):
    argv = [sys.executable, "-W", "ignore", "-c", WORKER, json.dumps(sshd.connection(transport="openssh"))]
    workers = [subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) for _ in range(4)]

    assert [json.loads(worker.communicate()[0]) for worker in workers] == [["done\n"] * 6] * 4
    assert sshd.logins() == 1
    assert "no more sessions" not in sshd.log()


def test_the_users_own_master_gets_past_a_login_that_we_cannot_make(sshd, dot_ssh, sockets):
    config = dot_ssh / "config"
    config.write_text(
        f"Host cluster\n HostName {sshd.host}\n Port {sshd.port}\n UserKnownHostsFile {sshd.known_hosts}\n"
        f" IdentityFile {dot_ssh}/none\n ControlMaster auto\n ControlPath {sockets}/%C\n RemoteCommand tmux attach\n"
    )
    connection = {"host": "cluster", "extra": {"transport": "openssh"}}
    with pytest.raises(AccessDenied, match="open a ControlMaster by hand: ssh -fN cluster"):
        works(connection)

    # The key stands for the second factor: only the person has it.
    with running("ssh", "-F", config, "-i", sshd.key_file, "-oRemoteCommand=none", "-N", "cluster") as master:
        wait_for(lambda: [path for path in sockets.iterdir() if not path.suffix])
        assert works(connection)
        assert works(connection)
        assert master.poll() is None
    assert sshd.logins() == 1


def test_ssh_finds_the_agent_and_the_ticket_cache_but_not_airflows_secrets(sshd, dot_ssh, sockets, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(sockets / "agent"))
    monkeypatch.setenv("KRB5CCNAME", "FILE:/tickets")
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "secret")
    (dot_ssh / "config").write_text(f'Match exec "env > {dot_ssh}/seen"\n')
    with running("ssh-agent", "-D", "-a", sockets / "agent"):
        wait_for((sockets / "agent").exists)
        subprocess.run(["ssh-add", "-q", sshd.key_file], check=True)

        (remote,) = outputs(sshd.connection(transport="openssh", key_file=None), "env")

    seen = (dot_ssh / "seen").read_text()
    assert "KRB5CCNAME=FILE:/tickets" in seen
    assert "FERNET" not in seen + remote


def test_a_broken_config_is_named(sshd, dot_ssh):
    (dot_ssh / "config").write_text("NoSuchOption yes\n")
    with pytest.raises(InvalidStage, match="Bad configuration option"):
        works(sshd.connection(transport="openssh"))
