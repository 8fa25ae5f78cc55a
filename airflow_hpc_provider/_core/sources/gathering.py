"""Turns an input ``{"jobs": "align_*"}`` into one from each job that it matches."""

import bisect
import fnmatch
import itertools
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.manifest import FrozenJob, Link, Quorum, digest_of
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.sources.dependencies import require_few
from airflow_hpc_provider._core.sources.freeze import require_no_overlap
from airflow_hpc_provider._core.staging.destinations import job_folder
from airflow_hpc_provider.exceptions import InvalidStage


def expand(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob], admit: Callable[[FrozenJob], None]) -> None:
    if not (gatherers := [job for job in jobs if job.definition.gathered]):
        return
    names, count = sorted(itertools.chain(known, (job.name for job in jobs))), 0
    for job in gatherers:
        try:
            _expand(job, names)
            admit(job)
        except InvalidStage as error:
            raise InvalidStage(f"Job {job.name!r} is invalid: {error}") from None
        require_few(count := count + len(job.after))


def _expand(job: FrozenJob, names: Sequence[str]) -> None:
    payload, required, quorums = job.definition, set(job.after), list[Quorum]()
    links = dict.fromkeys(payload.links)
    for spec in payload.gathered:
        matched = tuple(name for name in _matches(str(spec.jobs), names) if name != job.name)
        if not matched:
            raise InvalidStage(f"no other job's name matches {spec.jobs!r}. Correct that, or leave the input out.")
        links |= dict.fromkeys(_link(spec, name) for name in matched)
        ratio = 1 if spec.min_success_ratio is None else spec.min_success_ratio
        if (needed := math.ceil(round(ratio * len(matched), 9))) < len(matched):
            quorums.append(Quorum(matched, needed))
        else:
            required.update(matched)
        job.digest = digest_of(job.digest, "gathers", spec.jobs, spec.source, spec.path, needed)
    optional = {name for each in quorums for name in each.names}
    if both := tuple(sorted(required & optional)):
        quorums.append(Quorum(both, len(both)))
    job.after, job.quorums, job.first_digest = tuple(sorted(required | optional)), tuple(quorums), None
    job.payload = replace(payload, links=tuple(links), gathered=())
    require_no_overlap(payload.inputs, job.payload.links)


def _matches(pattern: str, names: Sequence[str]) -> Iterator[str]:
    """``names`` are sorted, so that a pattern for each of many samples does not take a square."""
    if names[(at := bisect.bisect_left(names, pattern)) : at + 1] == [pattern]:
        return iter([pattern])
    prefix = globs.MAGIC.split(pattern)[0]
    alike = names[bisect.bisect_left(names, prefix) : bisect.bisect_left(names, prefix + "\U0010ffff")]
    return iter(fnmatch.filter(alike, pattern))


def _link(spec: InputSpec, name: str) -> Link:
    source, folder = posixpath.normpath(str(spec.source)), posixpath.normpath(f"{spec.path or '.'}/{job_folder(name)}")
    fixed = globs.MAGIC.split(source)[0].rpartition("/")[0]
    return Link(source, f"{folder}/{source}", name, into=f"{folder}/{fixed}".removesuffix("/"), mode=spec.mode)
