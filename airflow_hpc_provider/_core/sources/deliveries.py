"""Refuses jobs that would save their outputs at one place. What only their files can show is found on delivery."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.staging.destinations import place_of
from airflow_hpc_provider.exceptions import InvalidStage

_Use = tuple[FrozenJob, OutputSpec]


def require_apart(jobs: Sequence[FrozenJob], known: Iterable[FrozenJob]) -> None:
    """By default each job has a folder of its own."""
    if not any(output.save_as for job in jobs for output in job.outputs):
        return
    uses: dict[tuple[str, str, str], _Use] = {}
    for job in chain(known, jobs):
        for output, place in _places(job):
            other = uses.setdefault(place, (job, output))
            if other[0] is not job or other[1].path != output.path:
                raise _refusal(place, other, (job, output))
    for (setting, target, path), use in uses.items():
        for folder in globs.above(path):
            if (outer := uses.get((setting, target, folder))) and outer[0] is not use[0]:
                raise _refusal((setting, target, folder), outer, use)


def _places(job: FrozenJob) -> Iterator[tuple[OutputSpec, tuple[str, str, str]]]:
    for output in job.outputs:
        pattern = output.save_as or "{path}"
        is_open = ("{path}" in pattern and globs.glob_of(output.path)) or (
            "{name}" in pattern and globs.glob_of(posixpath.basename(output.path))
        )
        for setting in () if is_open else ("publish_to", "download_to"):
            # Files that all go straight into the target may differ from job to job.
            if (target := getattr(output, setting)) and (root := place_of(output, job.name, output.path).root) != ".":
                yield output, (setting, target.removeprefix("~/").rstrip("/"), root)


def _refusal(place: tuple[str, str, str], first: _Use, second: _Use) -> InvalidStage:
    (setting, _, path), (job, output), (other, rival) = place, first, second
    where = f"{getattr(output, setting).rstrip('/')}/{path}"
    if job is other:
        return InvalidStage(
            f"Job {job.name!r} would save both {output.path!r} and {rival.path!r} as {where}. Put {{path}} in save_as."
        )
    return InvalidStage(
        f"Jobs {job.name!r} and {other.name!r} would both save an output at {where}. Put {{job}} in save_as, or give "
        f"each its own {setting}."
    )
