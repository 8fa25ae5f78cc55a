"""Finds duplicate runs and wrong verdicts in the lines that the payloads wrote, trusting nothing of ours."""

from collections import defaultdict
from dataclasses import dataclass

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


def duplicates(name, runs, clears):
    """A job may start again only after a run that failed, or once for each clear, and never beside itself."""
    stages = defaultdict(list)
    for run in runs:
        before = stages[run.stage]
        if not run.alone:
            yield f"{name}: run {run.id} started beside another"
        elif before and not before[-1].code:
            yield f"{name}: run {run.id} repeated run {before[-1].id}, which had not failed"
        elif not before and len(stages) > clears + 1:
            yield f"{name}: run {run.id} started afresh with no clear"
        before.append(run)


def too_early(name, runs, parents_runs):
    """A job may start only after a run of its parent has succeeded in the same stage."""
    for run in runs:
        if not any(each.code == 0 and each.stage == run.stage and each.id < run.id for each in parents_runs):
            yield f"{name}: run {run.id} started before its parent had completed"


def wrong_verdict(status, runs, *, doomed_parent=False):
    """Why a job's `JobStatus` is not that of its last run, if it is not."""
    if doomed_parent:
        return None if status["reason"] == "upstream_failed" else f"{status['name']}: reported as {status['reason']}"
    last = runs[-1] if runs else None
    truth = last and ("completed" if last.code == 0 else "failed", last.code, last.id if last.code == 0 else None)
    said = status["status"], status["return_code"], status["objectives"] if status["status"] == "completed" else None
    return None if said == truth else f"{status['name']}: reported as {said}, but its last run was {last}"


def wrong_file(path, line):
    """A delivered file names the last run of each job in the line that leads to it, and then its own."""
    found, truth = path.read_text().split() if path.exists() else None, [str(runs[-1].id) for runs in line]
    return [] if found == truth else [f"{path.name}: its file has {found}, not {truth}"]
