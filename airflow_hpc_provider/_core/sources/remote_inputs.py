"""Turns an input that is on the cluster into links: one, or one for each match of a glob or part of a folder."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.exclusion import Exclusion
from airflow_hpc_provider._core.model.manifest import Link, digest_of
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.staging.reading import RemoteInput, RemoteMember
from airflow_hpc_provider.exceptions import InvalidStage

# Each is in its job's definition, and takes two processes on the node.
_MOST_LINKS, _MOST_IN_ALL = 10_000, 1_000_000


class Linked(NamedTuple):
    links: tuple[Link, ...]
    #: Changes with the size or time of any file that the job gets.
    stamp: str


class RemoteInputs:
    def __init__(self, found: Mapping[str, RemoteInput]) -> None:
        self._found = found
        self._known: dict[InputSpec, Linked] = {}
        self._count = 0

    def stamp(self, spec: InputSpec) -> str:
        return self._known[spec].stamp

    def links(self, spec: InputSpec) -> tuple[Link, ...]:
        if spec not in self._known:
            self._known[spec] = _linked(spec, self._found[str(spec.remote)])
        links = self._known[spec].links
        self._count += len(links) - 1
        if len(links) > _MOST_LINKS or self._count > _MOST_IN_ALL:
            raise InvalidStage(
                f"the remote input {spec.remote!r} takes {len(links):,} links, and the limits are {_MOST_LINKS:,} an "
                f"input and {_MOST_IN_ALL:,} a stage. Name a whole folder, or give each job only its own files."
            )
        return links


def _linked(spec: InputSpec, found: RemoteInput) -> Linked:
    exclusion = Exclusion(spec.exclude)
    path = posixpath.basename(found.path) if spec.path in (None, ".") else str(spec.path)
    if not found.matches and not (exclusion and found.members):
        return Linked((Link(found.path, path, into=spec.path or ".", mode=spec.mode),), found.stamp)
    into = (spec.path or ".") if found.matches else path
    if any(".." in name.split("/") for name in found.matches):
        raise InvalidStage(f"The input {spec.remote!r} would land outside the job's folder. Simplify the glob.")
    names, stamp = _outermost(found.matches), found.stamp
    if exclusion:
        gone = {each.path for each in found.members if exclusion.covers(each.path, is_folder=each.is_folder)}
        kept = sorted({each for each in found.members if each.path not in gone})
        names, stamp = _whole(kept, gone), digest_of([each for each in kept if not each.is_folder])
        if not names:
            raise InvalidStage(f"exclude leaves nothing of the remote input {spec.remote!r}. Check its globs.")
    paths = ((f"{found.path}/{name}", posixpath.normpath(f"{into}/{name}")) for name in names)
    return Linked(tuple(Link(source, path, mode=spec.mode) for source, path in paths), stamp)


def _whole(kept: Sequence[RemoteMember], gone: set[str]) -> list[str]:
    """The fewest files and folders that hold all that is kept, and nothing else."""
    mixed = {folder for path in gone for folder in globs.above(path)}
    return _outermost([each.path for each in kept if each.path not in mixed])


def _outermost(paths: Sequence[str]) -> list[str]:
    known = set(paths)
    return sorted(path for path in known if known.isdisjoint(globs.above(path)))
