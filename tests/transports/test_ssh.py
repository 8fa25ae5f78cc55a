"""An existing ``ssh`` connection works as it is."""

import asyncio
import shutil

import asyncssh
import pytest
from airflow.providers.ssh.hooks.ssh import SSHHook

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.conftest import QUICK
from tests.transports.reach import new_key, outputs, transport_to, works


def test_a_connection_of_the_ssh_provider_runs_a_stage(slurm, make_hook):
    extras = {
        "key_file": None,
        "private_key": slurm.sshd.key_file.read_text(),
        "conn_timeout": "60",
        "cmd_timeout": "10",
        "compress": "false",
        "look_for_keys": "false",
        "no_host_key_check": "false",
        "allow_host_key_change": "false",
        "disabled_algorithms": {"pubkeys": ["rsa-sha2-256", "rsa-sha2-512"]},
        "ciphers": ["aes128-ctr", "aes256-ctr"],
    }
    hook = make_hook(SlurmHook, slurm.sshd.connection("ssh", **extras, **QUICK))
    with SSHHook(hook.conn_id).get_conn() as theirs:
        assert theirs.exec_command("echo hello")[1].read() == b"hello\n"

    (job,) = hook.run_stage("plain", [{"command": "echo hello"}]).job_statuses

    assert job.stdout == "hello\n"
    assert job.work_dir.startswith(f"{slurm.sshd.home}/.airflow-hpc/")


@pytest.mark.parametrize("extra", ["no_host_key_check", "ignore_hostkey_verification", "allow_host_key_change"])
def test_the_host_key_check_can_be_turned_off(sshd, extra):
    assert works(sshd.connection(host_key=None, **{extra: "true"}))


def test_an_encrypted_key_opens_with_the_passphrase_or_the_password(sshd, tmp_path):
    (sshd.folder / "user_key.pub").write_text(new_key(tmp_path / "key", passphrase="sesame"))
    connection = sshd.connection(key_file=str(tmp_path / "key"))

    assert works({**connection, "password": "sesame"})
    assert works(sshd.connection(private_key=(tmp_path / "key").read_text(), private_key_passphrase="sesame"))
    with pytest.raises(InvalidStage, match="private_key_passphrase"):
        works(connection)


def test_the_usual_keys_are_tried_unless_look_for_keys_is_off(sshd, dot_ssh):
    shutil.copy(sshd.key_file, dot_ssh / "id_ed25519")

    assert works(sshd.connection(key_file=None))
    with pytest.raises(AccessDenied):
        works(sshd.connection(key_file=None, look_for_keys="false"))


def test_barred_algorithms_are_not_used():
    with Sshd(config=["Ciphers aes128-ctr"]) as server:
        assert works(server.connection())
        for extras in ({"ciphers": ["aes256-ctr"]}, {"disabled_algorithms": {"ciphers": ["aes128-ctr"]}}):
            with pytest.raises(AccessDenied, match="algorithm"):
                works(server.connection(**extras))


def test_scripts_take_turns_where_a_login_has_one_session():
    with Sshd(config=["MaxSessions 1"]) as server:
        assert outputs(server.connection(), *["echo a"] * 4) == ["a\n"] * 4
        assert server.logins() == 1


@pytest.mark.parametrize("prompted", [False, True])
def test_a_password_is_given_once_however_it_is_asked_for(prompted):
    """sshd would check the password of a real account, so this server is asyncssh's."""
    heard = []

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return not prompted

        def kbdint_auth_supported(self):
            return prompted

        def get_kbdint_challenge(self, username, lang, submethods):
            return "", "", "", [("Mot de passe : ", False)]

        def validate_kbdint_response(self, username, responses):
            return self.validate_password(username, *responses)

        def validate_password(self, username, password):
            heard.append(password)
            return password == "right"

    async def shell(session):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_shell(session.command, stdin=pipe, stdout=pipe)
        session.stdout.write((await process.communicate(await session.stdin.read()))[0])
        session.exit(0)

    async def run():
        key = asyncssh.generate_private_key("ssh-ed25519")
        options = {"server_factory": Server, "server_host_keys": [key], "process_factory": shell, "encoding": None}
        async with asyncssh.listen("127.0.0.1", 0, **options) as server:
            extra = {"host_key": key.export_public_key().decode()}
            connection = {"host": "127.0.0.1", "port": server.get_port(), "login": "ada", "extra": extra}
            transport = transport_to({**connection, "password": "right"})
            assert (await transport.run("echo in")).text == "in\n"
            await transport.close()
            with pytest.raises(AccessDenied) as caught:
                await transport_to({**connection, "password": "mistyped"}).run("true")
            assert "mistyped" not in str(caught.value)

    asyncio.run(run())
    assert heard == ["right", "mistyped"]
