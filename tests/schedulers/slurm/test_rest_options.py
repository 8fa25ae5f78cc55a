"""Through slurmrestd, a script's directives give the job that sbatch would, or are refused by name."""

import re
import subprocess

import pytest

from airflow_hpc_provider._core.schedulers.slurm.rest import options
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.rigs.slurm import NEEDS_REST, SlurmRig
from tests.rigs.waiting import wait_for

pytestmark = [NEEDS_REST, pytest.mark.xdist_group("rest")]
RUNNING = [
    "",
    "-J 007 -A science -q normal -p gpu --wckey=w --mail-type=end,TIME_LIMIT_80 --mail-user=me@example.org",
    "-N 2 --ntasks-per-node=3 -c 2 --mem=1G -t 1-2:03:04 --mail-type=ALL",
    "-n 5 --mem-per-cpu=100M --time=0:30 --no-requeue --nice=7",
    "-n 4 --ntasks-per-node=2 --tmp=0 --requeue --nice -k",
    "--mincpus=4",
    # With both nodes to choose from, it would get as many as are free.
    "-N 1-2 --ntasks-per-node=2 -x node1",
    "-N 2",
    "--ntasks-per-node=2 --time=20 --open-mode=append --signal=B:USR1@30",
    "--nodes=1-2 -n 1 --mem=2048K -s -L tool:2",
    "-c 3 --hint=nomultithread -x node1 -C fast",
    "-w node[1-2] --gres=gpu:1 --export=ALL,MINE=false",
    "-N1 -n2 --gpus-per-task=1 --cpus-per-gpu=2 --mem-per-gpu=1G",
    "-G 2 -n 2 -c 2 --ntasks-per-core=1 --threads-per-core=1",
    "--gpus-per-node=1 -N 2 --ntasks-per-socket=1 -n 2 --gres=none",
    "--exclusive --mem=0 --part=gpu",
    "--exclusive=user -D sub -o 'a b-%x.out' -e err -i /etc/passwd -J named",
    "-a 3 --export=NIL",
    "-p down\n#SBATCH -p batch # the last one counts\n#SBATCH --ignore-pbs\n#PBS -l nodes=9",
]
WAITING = [
    # A running job would have either limit, as the backfill or the main scheduler had started it.
    "-H -d singleton --kill-on-invalid-dep=yes -t 5 --time-min=2",
    "-b 2036-01-01T10:00 --deadline=2036-02-01 --reservation=later -t 5",
    "-p down -a 1-9:2%2 -t UNLIMITED -p endless --comment='for me' --kill-on-invalid-dep=no",
]
REPORT = """
exec >"$1/seen.txt"
SLURM_CONF={conf} {bin}/scontrol show job "$SLURM_JOB_ID"
env | grep -E '^(SLURM_|MINE|ODD_)' | sed 's/ /_/g'; echo "umask=$(umask) in=$PWD"
"""
LOGIN = "umask 027; export ODD_1=007 ODD_2=null ODD_3= ODD_4='a \"b\" \\ é' ODD_5=$'\\xff' ODD_6=1e3 ODD_7=TRUE"
# They differ from run to run, or tell how the job was sent.
OWN = re.compile(
    r"(Array)?JobId|\w*Time|LastSchedEval|Scheduler|AllocNode:Sid|Priority|Command|SubmitLine|StepMgr\w*|SLUID|OriginalSLUID|"
    r"SLURM_(\w*JOB_?ID|\w+_TIME|TASK_PID|RLIMIT_\w+|PRIO_PROCESS|\w*GPUS?_IDS|JOB_GPUS|JOB_SLUID)"
)


@pytest.fixture(scope="module")
def rig():
    config = ["Licenses=tool:9", "PartitionName=endless Nodes=ALL State=DOWN", "EnforcePartLimits=NO"]
    with SlurmRig(rest=True, config=config, wrapped=False) as rig:
        rig.run("scontrol", "update", "NodeName=node2", "AvailableFeatures=fast", "ActiveFeatures=fast")
        reservation = "ReservationName=later StartTime=2036-01-01 Duration=1-0 Nodes=ALL"
        rig.run("scontrol", "create", *reservation.split(), f"Users={rig.sshd.login}")
        yield rig


def facts(text, folder):
    text = re.sub(r"slurm-\d+(_\d+)?", "slurm-N", re.sub(r"node[12]\b", "node", text.replace(str(folder), "HERE")))
    found = dict(re.findall(r"(?<!\S)([^\s=]+)=(\S*)", text))
    if re.fullmatch("hpc-[0-9a-f]{16}", found.get("Comment", "")):
        del found["Comment"]
    return {key: value for key, value in found.items() if not OWN.fullmatch(key)}


