"""Ties a stage's jobs to those that they come after."""

import graphlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Link, digest_of
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.sources.working_dirs import folder_of
from airflow_hpc_provider.exceptions import InvalidStage

MAX_DEPENDENCIES = 500_000


def check_and_digest(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> None:
    """A job's digest takes in its parents', so that it runs again when one of them does."""
    children = {job.name: job for job in jobs if job.after}
    if not children:
        return
    require_few(sum(len(job.after) for job in children.values()))
    named = _named(jobs, known)
    for job in children.values():
        if unknown := [name for name in job.after if name not in named]:
            raise InvalidStage(
                f"Job {job.name!r} comes after {unknown[0]!r}, but the stage has no job of that name. Correct the "
                "name; for a job of another task, order the tasks instead."
            )
    try:
        order = list(graphlib.TopologicalSorter({name: job.after for name, job in children.items()}).static_order())
    except graphlib.CycleError as error:
        cycle = [repr(name) for name in reversed(error.args[1])]
        shown = cycle if len(cycle) <= 10 else [*cycle[:8], "...", cycle[-1]]
        raise InvalidStage(f"These jobs wait for each other: {' after '.join(shown)}. Remove one link.") from None
    for job in filter(None, map(children.get, order)):
        parents = [named[name] for name in job.after]
        if job.first_digest or any(each.first_digest for each in parents):
            job.first_digest = digest_of(job.first_digest or job.digest, [e.first_digest or e.digest for e in parents])
        job.digest = digest_of(job.digest, [each.digest for each in parents])


def require_few(count: int) -> None:
    if count > MAX_DEPENDENCIES:
        raise InvalidStage(
            f"A stage holds at most {MAX_DEPENDENCIES:,} dependencies, and this one has {count:,}. Between many "
            "jobs that all come after many others, put one job that does nothing."
        )


def note_taken(jobs: Sequence[FrozenJob]) -> None:
    """Tell each parent which of its files are taken."""
    if not any(job.after for job in jobs):
        return
    named, taken = {job.name: job for job in jobs}, defaultdict[str, dict[str, bool]](dict)
    for job in jobs:
        for link in job.definition.links if job.after else ():
            if parent := named.get(str(link.job)):
                is_in_place = link.source in (link.path, f"{link.into}/{link.path}") and folder_of(job) == folder_of(
                    parent
                )
                taken[parent.name][link.source] = is_in_place and taken[parent.name].get(link.source, True)
    for name, sources in taken.items():
        named[name].taken = tuple(sorted(sources.items()))


def require_lasting(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> None:
    """For jobs that come at a time of the user's choosing, when the earlier ones' temporary outputs may be gone."""
    for job in jobs if known else ():
        for link in job.definition.links:
            for output in known[link.job].outputs if link.job and link.job in known else ():
                if output.temporary and globs.overlap(output.path, link.source):
                    raise InvalidStage(
                        f"Job {job.name!r} takes {link.source!r} from job {link.job!r}, whose output {output.path!r} "
                        "is temporary. Add both jobs at once, or do not make that output temporary."
                    )


def bring_home(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob], admit: Callable[[FrozenJob], None]) -> None:
    """With no shared folder only a job's outputs outlast it, so the files that others take from it become outputs."""
    named = _named(jobs, known)
    for job in jobs:
        for link in job.definition.links:
            parent, path = named[str(link.job)], PurePosixPath(link.source)
            whole = OutputSpec(path=link.source, allow_existing=True)
            if any(path.is_relative_to(output.path) or path.match(output.path) for output in parent.outputs):
                if parent.name not in known and whole not in parent.outputs and _has_input_in(parent, link.source):
                    parent.outputs += (whole,)
                continue
            lead = f"Job {job.name!r} takes {link.source!r} from job {parent.name!r}"
            if parent.name in known:
                raise InvalidStage(f"{lead}, and this scheduler keeps only a job's outputs. List it in those.")
            parent.outputs += (whole,)
            parent.first_digest = parent.first_digest and digest_of(parent.first_digest, link.source)
            parent.digest = digest_of(parent.digest, link.source)
            try:
                admit(parent)
            except InvalidStage as error:
                raise InvalidStage(f"{lead}, but {error}") from None


def _has_input_in(job: FrozenJob, source: str) -> bool:
    """An output leaves those out, unless it is told otherwise."""
    paths = [link.path for link in job.definition.links]
    paths += (file.path for bundle in job.definition.inputs for file in bundle.files)
    return any(globs.covers(source, path) or globs.covers(path, source) for path in paths)


def bind(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> None:
    """Once the jobs have their slots, tell each where its parents' files will be."""
    named = _named(jobs, known)

    def bound(link: Link) -> Link:
        return replace(link, slot=named[link.job].slot, folder=named[link.job].working_dir) if link.job else link

    for job in jobs:
        if job.after and (payload := job.definition).links:
            job.payload = replace(payload, links=tuple(map(bound, payload.links)))


def link(ledger: Ledger, jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> None:
    """Write which jobs come after which, and which have temporary outputs, into the ledger."""
    named = _named(jobs, known)
    ledger.temporary.update(job.slot for job in jobs if job.outputs and job.has_temporary_outputs)
    for job in (job for job in jobs if job.after):
        if job.quorums:
            ledger.quorums[job.slot] = [(Slots(named[n].slot for n in each.names), each.needed) for each in job.quorums]
        for name in set(job.after).difference(*(each.names for each in job.quorums)):
            ledger.link(named[name].slot, job.slot)


def _named(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> Mapping[str, FrozenJob]:
    return ChainMap({job.name: job for job in jobs} if any(job.after for job in jobs) else {}, known)  # type: ignore[arg-type]
