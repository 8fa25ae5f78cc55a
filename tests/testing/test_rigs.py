"""A fault that does not happen would make other tests pass for nothing, so each is shown to happen."""

import socket
import subprocess

import pytest

from airflow_hpc_provider.testing._sshd import Sshd
from tests.rigs.faults import TIMED_OUT, Faults
from tests.rigs.link import Link
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

SUBMIT = "printf '#!/bin/sh\\ntrue' | sbatch --parsable -p down"


@pytest.fixture(scope="module")
def running():
    with SlurmRig(accounting=True, config=["MaxArraySize=11"]) as rig:
        yield rig


@pytest.fixture
def rig(running):
    running.reset()
    return running


def ssh_command(sshd, command, port=None):
    options = ["-F", "none", "-o", "BatchMode=yes", "-o", f"UserKnownHostsFile={sshd.known_hosts}"]
    return ["ssh", *options, "-i", sshd.key_file, "-p", str(port or sshd.port), sshd.host, command]


def ssh(sshd, command, port=None, text=""):
    return subprocess.run(ssh_command(sshd, command, port), input=text, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("fault", "code", "said", "jobs"),
    [
        ("fail", 1, "Unable to contact", 0),
        ("lose_reply", 1, TIMED_OUT, 1),
        ("no_id", 0, "", 1),
        ("drop_session", 255, "closed", 1),
    ],
)
def test_a_fault_hides_the_id_once(rig, fault, code, said, jobs):
    armed = getattr(rig.faults, fault)("sbatch")
    reply = ssh(rig.sshd, SUBMIT)
    assert (reply.returncode, reply.stdout, len(rig.live_jobs())) == (code, "", jobs)
    assert said in reply.stderr

    assert ssh(rig.sshd, SUBMIT).stdout.strip().isdigit()
    assert [call.args for call in rig.faults.calls("sbatch")] == [["--parsable", "-p", "down"]] * 2
    assert (armed.fired, rig.logins()) == (1, 2)


def test_a_late_twin_arrives_when_lifted(rig):
    with rig.faults.late_twin("sbatch") as twin:
        assert TIMED_OUT in ssh(rig.sshd, SUBMIT).stderr
        assert rig.live_jobs() == []
    wait_for(lambda: twin.ran)
    assert [job.state for job in rig.live_jobs()] == ["PENDING"]


def test_replies_are_altered_for_the_chosen_calls(tmp_path):
    faults = Faults(tmp_path, {"say": "/bin/echo"})

    def say(word):
        return subprocess.run([faults.bin / "say", word], capture_output=True, text=True).stdout

    faults.rewrite("say", "s/a+/b/", after=1, times=2, matching="a")
    assert [say(word) for word in ["a", "c", "aa", "a", "a"]] == ["a\n", "c\n", "b\n", "b\n", "a\n"]
    with faults.garbage("say", "$(x)", times=None):
        assert [say("a"), say("a")] == ["$(x)"] * 2
    faults.noise("say", "1", "2")
    faults.delay("say", 0.01)
    assert [say("a"), say("a")] == ["1\na\n2\n", "a\n"]
    with faults.hang("say") as hang:
        held = subprocess.Popen([faults.bin / "say", "a"], stdout=subprocess.PIPE)
        wait_for(lambda: hang.fired)
        assert held.poll() is None
    assert held.communicate()[0] == b"a\n"


@pytest.mark.parametrize("on", ["association", "qos"])
def test_a_cap_refuses_jobs_until_lifted(rig, on):
    rig.cap_submissions(1, on)
    assert ssh(rig.sshd, SUBMIT).returncode == 0
    assert "MaxSubmitJob" in ssh(rig.sshd, SUBMIT).stderr
    rig.lift_cap()
    assert ssh(rig.sshd, SUBMIT).returncode == 0


def test_jobs_survive_outages_and_reach_accounting(rig):
    job = ssh(rig.sshd, SUBMIT).stdout.strip()
    rig.stop_controller()
    rig.sshd.stop()
    assert "refused" in ssh(rig.sshd, "true").stderr
    rig.sshd.start()
    rig.start_controller()
    assert ssh(rig.sshd, f"scancel {job}").returncode == 0
    wait_for(lambda: "CANCELLED" in rig.run("sacct", "-j", job))


def test_another_shell_reads_the_command():
    with Sshd(shell="tcsh", env={"WORDS": 'a "b"'}) as sshd:
        assert ssh(sshd, "echo $?tcsh $WORDS").stdout == '1 a "b"\n'


def test_the_link_delays_cuts_hangs_and_refuses():
    text = "x" * 3_000_000
    with Sshd() as sshd, Link(sshd.port, delay=0.01) as link:
        assert ssh(sshd, "cat", link.port, text).stdout == text

        before = link.sent["down"]
        link.cut_after(100_000, "down")
        assert ssh(sshd, "cat", link.port, text).returncode == 255
        assert link.sent["down"] - before == 100_000

        link.refuse()
        assert "refused" in ssh(sshd, "true", link.port).stderr
        link.restore()

        link.hang()
        with socket.create_connection((sshd.host, link.port), timeout=0.3) as client:
            with pytest.raises(TimeoutError):
                client.recv(4)
            client.settimeout(120)
            link.restore()
            assert client.recv(1000).startswith(b"SSH-")
            link.cut()
            assert client.recv(1000) == b""
