"""Existing scripts, on real Slurm."""

import codecs
import re

import pytest

from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK

REPORT = """
scontrol show job "$SLURM_JOB_ID" | grep -oE '\\b(JobName|TimeLimit|Partition|NumCPUs|NumTasks|MinMemory\\w+)=\\S*'
"""


@pytest.fixture
def hook(slurm, make_hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_hook(SlurmHook, slurm.connection(**QUICK))


def test_the_folders_of_a_scripts_logs_are_made(slurm, hook):
    cases = {
        "--output=logs/%j.out": ({}, "logs/*.out"),
        "-o 'my logs/é/o' -eerr/%x/%u/%j -J run": ({}, f"err/run/{slurm.sshd.login}/*"),
        "-o unused/o": ({"output": "given/o"}, "given/o"),
    }
    jobs = [
        {"command": f"#SBATCH {line}\necho out; echo err >&2", "resources": {"options": options}, "outputs": log}
        for line, (options, log) in cases.items()
    ]
    jobs.append({"command": "#SBATCH --chdir=sub --output logs/o\necho out", "outputs": "logs/o"})

    result = hook.run_stage("logs", jobs)

    assert result.success, result.error_message
    assert list(result.artifacts.values()) == ["out\nerr\n", "err\n", "out\nerr\n", "out\n"]


def test_env_setup_and_cpus_reach_a_step_where_the_site_exports_nothing(slurm, home, hook, tmp_path):
    (home / ".bash_profile").write_text(". ~/.profile; export SBATCH_EXPORT=NONE LOGIN=leaked")
    srun = f"PATH={slurm.env['PATH']} srun"
    step = srun + " sh -c 'echo $V $W $SLURM_CPUS_PER_TASK $LOGIN'"
    (tmp_path / "step.sh").write_text(f"#!/bin/bash\n{step}")
    given = {"env": {"V": "seen"}, "setup": "export W=too", "resources": {"cpus": 2, "tasks_per_node": 1}}
    # A step that was given its CPUs takes only those, and not both tasks' share. On 20.11 every step has all.
    taken = "4\n" if slurm.release == "20.11" else "2\n"
    shape = srun + " -n 1 sh -c 'scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID' | grep -oP ' CPUs=\\K\\d+'"
    wide = {"cpus": 2, "tasks_per_node": 2}

    result = hook.run_stage(
        "steps", [{**given, "command": step}, {**given, "script": "step.sh"}, {"command": shape, "resources": wide}]
    )

    assert [job.stdout for job in result.job_statuses] == ["seen too 2\n"] * 2 + [taken], result.error_message


def test_a_remote_script_takes_arguments(home, hook):
    (home / "run.sh").write_text('printf "[%s]" "$@"')
    result = hook.run_stage("args", [{"remote_script": "run.sh", "args": [1, "", "a\nb", home]}])
    assert result.job_statuses[0].stdout == f"[1][][a\nb][{home}]"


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

    ran = {job.name: job.objectives or job.reason for job in result.job_statuses}
    # A script's bytes reach the shell as they are, so that one writes objectives which are not UTF-8.
    assert ran == {name: [2, "é"] for name in saved} | {"windows": "bad_output"}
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
    head = "#!/bin/bash\n#SBATCH --array=0-2%1\n"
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


@pytest.mark.parametrize(
    ("line", "said"), [("#SBATCH\xa0-c 1", "Line 2 .*no-break space"), ("#SBATCH c 1", "directive")]
)
def test_a_directive_that_slurm_cannot_read_is_refused_at_once(slurm, hook, tmp_path, line, said):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{line}\ntrue\n")
    try:
        message = hook.run_stage("pasted", [{"script": "job.sh"}]).error_message
    except InvalidStage as refusal:
        message = str(refusal)
    assert re.search(said, message)
    assert len(slurm.faults.calls("sbatch")) <= 1
