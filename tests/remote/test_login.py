"""A job has what its owner's login gives, whatever the shell and however its profile behaves."""

import contextlib
import re
import subprocess
import sys

import pytest

from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.conftest import QUICK
from tests.rigs import logins
from tests.standins.unischeduler import UniSchedulerStandIn

FAST = {"poll_interval": 0.2}
SOURCING = {"command": "#!/bin/bash\n. ./site.env\nsolve", "inputs": {"text": "module load solver", "path": "site.env"}}
SET = "export SITE='a \"b\" é'\n"
NOISE = "echo 'Submitted local job 1'; ls /no-such-file\n"


def seen(hook, command='echo "$SITE"'):
    result = hook.run_stage("s", [{"command": command}], FAST)
    assert result.success, result.error_message
    return result.job_statuses[0].stdout


@pytest.mark.parametrize(
    ("shell", "files"),
    [
        ("tcsh", {".login": NOISE + "set reply = $<\nsetenv SITE 'a \"b\" é'\n"}),
        ("zsh", {".zprofile": NOISE, ".zshrc": SET}),
        ("fish", {".config/fish/config.fish": NOISE + "status is-login; and set -x SITE 'a \"b\" é'\n"}),
        ("dash", {".profile": NOISE + SET}),
        ("bash", {".profile": "exec zsh -l", ".zprofile": SET}),
        ("bash", {".profile": SET + "tty -s || exit 1"}),
        ("bash", {".profile": SET + "[[ $- != *i* ]] || sleep 1000"}),
        ("bash", {".profile": "read -p 'Go on? '; sleep 1000 &\nset -euC; exec >/dev/null; cd /\n" + SET}),
        ("bash", {".profile": SET + "cd() { echo moved; }; mv() { false; }; export -f cd mv"}),
    ],
    ids=["tcsh", "zsh", "fish", "dash", "execs", "exits", "hangs", "meddles", "shadows"],
)
def test_any_profile_is_read(make_hook, shell, files):
    with Sshd(shell=shell) as sshd:
        for name, text in files.items():
            (sshd.home / name).parent.mkdir(parents=True, exist_ok=True)
            (sshd.home / name).write_text(text)
        assert seen(make_hook(LocalHook, sshd.connection("local", command_timeout=15, **QUICK))) == 'a "b" é\n'
        assert not (sshd.home / ".bash_history").exists()


def test_a_profile_that_never_ends_is_reported_and_can_be_left_out(make_hook, caplog):
    with Sshd() as sshd:
        (sshd.home / ".profile").write_text("echo >> ~/read; sleep 1000")
        assert seen(make_hook(LocalHook, sshd.connection("local", login_shell=False, **QUICK)), "echo ran") == "ran\n"
        assert not (sshd.home / "read").exists()
        assert seen(make_hook(LocalHook, sshd.connection("local", command_timeout=6, **QUICK)), "echo ran") == "ran\n"
        assert "set login_shell to false" in caplog.text


def test_slurm_and_modules_that_only_the_profile_offers_are_found_by_one_reading(slurm, make_hook):
    extras = {"SLURM_CONF": slurm.env["SLURM_CONF"], "PATH": slurm.env["PATH"]}
    with Sshd() as sshd:
        profile = "".join(f"export {name}={value}\n" for name, value in extras.items())
        (sshd.home / ".bash_profile").write_text(f"{profile}{logins.modules('Lmod', sshd.home)}echo >> ~/read\n")
        hook = make_hook(SlurmHook, sshd.connection("slurm", login_setup="module load compiler", **QUICK))

        result = hook.run_stage("s", [SOURCING, {"command": "sleep 2; echo $COMPILER"}], FAST)

        assert [job.stdout for job in result.job_statuses] == ["solved by 2.0\n", "cc\n"], result.error_message
        assert len(slurm.faults.calls("squeue")) > 1
        assert (sshd.home / "read").read_text() == "\n"


def test_unischeduler_is_found_by_the_profile_and_its_log_folders_are_made(make_hook):
    with UniSchedulerStandIn() as cluster, Sshd() as sshd:
        (sshd.home / ".bash_profile").write_text(f"{cluster.login_setup}\n{logins.modules('Lmod', sshd.home)}")
        job = {**SOURCING, "command": "#JSUB -o logs/%J.out\n" + SOURCING["command"], "outputs": "logs/*"}
        result = make_hook(UniSchedulerHook, sshd.connection("unischeduler", **QUICK)).run_stage("s", [job], FAST)
        assert result.success, result.error_message
        assert "solved by 2.0" in str(result.artifacts)


@pytest.fixture
def here(make_hook, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return make_hook(LocalHook, {"conn_type": "local", "extra": QUICK})


def test_on_airflows_machine_the_profile_is_read_and_airflows_python_stays_first(here, tmp_path, monkeypatch):
    for folder in ("airflow", "login"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "python3").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", f"{tmp_path}/airflow:/usr/bin:/bin")
    monkeypatch.setenv("SHELL", "/usr/sbin/nologin")
    (tmp_path / ".profile").write_text(logins.modules("Environment Modules", tmp_path) + "PATH=~/login:$PATH")
    assert here.run_stage("s", [SOURCING], FAST).job_statuses[0].stdout == "solved by 2.0\n"
    assert seen(here, "type -P python3") == f"{tmp_path}/airflow/python3\n"


def test_a_script_that_looks_for_conda_finds_none_where_there_is_none(here, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    (tmp_path / "look.sh").write_text("command -v conda || echo none")
    assert here.run_stage("s", [{"script": "look.sh"}], FAST).job_statuses[0].stdout == "none\n"


def test_every_variable_that_bash_or_the_wrapper_knows_arrives_or_is_refused(here, tmp_path):
    known = subprocess.check_output(["bash", "--norc", "-ic", "f() { compgen -v; }; true | f"], env={}, text=True)
    env = {}
    scripts = (remote_file("payload.sh") + remote_file("provisions.sh")).decode()
    for name in {*known.split(), "OLDPWD", "REPLY", *re.findall(r"hpc_\w+", scripts)}:
        with contextlib.suppress(InvalidStage):
            env |= job_specs([{"command": "true", "env": {name: "7"}}])[0].env
    del env["PATH"]
    show = "".join(f'echo {name} "${name}" $(printenv {name})\n' for name in env)
    (tmp_path / "show.sh").write_text("#!/bin/bash\n" + show)
    given = {"env": env, "setup": "true"}

    result = here.run_stage("s", [{**given, "command": show}, {**given, "script": "show.sh"}], FAST)

    assert {"HOSTNAME", "TERM", "hpc_name"} < env.keys()
    for job in result.job_statuses:
        assert job.stdout.splitlines() == [f"{name} 7 7" for name in env], job.stderr
