"""Finds duplicate runs and wrong verdicts in the lines that the payloads wrote, trusting nothing of ours."""

import pickle
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

# One line as a run starts and one as it ends. A run's id is its time. The stage's folder is what changes with a clear.
PAYLOAD = """\
run=$(date +%s%6N) stage=${{PWD%/jobs/*}} own=$PWD alone=1
cd {folder}; exec 7>>"lock.$HPC_JOB_NAME"
flock -n 7 || alone=0
echo "start $run $alone $stage" >>"runs/$HPC_JOB_NAME"
{work}
echo "$run" >"$HPC_OBJECTIVES"
{{ [ ! -e "$own/taken" ] || cat "$own/taken"; echo "$run"; }} >"$own/value"
echo "end $run $code" >>"runs/$HPC_JOB_NAME"
exit "$code"
"""

# The same as a function, whose value only a pickle keeps whole.
FUNCTION = """\
def pickled(script):
    import fractions, os, pathlib, subprocess
    subprocess.run(["bash", "-c", script], env=os.environ | {"HPC_OBJECTIVES": os.devnull}, check=True)
    return fractions.Fraction(int(pathlib.Path("value").read_text().split()[-1]))
"""


@dataclass
class Run:
    id: int
    alone: bool
    stage: str
    code: int | None = None


def parse_runs(text):
    runs = []
    for line in text.splitlines():
        kind, number, value, *stage = line.split(" ", 3)
        if kind == "start":
            runs.append(Run(int(number), value == "1", stage[0]))
        else:
            next(run for run in reversed(runs) if run.id == int(number)).code = int(value)
    return runs


def duplicates(name, runs, clears, stopped=()):
    """A job may start again only after a run that failed or that a user has `stopped`, or once for each clear."""
    stages = defaultdict(list)
    for run in runs:
        before = stages[run.stage]
        if not run.alone:
            yield f"{name}: run {run.id} started beside another"
        elif before and not before[-1].code and before[-1].id not in stopped:
            yield f"{name}: run {run.id} repeated run {before[-1].id}, which had not failed"
        elif not before and len(stages) > clears + 1:
            yield f"{name}: run {run.id} started afresh with no clear"
        before.append(run)


def too_early(name, runs, parents_runs):
    """A job may start only after a run of its parent has succeeded in the same stage."""
    for run in runs:
        if not any(each.code == 0 and each.stage == run.stage and each.id < run.id for each in parents_runs):
            yield f"{name}: run {run.id} started before its parent had completed"


def wrong_verdict(status, runs, *, doomed_parent=False, pruned=False):
    """Why a job's `JobStatus` is not that of its last run, if it is not."""
    if doomed_parent:
        return None if status["reason"] == "upstream_failed" else f"{status['name']}: reported as {status['reason']}"
    last = runs[-1] if runs else None
    truth = last and ("completed" if last.code == 0 else "failed", last.code, last.id if last.code == 0 else None)
    said = status["status"], status["return_code"], _value(status) if status["status"] == "completed" else None
    if pruned:
        truth, said = last and ("pruned", {"run": last.id}), (status["reason"], status["objectives"])
    return None if said == truth else f"{status['name']}: reported as {said}, but its last run was {last}"


def _value(status):
    value = status["objectives"]
    return pickle.loads(Path(value["location"]).read_bytes()) if isinstance(value, dict) else value


def wrong_file(path, line):
    """A delivered file names the last run of each job whose file went into it, and then its own."""
    found, truth = path.read_text().split() if path.exists() else None, [str(runs[-1].id) for runs in line]
    return [] if found == truth else [f"{path.name}: its file has {found}, not {truth}"]