def both_ways(rig, folder, lines):
    """Submits each with sbatch, and gives the ids, the folders, and the jobs that are to do the same."""
    for at, line in enumerate(lines):
        if rig.release == "22.05":
            line = line.replace(" --comment='for me'", "").replace("B:USR1", "USR1")
        script, plain, ours = folder / f"{at}.sh", folder / f"plain{at}", folder / f"ours{at}"
        script.write_text(f"#!/bin/bash\n#SBATCH {line}\n" + REPORT.format(conf=rig.env["SLURM_CONF"], bin=rig.bin))
        for each in (plain, ours):
            (each / "sub").mkdir(parents=True)
        typed = f"{LOGIN}; {rig.bin}/sbatch --parsable {script} {plain}"
        native_id = subprocess.check_output(["bash", "-c", typed], cwd=plain, env=rig.env, text=True).strip()
        yield native_id, plain, ours, {"script": script, "args": [str(ours)], "working_dir": ours}


def differences(lines, pairs):
    found = {}
    for line, (plain, ours) in zip(lines, pairs, strict=True):
        assert "NumCPUs" in plain
        if unlike := {key: (plain.get(key), ours.get(key)) for key in plain | ours if plain.get(key) != ours.get(key)}:
            found[line] = unlike
    return "\n".join(f"{line}: {unlike}" for line, unlike in found.items())


def test_a_job_runs_as_under_sbatch(rig, make_hook, tmp_path):
    made = list(both_ways(rig, tmp_path, RUNNING))
    hook = make_hook(SlurmHook, rig.connection(**QUICK, login_setup=LOGIN))
    result = hook.run_stage("s", [job for *_, job in made], FAST)
    assert result.success, result.error_message
    wait_for(lambda: not rig.live_jobs())
    pairs = [[facts((each / "seen.txt").read_text("latin-1"), each) for each in folders] for _, *folders, _ in made]
    assert not (found := differences(RUNNING, pairs)), found


def test_a_job_waits_as_under_sbatch(rig, make_hook, tmp_path):
    made = list(both_ways(rig, tmp_path, WAITING))
    hook = make_hook(SlurmHook, rig.connection(**QUICK))
    stage_id = hook.submit_stage("s", [job for *_, job in made], FAST)

    def shown(native_id, folder):
        text = rig.run("scontrol", "show", "job", native_id)
        # The reason is given at the scheduler's next pass.
        return facts(re.sub(r"Reason=(?!JobHeld)\S+", "", text).replace("EligibleTime=2036", "Begin=2036"), folder)

    jobs = hook.check_stage_status(stage_id).job_statuses
    pairs = [(shown(i, plain), shown(job.native_id, ours)) for (i, plain, ours, _), job in zip(made, jobs, strict=True)]
    rig.reset()
    assert not (found := differences(WAITING, pairs)), found
    assert {job.status for job in finish(hook, stage_id).job_statuses} == {"cancelled"}


def test_every_option_that_is_taken_is_compared():
    given = {key for line in RUNNING + WAITING for key in options.resolve(f"#SBATCH {line}".split("\n"), (), {})}
    # It needs a plugin that the test cluster lacks.
    assert set(options._VALUES) - given == {"ignore-pbs", "mcs-label"}


def test_the_logins_sbatch_variables_outrank_a_script_and_yield_to_resources(rig, make_hook):
    hook = make_hook(SlurmHook, rig.connection(**QUICK, login_setup="export SBATCH_PARTITION=gpu"))
    command = "#SBATCH -p down\necho $SLURM_JOB_PARTITION"
    result = hook.run_stage("s", [{"command": command}, {"command": command, "resources": {"queue": "batch"}}], FAST)
    assert [job.stdout for job in result.job_statuses] == ["gpu\n", "batch\n"]

    hook = make_hook(SlurmHook, rig.connection(**QUICK, login_setup="export SBATCH_NETWORK=x"))
    assert "--network, which SBATCH_NETWORK sets" in hook.run_stage("s", [{"command": "true"}], FAST).error_message


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ("#SBATCH --reboot", "--reboot cannot be sent"),
        ("#SBATCH -m cyclic", "-m cannot be sent"),
        ("#SBATCH -M other", "--clusters cannot be sent"),
        ("#SBATCH --no-such-option=1", "--no-such-option cannot be sent"),
        ("#SBATCH --hint=memory_bound", "--hint .* 'memory_bound'"),
        ("#SBATCH --mem=lots", "--mem .* 'lots'"),
        ("#SBATCH -w ./hosts", "--nodelist .* './hosts'"),
        ("#SBATCH -Hk", "--hold .* 'k'"),
        ("#SBATCH --mem=1G --mem-per-cpu=1G", "exclude each other"),
        ("#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n2", "'hetjob' cannot be sent"),
        ("#SBATCH -n1\n#PBS -l nodes=2", "would obey '#PBS -l nodes=2'"),
    ],
)
def test_the_rest_is_refused_by_name_before_anything_is_sent(rig, make_hook, lines, named):
    rig.proxy.reset()
    with pytest.raises(InvalidStage, match=named):
        make_hook(SlurmHook, rig.connection()).run_stage("s", [{"command": f"{lines}\ntrue"}])
    assert rig.proxy.calls == []
