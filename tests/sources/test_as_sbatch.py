"""Each script gives the same output under us as when its owner logs in at a terminal and types sbatch."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs import logins
from tests.rigs.waiting import wait_for

_, *PARTS = re.split(r"(?m)^=== (\w+)(.*)\n", Path(__file__).with_name("centres.txt").read_text())
SCRIPTS = {name: (words, text) for name, words, text in zip(PARTS[::3], PARTS[1::3], PARTS[2::3], strict=True)}
WITH_MODULES = [name for name, (_, text) in SCRIPTS.items() if re.search("module |ml |setup.env|env -0", text)]
BASHRC = """
case $- in *i*) ;; *) return ;; esac
export CONDA_EXE={conda} PATH=$PATH:{conda.parent.parent}/condabin
report() {{
    scontrol show job "$SLURM_JOB_ID" | grep -oE '\\b(JobName|TimeLimit|Partition|NumCPUs|NumTasks|MinMemory\\w+)=\\S*'
}}
export -f report
"""
PROFILE = """
. ~/.profile
PATH=${{PATH#*:}}:${{PATH%%:*}}  # the rig's wrappers are run by sh, which drops exported functions
export SCRATCH=~/scratch PROJECT='p "1"' SBATCH_ACCOUNT=physics
umask 027; ulimit -Ss 20000; ulimit -Sn 900
{modules}
module load compiler
. ~/.bashrc
"""


def written(folder):
    """A job may run on either node."""
    return {str(path.relative_to(folder)): path.read_text().replace("node2", "node1") for path in folder.rglob("*.txt")}


@pytest.mark.parametrize(("system", "names"), [("Lmod", list(SCRIPTS)), ("Environment Modules", WITH_MODULES)])
def test_scripts_behave_as_under_a_plain_sbatch(slurm, home, make_hook, tmp_path, system, names):
    (home / ".bash_profile").write_text(PROFILE.format(modules=logins.modules(system, home)))
    (home / ".bashrc").write_text((home / ".bashrc").read_text() + BASHRC.format(conda=logins.CONDA))
    logins.conda_environment(home / "analysis")
    typed, jobs = "", []
    for name in names:
        (words, text), script = SCRIPTS[name], tmp_path / f"{name}.sbatch"
        script.write_text(text)
        for folder in (tmp_path / "plain" / name, tmp_path / "ours" / name):
            (folder / "sub").mkdir(parents=True)
            (folder / "logs").mkdir()
            (folder / "params.lst").write_text("cold\nmild\nwarm\n")
            (folder / "setup.env").write_text("module load solver/1.0\n")
        typed += f"cd {tmp_path}/plain/{name} && sbatch {script}{words}\n"
        jobs.append({"name": name, "script": script, "args": shlex.split(words), "working_dir": folder})
    (tmp_path / "typed").write_text(typed)
    sshd = slurm.sshd
    ssh = ["ssh", "-tt", "-F", "none", "-i", sshd.key_file, "-o", f"UserKnownHostsFile={sshd.known_hosts}"]
    ssh += ["-p", str(sshd.port), sshd.host]
    subprocess.run(ssh, input=f". {tmp_path}/typed; exit\n".encode(), env={}, check=True)

    result = make_hook(SlurmHook, slurm.connection(**QUICK)).run_stage("as_is", jobs)
    wait_for(lambda: not slurm.live_jobs())

    assert result.success, result.error_message
    plain, ours = written(tmp_path / "plain"), written(tmp_path / "ours")
    for side in (plain, ours):
        # Only one of the logins had a terminal, which module also notes; and Lmod's table is in no fixed order.
        side["environment/seen.txt"] = re.sub(
            r"(?m)^(TERM|_ModuleTable\w+)=.*\n|_mlredir=.", "", side["environment/seen.txt"]
        )
    assert ours == plain
    assert {path.split("/")[0] for path, text in plain.items() if text} == set(names)
    assert not re.search("not found|No such file", str(plain))
    assert plain["sourced/seen.txt"] == "solved by 1.0\n"
    if "traps" in names:
        assert plain["traps/seen.txt"] == "USR1\nUSR2\nINT\nEXIT\n"
        assert plain["conda_hook/seen.txt"].endswith("analysis activated\n")
        streams = next(job for job in result.job_statuses if job.name == "streams")
        assert (streams.stdout, streams.stderr) == (plain["streams/out.txt"], "on\n")
