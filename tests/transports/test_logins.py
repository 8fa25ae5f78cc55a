"""What holds for both SSH transports."""

import asyncio
import os
import shutil

import pytest

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.conftest import QUICK
from tests.rigs.link import Link
from tests.rigs.slurm import SlurmRig
from tests.transports.reach import new_key, outputs, transport_to, works

AWKWARD = 'it\'s "é" $HOME `id` !! \\ *\nsecond line'


def make_noisy(home):
    noise = "echo 'Submitted batch job 1'\nprintf 'no newline'\nls /no-such-file\n"
    for name in (".bashrc", ".zshenv", ".cshrc", ".config/fish/config.fish"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        with (home / name).open("a") as file:
            file.write(noise)


def trust(dot_ssh, *servers):
    (dot_ssh / "known_hosts").write_text("".join(f"[{s.host}]:{s.port} {s.host_key}\n" for s in servers))
    return str(dot_ssh / "known_hosts")


def address(server):
    return f"{server.login}@{server.host}:{server.port}"


@pytest.mark.parametrize("shell", ["tcsh", "zsh", "dash", *(["fish"] if shutil.which("fish") else [])])
def test_any_noisy_login_shell_carries_text_and_bytes_unchanged(shell):
    data = os.urandom(300_000)

    async def chunks():
        yield data

    async def run(connection):
        transport = transport_to(connection)
        reply = await transport.run(f"cat; printf %s {quote(AWKWARD)} >&2; exit 3", chunks())
        await transport.close()
        return reply.code, reply.out, reply.err

    with Sshd(shell=shell, sftp=False) as server:
        make_noisy(server.home)
        for kind in ("ssh", "openssh"):
            assert asyncio.run(run(server.connection(transport=kind))) == (3, data, AWKWARD)


def test_a_stage_runs_through_a_jump_host_on_a_tcsh_site_without_sftp(make_hook, dot_ssh):
    with SlurmRig(shell="tcsh", sftp=False) as cluster, Sshd() as jump:
        make_noisy(cluster.sshd.home)
        shutil.copy(cluster.sshd.folder / "user_key.pub", jump.folder)
        for count, kind in enumerate(("ssh", "openssh"), 1):
            extras = {"transport": kind, "jump_host": address(jump), "known_hosts": trust(dot_ssh, jump)}
            hook = make_hook(SlurmHook, cluster.connection(**QUICK, **extras))
            job = {"command": "cp in out", "inputs": [{"text": AWKWARD, "path": "in"}], "outputs": ["out"]}

            assert hook.run_stage("far", [job]).artifacts == {"job_0/out": AWKWARD}
            assert (jump.logins(), cluster.logins()) == (count, count)


def test_two_jump_hosts_may_have_keys_of_their_own(kind, sshd, dot_ssh):
    with Sshd() as first, Sshd() as second:
        (dot_ssh / "config").write_text(f"IdentityFile {first.key_file}\nIdentityFile {second.key_file}\n")
        route = f"{address(first)}, {address(second)}"

        assert works(sshd.connection(transport=kind, jump_host=route, known_hosts=trust(dot_ssh, first, second)))
        assert (first.logins(), second.logins(), sshd.logins()) == (1, 1, 1)


def test_an_alias_and_its_jump_host_come_from_the_users_config(kind, sshd, dot_ssh):
    with Sshd() as jump:
        (dot_ssh / "config").write_text(
            f"Host gate\n Port {jump.port}\n IdentityFile {jump.key_file}\n"
            f"Host cluster\n Port {sshd.port}\n IdentityFile {sshd.key_file}\n ProxyJump gate\n RequestTTY force\n"
            f"Host *\n HostName {sshd.host}\n UserKnownHostsFile {trust(dot_ssh, jump, sshd)}\n"
        )

        assert works({"host": "cluster", "extra": {"transport": kind}})
        assert (jump.logins(), sshd.logins()) == (1, 1)


def test_a_jump_host_is_checked_like_any_other(kind, sshd, dot_ssh):
    with Sshd() as jump:
        extras = {"transport": kind, "jump_host": address(jump)}
        with pytest.raises(AccessDenied, match=r"host key of .*jump host"):
            works(sshd.connection(**extras, known_hosts=trust(dot_ssh)))
        with pytest.raises(AccessDenied, match="rejected the login"):
            works(sshd.connection(**extras, known_hosts=trust(dot_ssh, jump)))
        assert sshd.logins() == 0


def test_wrong_credentials_are_denied_even_beside_an_open_login(kind, sshd, tmp_path):
    stranger = new_key(tmp_path / "other")
    assert works(sshd.connection(transport=kind))

    with pytest.raises(AccessDenied, match=r"rejected the login.*connection 'site'"):
        works(sshd.connection(transport=kind, key_file=str(tmp_path / "other")))
    with pytest.raises(AccessDenied, match=r"host key.*set host_key"):
        works(sshd.connection(transport=kind, host_key=stranger))
    with pytest.raises(AccessDenied, match="host key"):
        works(sshd.connection(transport=kind, host_key=None, known_hosts=os.devnull))
    assert sshd.logins() == 1


def test_a_pinned_host_key_may_be_of_any_type_that_the_server_has(kind, tmp_path):
    rsa, ecdsa = new_key(tmp_path / "rsa", "rsa"), new_key(tmp_path / "ecdsa", "ecdsa")
    with Sshd(config=[f"HostKey {tmp_path}/rsa", f"HostKey {tmp_path}/ecdsa"]) as server:
        spellings = [rsa.split()[1], f"ssh-ecdsa {ecdsa.split()[1]}", f"login.example.org {server.host_key} note\n"]
        for key in spellings:
            assert works(server.connection(transport=kind, host_key=key))


def test_many_scripts_at_once_share_one_login(kind, sshd):
    assert outputs(sshd.connection(transport=kind), *(f"sleep 0.1; echo {n}" for n in range(25))) == [
        f"{n}\n" for n in range(25)
    ]
    assert sshd.logins() == 1


def test_a_cut_is_an_outage_and_the_next_script_logs_in_again(kind, sshd):
    async def run(link):
        transport = transport_to({**sshd.connection(transport=kind), "port": link.port})
        link.cut_after(200_000, "down")
        with pytest.raises(ClusterUnreachable) as caught:
            await transport.run("head -c 5000000 /dev/urandom")
        assert caught.type is ClusterUnreachable
        assert (await transport.run("echo back")).text == "back\n"
        await transport.close()

    with Link(sshd.port) as link:
        asyncio.run(run(link))
    assert sshd.logins() == 2


def test_a_host_that_is_down_is_an_outage(kind, sshd):
    sshd.stop()
    with pytest.raises(ClusterUnreachable, match=r"No SSH connection to 127\.0\.0\.1") as caught:
        works(sshd.connection(transport=kind))
    assert caught.type is ClusterUnreachable


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"jump_host": "gate and more"}, r"jump_host: write each jump host as \[user@\]host"),
        ({"host_key": "SHA256:a-fingerprint"}, "host_key: is not a public key"),
        ({"transport": "telnet"}, "'ssh', 'openssh' or 'local'"),
        ({"transport": "openssh", "private_key": "secret"}, "cannot use the password, private_key"),
    ],
)
def test_mistakes_in_a_connection_are_named(extras, message):
    with pytest.raises(InvalidStage, match=message):
        transport_to({"host": "127.0.0.1", "extra": extras})
