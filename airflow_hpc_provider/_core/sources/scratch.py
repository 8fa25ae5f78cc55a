"""Refuses what a job cannot do on its node's own disk."""

import re
from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.scratch import AUTO, margin_for
from airflow_hpc_provider.exceptions import InvalidStage

_OWN_ARRAY = re.compile(r"#SBATCH.*\s(--array|-a)|#(PBS|\$).*\s-[Jt]\s*\d|#[BJ]SUB.*\s-J\s*\S*\[")


def admit(job: FrozenJob, warn_before: int | None, *, shares_files: bool) -> None:
    if not job.scratch:
        return
    if not shares_files:
        if job.scratch != AUTO:
            raise InvalidStage("this scheduler gives each job a folder on its node's own disk already. Remove scratch.")
        job.scratch = None
        return
    if job.working_dir:
        raise InvalidStage(
            "it can work in scratch or in a working_dir, but not in both. Remove one; publish_to puts its outputs "
            "in a folder of yours."
        )
    if (job.request.nodes or 1) > 1:
        raise InvalidStage("scratch is on one node, and its other nodes could not see it. Remove scratch.")
    if any(map(_OWN_ARRAY.match, job.header or ())):
        raise InvalidStage(
            "the parts of a script's own array share one folder. Remove scratch, or give a job for each."
        )
    walltime = job.request.walltime or 0
    if warn_before and walltime - (margin := margin_for(walltime)) <= warn_before:
        raise InvalidStage(
            f"with scratch it is stopped {margin} s before its walltime, and warn_before is {warn_before} s before "
            "that. Give it a longer time in resources.walltime."
        )


def require_kept(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> None:
    """A job that was sent earlier could not know what these take from it."""
    for job in jobs if known else ():
        for link in job.definition.links:
            if (parent := known.get(str(link.job))) and parent.scratch:
                kept = (*(output.path for output in parent.outputs), *dict(parent.taken))
                if not any(globs.covers(each, link.source) for each in kept):
                    raise InvalidStage(
                        f"Job {job.name!r} takes {link.source!r} from job {parent.name!r}, which keeps only its "
                        "outputs from scratch. List it in those."
                    )
