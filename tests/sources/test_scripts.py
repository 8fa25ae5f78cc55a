"""Existing scripts, on real Slurm, beside a plain sbatch of the same file."""

import codecs

import pytest

from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for

REPORT = """
scontrol show job "$SLURM_JOB_ID" | grep -oE '\\b(JobName|TimeLimit|Partition|NumCPUs|NumTasks|MinMemory\\w+)=\\S*'
"""
# Each leaves what it saw in files of its submit directory.
SCRIPTS = {
    "directives": "#!/bin/bash\n# a remark\n#SBATCH --job=mine -p gpu\n\n#SBATCH -t 1:30:00 --mem=2g  # why\n"
    "#SBATCH -c 3\n#SBATCH --gres=gpu:2\n#SBATCH -o seen.txt\necho ${#CUDA_VISIBLE_DEVICES}\n#SBATCH -c 5" + REPORT,
    "unnamed": "#!/bin/sh\n#SBATCH --output=%x.txt\n#SBATCH --export=NONE,WHO=me\necho $WHO $#" + REPORT,
    "pbs": "#!/bin/bash\n#PBS -l walltime=02:00:00\n#SBATCH -o seen.txt" + REPORT,
    "python": "#!/usr/bin/env python3\n#SBATCH -o seen.txt\nimport sys\nprint(sys.argv[1:], '{{ ds }} {% x %}')\n",
    "tcsh": "#!/usr/bin/tcsh -f\n#SBATCH -o seen.txt\nset words = (a b)\necho $#words\n",
    "steps": "#!/bin/bash\n#SBATCH -n 3\n#SBATCH -o seen.txt\nsrun printenv SLURM_PROCID | sort\n",
    "array": "#!/bin/bash\n#SBATCH --array=2-8:3%2\n#SBATCH -o part-%a.txt\necho $SLURM_ARRAY_TASK_ID\n",
    "streams": "#!/bin/bash\n#SBATCH -i /etc/passwd -o out.txt -e err.txt\nhead -1\nfalse\necho on >&2\n"
    '[ "$SLURM_SUBMIT_DIR" = "$PWD" ] && echo here\n',
    "chdir": "#!/bin/bash\n#SBATCH --chdir=sub -o seen.txt\necho ${PWD#$SLURM_SUBMIT_DIR}\n",
    "traps": '#!/bin/bash\n#SBATCH -o seen.txt\nfor s in USR1 USR2 INT; do trap "echo $s; got=1" $s; done\n'
    "trap 'echo EXIT' EXIT\n"
    "nap() { read -rt $1 <>fifo; }\n"
    # scancel may itself die of the signal, and bash would say so.
    "send() { got=; { scancel $1 -s $2 $SLURM_JOB_ID; } 2>/dev/null; until [ $got ]; do nap 0.1; done; nap 1; }\n"
    "mkfifo fifo\nsend --batch USR1\nsend --full USR2\nsend --batch INT\ntrue\n",
}


