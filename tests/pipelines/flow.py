"""Makes some of a pipeline's inputs gathered ones, and some of its files temporary outputs."""

import random
from dataclasses import replace

from tests.pipelines import commands


def varied(pipeline, seed):
    def job_of(job, run):
        # The same in each run, so that only the generator's changes tell the runs apart.
        dice = random.Random(f"flow {seed} {job.name}")
        inputs = tuple(input_of(each, job, run, dice.choice([None, None, 0, 0, 1])) for each in job.inputs)
        spare = [key for key in commands.PRODUCTS if key not in (*job.outputs, "log") and not job.shares]
        return replace(job, inputs=inputs, temporary=tuple(key for key in spare if dice.random() < 0.25))

    def input_of(each, job, run, ratio):
        if not each.parent or ratio is None or job.shares:
            return each
        path = f"from_{each.path}_/{each.parent}/{commands.path_of(run.job(each.parent), each.source)}"
        return replace(each, gathered=ratio, path=path, action="read")

    return replace(pipeline, runs=tuple(replace(r, jobs=tuple(job_of(j, r) for j in r.jobs)) for r in pipeline.runs))


def declared(each, run):
    source = commands.path_of(run.job(each.parent), each.source)
    gathered = {"jobs": f"j[{each.parent[1:]}]", "source": source, "min_success_ratio": each.gathered}
    return gathered | {"path": each.path.partition("/")[0], "mode": each.mode}
