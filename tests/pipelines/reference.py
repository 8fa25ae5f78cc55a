"""What a run should give: each job in order, in a folder of its own, on private copies of its inputs."""

import fnmatch
import json
from dataclasses import dataclass, field

from tests.pipelines import commands, selection, trees, user
from tests.pipelines.pipeline import LIMITS, RETRIED, SLICED, File


@dataclass
class Expected:
    #: None if it completes.
    reason: str | None
    attempts: int = 0
    objectives: str | None = None
    #: What it wrote, for each product that it lists.
    outputs: dict[str, dict[str, File]] = field(default_factory=dict)
    #: The inputs that the product may give as links.
    linkable: list = field(default_factory=list)
    #: All that is in its folder at its end.
    left: dict[str, File] = field(default_factory=dict)


def expect(run, folder, failed=()):
    """No job gathers from those that have `failed`, as one may for writing to a link. That is judged apart."""
    folder.mkdir()
    expected = {}
    for job in run.jobs:
        if any(expected[parent].reason for parent in job.required_parents):
            expected[job.name] = Expected("upstream_failed")
        else:
            expected[job.name] = _run(job, _inputs(job, run, expected, failed), folder / job.name)
    return expected


def _inputs(job, run, expected, failed):
    inputs = {}
    for each in job.inputs:
        if each.gathered == 0 and (expected[each.parent].reason or each.parent in failed):
            continue
        files = expected[each.parent].left if each.parent else run.sources
        source = commands.path_of(run.job(each.parent), each.source) if each.parent else each.source
        chosen = selection.chosen(each, source, trees.within(files, source))
        inputs[each] = {each.path + name.removeprefix(source): file for name, file in chosen.items()}
    return inputs


def _run(job, inputs, folder):
    folder.mkdir()
    work, objectives = folder / "work", folder / "objectives"
    trees.write(work, {name: file for files in inputs.values() for name, file in files.items()})
    user.own(folder)
    before, attempts, code = _stamps(work), 0, RETRIED
    while code in (RETRIED, SLICED):
        attempts += 1
        env = {"HPC_JOB_NAME": job.name, "HPC_ATTEMPT": attempts, "HPC_OBJECTIVES": objectives, "TRACE": "/dev/null"}
        code = user.shell_run(commands.command(job), work, **env)
    assert not code or job.behaviour == "fails", f"{job} exits with {code} in the reference"
    left, after = trees.read(work), _stamps(work)
    written = {name: file for name, file in left.items() if before.get(name) != after[name]}
    outputs = {
        key: {name: file for name, file in written.items() if fnmatch.fnmatch(name, commands.GLOB)}
        if key == "log"
        else trees.within(written, commands.path_of(job, key))
        for key in job.outputs
    }
    return Expected(
        "exit_code" if code else None if all(outputs.values()) else "missing_output",
        attempts,
        json.loads(objectives.read_text()) if objectives.exists() else None,
        outputs,
        [each for each, files in inputs.items() if _is_linkable(each, files)],
        left,
    )


def _stamps(folder):
    statuses = {name: (folder / name).stat() for name in trees.read(folder)}
    return {name: (each.st_ino, each.st_size, each.st_ctime_ns) for name, each in statuses.items()}


def _is_linkable(each, files):
    size = sum(len(file.content or b"") for file in files.values())
    return each.mode == "link" or (
        not each.mode and (size >= LIMITS["LINK_FROM"] or len(files) >= LIMITS["FILES_FROM"])
    )