@pytest.fixture
def hook(slurm, make_hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_hook(SlurmHook, slurm.connection(**QUICK))


def written(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.txt")}


def test_a_script_behaves_as_under_a_plain_sbatch(slurm, hook, tmp_path):
    for name, text in SCRIPTS.items():
        (tmp_path / f"{name}.sbatch").write_text(text)
        for side in ("plain", "ours"):
            (tmp_path / side / name / "sub").mkdir(parents=True)
        slurm.run("sh", "-c", 'cd "$0" && sbatch "$1"', tmp_path / "plain" / name, tmp_path / f"{name}.sbatch")

    jobs = [{"name": n, "script": f"{n}.sbatch", "working_dir": tmp_path / "ours" / n} for n in SCRIPTS]
    result = hook.run_stage("as_is", jobs)
    wait_for(lambda: not slurm.live_jobs())

    assert result.success, result.error_message
    plain = written(tmp_path / "plain")
    assert written(tmp_path / "ours") == plain
    assert len(plain) == len(SCRIPTS) + 3
    assert plain["traps/seen.txt"] == "USR1\nUSR2\nINT\nEXIT\n"
    streams = next(job for job in result.job_statuses if job.name == "streams")
    assert (streams.stdout, streams.stderr) == (plain["streams/out.txt"], "on\n")


def test_resources_override_directives_however_those_ask(hook):
    head = "#!/bin/bash\n#SBATCH -p gpu -t 10 -c 2 --mem-per-cpu=1G --gpus=3\n#SBATCH -n4\necho $CUDA_VISIBLE_DEVICES"
    resources = {"queue": "batch", "walltime": "2h", "cpus": 3, "memory": "5GB", "gpus": 1, "tasks_per_node": 2}

    result = hook.run_stage("over", [{"command": head + REPORT, "resources": resources}])

    assert result.success, result.error_message
    expected = "0 JobName=job_0 TimeLimit=02:00:00 Partition=batch NumCPUs=6 NumTasks=2 MinMemoryNode=5G"
    assert result.job_statuses[0].stdout.split() == expected.split()


def test_however_a_script_was_saved_it_gives_the_same_result(hook, tmp_path):
    text = '#!/bin/bash\n#SBATCH -c 2\n# café\necho "[$SLURM_CPUS_PER_TASK, \\\n\\"é\\"]" > "$HPC_OBJECTIVES"\n'
    saved = {
        "clean": text.encode(),
        "crlf": text.replace("\n", "\r\n").encode(),
        "cr": text.replace("\n", "\r").encode(),
        "bom": codecs.BOM_UTF8 + text.encode(),
        "utf16": text.replace("\n", "\r\n").encode("utf-16"),
        "windows": text.encode("cp1252"),
        "unended": text.rstrip().encode(),
        "headless": text.partition("\n")[2].encode(),
        "blank first": b"\n" + text.encode(),
    }
    (tmp_path / "jobs").mkdir()
    for name, data in saved.items():
        (tmp_path / "jobs" / f"{name}.sh").write_bytes(data)

    result = hook.run_stage("saved", [{"script": "jobs/*.sh"}])

    assert {job.name: job.objectives for job in result.job_statuses} == {name: [2, "é"] for name in saved}
    assert {path.stem: path.read_bytes() for path in (tmp_path / "jobs").iterdir()} == saved


def test_remote_scripts_run_in_place_and_are_not_edited(slurm, hook):
    campaign = slurm.sshd.home / "my campaign"
    text = b"#!/bin/bash\r\n#SBATCH -o log\r\ncat datum > $HPC_OBJECTIVES\r\n"
    for number in (1, 2):
        (campaign / f"case{number}").mkdir(parents=True)
        (campaign / f"case{number}/run.sh").write_bytes(text)
        (campaign / f"case{number}/datum").write_text(str(number))

    result = hook.run_stage("there", [{"remote_script": "~/my campaign/*/run.sh", "working_dir": "."}])

    assert {job.name: job.objectives for job in result.job_statuses} == {"case1_run.sh": 1, "case2_run.sh": 2}
    assert sorted(path.name for path in (campaign / "case1").iterdir()) == ["datum", "log", "run.sh"]
    assert (campaign / "case1/run.sh").read_bytes() == text


def test_a_scripts_own_array_is_one_job_that_needs_every_element(hook):
    head = "#!/bin/bash\n#SBATCH --array=0-2\n"
    whole = head + 'echo $((SLURM_ARRAY_TASK_ID * 10)) > "$HPC_OBJECTIVES"; echo x > "$SLURM_ARRAY_TASK_ID.dat"'
    holed = head + '[ "$SLURM_ARRAY_TASK_ID" != 1 ] || { echo diverged >&2; exit 7; }'

    good, bad = hook.run_stage("arrays", [{"command": whole, "outputs": "*.dat"}, {"command": holed}]).job_statuses

    assert (good.status, good.objectives) == ("completed", {"0": 0, "1": 10, "2": 20})
    assert sorted(good.outputs) == ["0.dat", "1.dat", "2.dat"]
    assert (bad.reason, bad.return_code, bad.stderr) == ("exit_code", 7, "diverged\n")


@pytest.mark.parametrize(
    ("job", "content", "message"),
    [
        ({"script": "none/*.sh"}, b"", "No file matches the script"),
        ({"remote_script": "none.sh"}, b"", "No file on the cluster matches"),
        ({"script": "job.sh"}, b" \r\n", "is empty"),
        ({"script": "job.sh"}, b"\x7fELF\0\0", "is not text"),
        ({"script": "job.sh"}, b"#!/bin/sh\n#SBATCH -W\ntrue", "--wait cannot be used"),
    ],
)
def test_a_script_that_cannot_run_is_refused_before_anything_is_submitted(slurm, hook, tmp_path, job, content, message):
    (tmp_path / "job.sh").write_bytes(content)
    with pytest.raises(InvalidStage, match=message):
        hook.run_stage("refused", [{"command": "true"}, job])
    assert not slurm.faults.calls("sbatch")
