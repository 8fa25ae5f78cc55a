"""Says in what a run differs from the reference. Each fault is a line that begins with its kind."""

import itertools
from collections import Counter
from pathlib import Path

from tests.pipelines import commands, trees

_WRITING = {"overwrite", "append", "force", "edit", "symlink", "hardlink", "delete inside"}


def of_jobs(run, expected, outcome, *, may_be_reused, is_contested):
    """`is_contested` means that it delivers to where another has delivered."""
    if outcome.error and not is_contested and not _is_true_refusal(run, outcome):
        yield f"false refusal: {outcome.error}"
    if not outcome.error and outcome.jobs.keys() != expected.keys():
        yield f"missing result: there is one only for {list(outcome.jobs)}"
    for name, got in outcome.jobs.items():
        job, wanted = run.job(name), expected[name]
        if outcome.starts[name] > wanted.attempts:
            yield f"repeated job: {name} started {outcome.starts[name]} times, not {wanted.attempts}"
        if got.status != "completed":
            if got.reason != wanted.reason and not _is_true_failure(job, run, expected, outcome, is_contested):
                yield f"false failure: {name} is {got.reason}, not {wanted.reason}: {got.message}; {got.stderr}"
        elif wanted.reason:
            yield f"false success: {name} has completed, with {got.outputs}, but should be {wanted.reason}"
        else:
            if not outcome.starts[name] and not may_be_reused:
                yield f"false success: {name} has completed without running"
            yield from _of_values(name, wanted, got)
            yield from _of_temporary(job, run, outcome)


def of_answers(outcome):
    """All that was said of a job that had ended, and every count, is what the result says."""
    if outcome.error:
        return
    fields = {"status", "reason", "return_code", "objectives"}
    for job in outcome.told:
        if (early := job.model_dump(include=fields)) != (final := outcome.jobs[job.name].model_dump(include=fields)):
            yield f"two answers: {job.name} was\n      {early}\n  and is {final}"
    counted = Counter(job.status for job in outcome.jobs.values())
    for where, counts in outcome.counts.items():
        if Counter(counts) != counted:
            yield f"two counts: {where} has {counts}, and the jobs are {dict(counted)}"


def of_later_stage(expected, outcome):
    if isinstance(outcome.handed_on, str):
        yield f"false refusal of the later stage: {outcome.handed_on}"
    elif outcome.handed_on is not None:
        completed = [name for name, job in outcome.jobs.items() if job.status == "completed"]
        wanted = {
            f"{name}/{path}": f
            for name in completed
            for some in expected[name].outputs.values()
            for path, f in some.items()
        }
        for path in sorted(wanted.keys() | outcome.handed_on.keys()):
            if (got := outcome.handed_on.get(path)) != wanted.get(path):
                yield f"wrong input: the later stage got {path} as {got}, not {wanted.get(path)}"


def _of_values(name, wanted, got):
    if got.objectives != wanted.objectives:
        yield f"wrong value: {name} gave\n      {got.objectives}\n  not {wanted.objectives}"
        return
    files = {path: f.content for some in wanted.outputs.values() for path, f in some.items() if f.content is not None}
    if got.outputs.keys() != files.keys():
        yield f"wrong outputs: {name} lists {sorted(got.outputs)}, not {sorted(files)}"
    if got.files.keys() != files.keys():
        yield f"wrong outputs: {name} has the files {sorted(got.files)}, not {sorted(files)}"
    for path, each in got.files.items():
        place = each["location"] and Path(each["location"])
        if place and (not place.exists() or place.read_bytes() != files.get(path)):
            yield f"lost output: {name}'s files say that {path} is at {place}"
    for path in sorted(got.outputs.keys() & files.keys()):
        if isinstance(value := got.outputs[path], str):
            content = value.encode()
        elif (place := Path(value["location"])).exists():
            content = place.read_bytes()
        else:
            yield f"lost output: {name}'s {path} is not at {place}"
            continue
        if content != files[path]:
            yield f"changed output: {name}'s {path} is {content[:60]}, not {files[path][:60]}"


def _of_temporary(job, run, outcome):
    folder = outcome.jobs[job.name].work_dir
    is_spent = all(outcome.jobs[each.name].status == "completed" for each in run.jobs if job.name in each.parents)
    # A target that a job has forced its way into is no longer what its maker wrote.
    is_forced = any(each.action == "force" and each.parent == job.name for other in run.jobs for each in other.inputs)
    for key in job.temporary if outcome.starts[job.name] and not outcome.error and not is_forced else ():
        if (bool(folder) and Path(folder, commands.path_of(job, key)).exists()) == is_spent:
            yield f"temporary output: {job.name}'s {key} is {'still there' if is_spent else 'gone too soon'}"


def _is_true_refusal(run, outcome):
    """Jobs that can run together would put different inputs, or the same output, at one path."""

    def clash(one, other):
        outputs = [{commands.GLOB if k == "log" else commands.path_of(j, k) for k in j.outputs} for j in (one, other)]
        inputs = itertools.product(one.inputs, other.inputs)
        return outputs[0] & outputs[1] or any(
            a.path == b.path and (a.source, a.parent, a.mode) != (b.source, b.parent, b.mode) for a, b in inputs
        )

    pairs = itertools.combinations([job for job in run.jobs if job.shares], 2)
    named = [pair for pair in pairs if all(repr(job.name) in outcome.error for job in pair)]
    return not outcome.starts and any(run.can_overlap(*pair) and clash(*pair) for pair in named)


def _is_true_failure(job, run, expected, outcome, is_contested):
    got, links = outcome.jobs[job.name], expected[job.name].linkable
    if got.reason == "upstream_failed":
        return any(outcome.jobs[parent].status != "completed" for parent in job.required_parents)
    if got.reason == "exit_code" and "link" in f"{got.message}":
        return any(each.action in _WRITING and each.path in got.message for each in links)
    if got.reason == "changed_input":
        # Only a job that lifts the protection can change a link's target.
        forced = {(e.parent, e.source) for j in run.jobs for e in expected[j.name].linkable if e.action == "force"}
        return any((each.parent, each.source) in forced for each in links)
    return is_contested and bool(job.downloads or job.publishes) and "overwrite" in f"{got.message}"


def of_users_files(pipeline, run, site):
    if (sources := trees.read(site.sources)) != run.sources:
        yield f"changed source: {sorted(name for name in run.sources if sources.get(name) != run.sources[name])}"
    # A job's own command may overwrite what it likes.
    sharers = [job for each in pipeline.runs for job in each.jobs if job.shares]
    written = {commands.path_of(job, "text") for job in sharers if job.behaviour != "writes nothing"}
    present = trees.read(site.shared)
    for name, file in pipeline.in_folder.items():
        if name not in written and not is_kept(name, file, present):
            yield f"lost file: the user's {name} in working_dir"


def is_kept(name, file, present):
    """Under its name, or as a numbered backup."""
    return any(each.content == file.content for path, each in present.items() if path.partition(".~")[0] == name)
