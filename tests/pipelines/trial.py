"""Plays one seed."""

from collections import Counter

from tests.pipelines import comparison, reference
from tests.pipelines.deliveries import Target
from tests.pipelines.product import Site


def play(pipeline, folder, scheduler, python):
    """The faults of the first run that has any, and a count of what has happened."""
    site, tally = Site(folder, scheduler, python, pipeline), Counter()
    published = Target(site.published, pipeline.in_target, "publishes")
    targets = Target(site.target, pipeline.in_target, "downloads"), published
    for number, run in enumerate(pipeline.runs, 1):
        if run.unpublished:
            published.delete_deliveries()
        outcome = site.run(run)
        failed = [name for name, job in outcome.jobs.items() if job.reason]
        expected = reference.expect(run, folder / f"reference{number}", failed)
        is_contested = any(each.is_contested(run, expected) for each in targets)
        may_be_reused = pipeline.reuses and number > 1
        faults = [
            *comparison.of_jobs(run, expected, outcome, may_be_reused=may_be_reused, is_contested=is_contested),
            *comparison.of_answers(outcome),
            *comparison.of_later_stage(expected, outcome),
            *comparison.of_users_files(pipeline, run, site),
            *(fault for each in targets for fault in each.faults(run, expected, outcome, is_contested=is_contested)),
            *(f"left in scratch: {each.name}" for each in site.disk.iterdir()),
        ]
        tally["refused"] += bool(outcome.error)
        tally["handed on"] += outcome.handed_on is not None
        for name, job in outcome.jobs.items():
            tally[job.reason or ("completed" if outcome.starts[name] else "reused")] += 1
        if faults:
            return [f"run {number}: {each}" for each in faults], +tally
    return [], +tally
