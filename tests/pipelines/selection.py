"""Globs and `exclude` on the user's folders, and what a site does to the input cache."""

import random
import re
import shutil
from dataclasses import replace

from tests.pipelines.pipeline import EXCLUDED, GLOBS, File


def varied(pipeline, seed):
    """Names some of the user's folders in another way, and troubles the cache between the runs."""
    dice, ways = random.Random(f"selection {seed}"), {}

    def vary(each):
        if each.parent or not each.member:
            return each
        # Jobs that have the same input at one path must go on having the same.
        if (key := (each.path, each.source)) not in ways:
            ways[key] = {
                "glob": dice.choice([None, None, *GLOBS]),
                "exclude": tuple(dice.sample(list(EXCLUDED), dice.choice([0, 1, 2]))),
                "remote": dice.random() < 0.25,
            }
        return replace(each, **ways[key], **({"mode": "copy"} if ways[key]["remote"] else {}))

    def again(run):
        jobs = tuple(replace(job, inputs=tuple(map(vary, job.inputs))) for job in run.jobs)
        trouble = dice.choice(["nothing", "nothing", "purges half", "cuts half short", "removes it"])
        return replace(run, jobs=jobs, to_the_cache=trouble)

    return replace(pipeline, runs=tuple(map(again, pipeline.runs)), cache_days=dice.choice([7, 7, 7, 0]))


def declared(each, folder):
    path = str(folder / each.source / (each.glob or ""))
    return {"remote" if each.remote else "source": path, "exclude": list(each.exclude)}


def chosen(each, source, files):
    """Those of a folder's files that the input has."""
    if not each.glob and not each.exclude:
        return files
    named = {name: f for name, f in files.items() if re.fullmatch(f"{source}/({GLOBS[each.glob or '*']})", name)}
    kept = {n: f for n, f in named.items() if not any(re.fullmatch(f"{source}/{EXCLUDED[e]}", n) for e in each.exclude)}
    # A folder that is named stays, though all in it is left out.
    if (
        f"{source}/deep/index" in named.keys() - kept.keys()
        and "deep/" not in each.exclude
        and each.glob in (None, "*")
    ):
        kept[f"{source}/deep"] = File(None)
    return kept


def trouble_the_cache(work_dir, how):
    for cache in work_dir.glob(".inputs-*") if how != "nothing" else ():
        for piece in sorted(cache.glob("[0-9]*"))[::2]:
            piece.unlink()
            if how == "cuts half short":
                piece.write_bytes(b"?")
        if how == "removes it":
            shutil.rmtree(cache)
