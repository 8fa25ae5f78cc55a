"""Draws a pipeline from a seed."""

import random
from dataclasses import replace

from tests.pipelines import flow, selection
from tests.pipelines.commands import ACTIONS, PRODUCTS, is_common
from tests.pipelines.pipeline import File, Input, Job, Pipeline, Run

_TIME = 1_100_000_000
SOURCES = {
    "small": File(b"small\n", 0o644, _TIME),
    "tool": File(b"#!/bin/sh\n", 0o750, _TIME + 1),
    "large": File(b"large\n" * 500, 0o600, _TIME + 2),
    "tree/1": File(b"reads\n", 0o640, _TIME + 3),
    "tree/deep/index": File(b"index\n", 0o644, _TIME + 4),
    "tree/empty": File(None),
    "heavy/1": File(b"heavy\n" * 500, 0o644, _TIME + 5),
    **{f"many/{n}": File(b"%d\n" % n, 0o644, _TIME + n) for n in range(1, 10)},
}
_FOLDERS = ("tree", "heavy", "many")
_BEHAVIOURS = {"completes": 18, "fails": 1, "writes nothing": 1, "is retried": 2, "is sliced": 2}
# Named like an output, a match of the glob, and an input.
_IN_FOLDER = {name: File(f"the user's {name}\n".encode(), 0o644, _TIME) for name in ("result.txt", "old.log", "in0")}


def generate(seed):
    dice = random.Random(seed)
    sharing, exact, modes, jobs = dice.choice([0, 0, 0.7]), dice.random() < 0.5, dice.random() < 0.4, []
    for number in range(dice.randint(2, 5)):
        job = _job(dice, f"j{number}", jobs, shares=dice.random() < sharing)
        inputs = (
            replace(each, mode=dice.choice([None, "copy", "copy", "link"]) if modes else None) for each in job.inputs
        )
        jobs.append(replace(job, inputs=tuple(inputs), exact=exact))
    reuses = dice.random() < 0.45
    # Cleanup leaves little to reuse.
    runs = [_without_races(Run(tuple(jobs), SOURCES, cleanup=dice.random() < (0.15 if reuses else 0.5)))]
    if reuses or dice.random() < 0.5:
        runs.append(_changed(dice, runs[0], reuses=reuses))
    is_crowded = dice.random() < 0.25
    in_target = {
        path: File(f"the user's {path}\n".encode())
        for job in jobs
        for path in (f"{job.name}/result{job.suffix}.txt", f"{job.name}/case{job.suffix}/notes")
        if is_crowded and dice.random() < 0.5
    }
    packed = dice.random() < 0.4
    way = dice.choice(["task", "deferred task"] if reuses else ["run_stage", "as_completed", "check_stage_status"])
    runs = _with_places(random.Random(f"places {seed}"), runs)
    paged = packed and dice.random() < 0.5
    runs = [replace(run, is_taken_from=dice.random() < 0.4 and not run.cleanup) for run in runs]
    pipeline = Pipeline(tuple(runs), packed, reuses, _IN_FOLDER, in_target, way, paged)
    return flow.varied(selection.varied(pipeline, seed), seed)


def _with_places(dice, runs):
    """Where the jobs work, and where their outputs go."""
    in_scratch, drawn = dice.choice([0, 0.5, 1]), {}
    for job in runs[0].jobs:
        drawn[job.name] = {
            "publishes": tuple(key for key in job.outputs if dice.random() < 0.5),
            "save_as": dice.choice([None, None, "{job} [{name}]", "всё/{job}/{path}"]),
            "scratch": not job.shares and dice.random() < in_scratch,
        }
    return [
        replace(run, jobs=tuple(replace(job, **drawn[job.name]) for job in run.jobs), unpublished=dice.random() < 0.3)
        for run in runs
    ]


def _job(dice, name, earlier, *, shares):
    outputs = ("text", *(key for key in PRODUCTS if key != "text" and dice.random() < 0.3))
    job = Job(
        name,
        # Most jobs in one folder are put in order, or nearly all such pipelines would be refused.
        after=tuple(each.name for each in earlier if shares and each.shares and dice.random() < 0.8),
        outputs=outputs,
        downloads=tuple(key for key in outputs if dice.random() < 0.5),
        behaviour=_behaviour(dice),
        shares=shares,
        suffix=f"_{name}" if shares and dice.random() < 0.5 else "",
        parts=dice.randint(1, 3),
    )
    return replace(job, inputs=tuple(_input(dice, job, at, earlier) for at in range(dice.randint(1, 3))))


def _behaviour(dice):
    return dice.choices(list(_BEHAVIOURS), list(_BEHAVIOURS.values()))[0]


def _input(dice, job, at, earlier):
    if earlier and dice.random() < 0.55:
        parent = dice.choice(earlier)
        source = dice.choice([key for key in (parent.outputs if is_common(parent) else PRODUCTS) if key != "log"])
        each = Input("", source, parent.name, member=PRODUCTS[source].member)
    else:
        source = dice.choice(["small", "tool", "large", "large", *_FOLDERS])
        each = Input("", source, member="1" if source in _FOLDERS else None)
    # In the user's folder, a folder that is put on another is merged with it.
    path = f"in{at}_{job.name}_{source}" if job.shares and (each.member or job.suffix) else f"in{at}"
    if not each.member and not job.shares and dice.random() < 0.15:
        # The glob of its outputs matches this, and must skip it.
        return replace(each, path=f"{path}.log")
    return replace(each, path=path, action=dice.choice(["read"] * 7 + list(ACTIONS)))


def _without_races(run):
    """Jobs that run together in one folder, with the same input at one path, have asked to share that file."""

    def is_shared(job, each):
        beside = (other for other in run.jobs if job.shares and other.shares and run.can_overlap(job, other))
        return any((i.path, i.source) == (each.path, each.source) for other in beside for i in other.inputs)

    def calm(job):
        return replace(job, inputs=tuple(replace(e, action="read") if is_shared(job, e) else e for e in job.inputs))

    return replace(run, jobs=tuple(map(calm, run.jobs)))


def _changed(dice, run, *, reuses):
    jobs, sources, purged = list(run.jobs), dict(run.sources), []
    for _ in range(dice.randint(1, 2)):
        change = dice.choice(["job", "job", "behaviour", "behaviour", "source", *["purge"] * 3 * reuses])
        # The last job has the most parents whose files it may miss.
        at = len(jobs) - 1 if change == "purge" else dice.randrange(len(jobs))
        job = jobs[at]
        if change == "job":
            jobs[at] = replace(job, salt="b", parts=dice.randint(1, 3))
        elif change == "behaviour":
            jobs[at] = replace(job, behaviour=dice.choice(["completes", "fails", "writes nothing"]))
        elif change == "source":
            for name in (f"{e.source}/1" if e.member else e.source for e in job.inputs if not e.parent):
                sources[name] = replace(SOURCES[name], content=SOURCES[name].content[::-1], time=_TIME + 100)
        else:
            purged += [(each.parent, each.source) for each in job.inputs if each.parent] or [(job.name, "text")]
            jobs[at] = replace(job, salt=dice.choice("abb"))
    owner = "second" if dice.random() < 0.15 else run.owner
    return Run(tuple(jobs), sources, owner, dice.random() < 0.3, tuple(purged))
