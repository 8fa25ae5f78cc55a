"""Checks the jobs that share a ``working_dir`` against each other. ``remote/working_dir.sh`` does so across stages."""

import graphlib
import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from airflow_hpc_provider._core.model import globs, links
from airflow_hpc_provider._core.model.globs import Glob
from airflow_hpc_provider._core.model.manifest import FrozenJob, Link, Sharing, digest_of
from airflow_hpc_provider.exceptions import InvalidStage


@dataclass(eq=False, slots=True)
class _Use:
    """An input or an output, and the jobs that have it."""

    #: What ``Sharing.inputs`` calls it for each of those jobs, by their number. None for an output.
    names: dict[int, str | None] = field(default_factory=dict)
    is_output: bool = False


@dataclass(frozen=True, slots=True)
class _Place:
    """A path or glob of a use. Inputs with the same ``content`` are the same; None is for what cannot be known."""

    use: _Use
    path: str
    content: object = None


def folder_of(job: FrozenJob) -> str | None:
    return job.working_dir and posixpath.normpath(posixpath.join("~", job.working_dir.removeprefix("~/")))


def arrange(jobs: Sequence[FrozenJob], *, in_turn: bool) -> None:
    """Refuse those that could clash, and tell the others what they share. With ``in_turn``, one runs at a time."""
    if not any(job.working_dir for job in jobs):
        return
    order = _Order(jobs)
    folders: dict[str, list[int]] = defaultdict(list)
    for number, job in enumerate(order.jobs):
        folders[str(folder_of(job))].append(number)
    shared: dict[int, set[str]] = defaultdict(set)
    overwritten: set[int] = set()
    places = [place for folder, numbers in folders.items() for place in _places(folder, numbers, order.jobs)]
    for one, other in _overlaps(places):
        clash = _is_clash(one, other)
        for own, rest in ((one, other), (other, one)):
            # Its output is no threat to an input that it has itself, since that was there before it.
            spared = own.use.is_output and not rest.use.is_output and own.path != rest.path
            for number, beside in order.beside(own.use, rest.use):
                if name := own.use.names[number]:
                    shared[number].update([] if in_turn or not beside else [name])
                elif in_turn or order.has_later(number, rest.use):
                    overwritten.add(number)
                    order.jobs[number].is_overwritten |= rest.use.is_output and order.has_later(number, rest.use)
                is_cause = own.use.is_output or not rest.use.is_output
                if beside and clash and is_cause and not in_turn and not (spared and number in rest.use.names):
                    raise _refusal(order.jobs[number], order.jobs[beside.bit_length() - 1], own, rest)

    for numbers in folders.values():
        group = digest_of([order.jobs[number].digest for number in numbers])[:12] + (".alone" if in_turn else "")
        followed = order.ancestors_of(numbers)
        for number in numbers:
            job, keep = order.jobs[number], links.COPIES_UP_TO if in_turn or followed >> number & 1 else links.LINK_FROM
            sharing = Sharing(
                group, tuple(sorted(shared.get(number, ()))), links.NEVER if number in overwritten else keep
            )
            job.payload = replace(job.definition, sharing=sharing)


class _Order:
    """Numbers the jobs that have a ``working_dir``, parents first. A set of them is the bits of an integer."""

    def __init__(self, jobs: Sequence[FrozenJob]) -> None:
        named = {job.name: job for job in jobs}
        self.jobs: list[FrozenJob] = []
        self._ancestors: list[int] = []
        self._masks: dict[_Use, int] = {}
        self._before: dict[_Use, int] = {}
        reached: dict[str, int] = {}
        for name in graphlib.TopologicalSorter({job.name: job.after for job in jobs}).static_order():
            if job := named.get(name):
                reached[name] = 0
                for parent in job.after:
                    reached[name] |= reached.get(parent, 0)
                if job.working_dir:
                    self._ancestors.append(reached[name])
                    reached[name] |= 1 << len(self.jobs)
                    self.jobs.append(job)
        # Seen from the last to the first, a job's descendants are known before it is.
        self._descendants = [0] * len(self.jobs)
        numbers, below = {job.name: number for number, job in enumerate(self.jobs)}, defaultdict[str, int](int)
        for name in reversed(reached):
            if name in numbers:
                self._descendants[numbers[name]] = below[name]
                below[name] |= (1 << numbers[name]) if named[name].after else 0
            for parent in named[name].after:
                below[parent] |= below[name]
            below.pop(name, None)

    def ancestors_of(self, numbers: Iterable[int]) -> int:
        found = 0
        for number in numbers:
            found |= self._ancestors[number]
        return found

    def beside(self, use: _Use, other: _Use) -> Iterator[tuple[int, int]]:
        """Each job of ``use``, with those of ``other`` that can run while it does."""
        mask = self._mask(other)
        return ((n, mask & ~(self._ancestors[n] | self._descendants[n] | 1 << n)) for n in use.names)

    def has_later(self, number: int, use: _Use) -> bool:
        return bool(self._descendants[number] & self._mask(use))

    def _mask(self, use: _Use) -> int:
        if use not in self._masks:
            self._masks[use] = sum(1 << number for number in use.names)
        return self._masks[use]


def _places(folder: str, numbers: Sequence[int], jobs: Sequence[FrozenJob]) -> Iterator[_Place]:
    uses: dict[object, _Use] = {}

    def at(path: str) -> str:
        return posixpath.normpath(f"{folder}/{path}").replace("/", "@/", 1 if folder.startswith("/") else 0)

    for number in numbers:
        job = jobs[number]
        for bundle in job.definition.inputs:
            if bundle.digest not in uses:
                use = uses[bundle.digest] = _Use()
                yield from (_Place(use, at(file.path), file.digest) for file in bundle.files)
            uses[bundle.digest].names[number] = bundle.digest
        for position, link in enumerate(job.definition.links):
            if (key := (link.job, link.source, link.path)) not in uses:
                uses[key] = _Use()
                yield _Place(uses[key], at(_target(link)), None if _is_glob(link) else (link.job, link.source))
            uses[key].names[number] = str(position)
        for output in job.outputs:
            if output.path not in uses:
                uses[output.path] = _Use(is_output=True)
                yield _Place(uses[output.path], at(output.path))
            uses[output.path].names[number] = None


def _is_glob(link: Link) -> bool:
    return bool(link.job and globs.glob_of(link.source))


def _target(link: Link) -> str:
    if not _is_glob(link):
        return link.path
    fixed = link.source.rfind("/", 0, len(globs.MAGIC.split(link.source)[0])) + 1
    return f"{link.into}/{link.source[fixed:]}"


def _overlaps(places: Sequence[_Place]) -> Iterator[tuple[_Place, _Place]]:
    """Each pair that could be one file, and each place with itself. A pair of uses comes once for each way of it."""
    by_path: dict[str, list[_Place]] = defaultdict(list)
    patterns: dict[tuple[int, int], list[tuple[Glob, _Place]]] = defaultdict(list)
    for place in places:
        by_path[place.path].append(place)
        if place.content is None and (glob := globs.glob_of(place.path)):
            patterns[len(glob.prefix), len(glob.suffix)].append((glob, place))
    seen = set()
    for one, other in itertools.chain(_by_folders(by_path), _by_globs(by_path, patterns)):
        if (key := (one.use, other.use, _is_clash(one, other), one.path == other.path)) not in seen:
            seen.add(key)
            yield one, other


def _by_folders(by_path: dict[str, list[_Place]]) -> Iterator[tuple[_Place, _Place]]:
    for path, here in by_path.items():
        # Each job's own version of one file would make a pair with every other. Its neighbours stand for them.
        own = [each for each in here if len(each.use.names) == 1 and not each.use.is_output] if here[100:] else []
        yield from itertools.pairwise(own)
        yield from itertools.product(set(here) - set(own) if own else here, here)
        for folder in globs.above(path):
            yield from itertools.product(by_path.get(folder, ()), here)


def _by_globs(
    by_path: dict[str, list[_Place]], patterns: dict[tuple[int, int], list[tuple[Glob, _Place]]]
) -> Iterator[tuple[_Place, _Place]]:
    """Only those with the same ends are compared, so that a glob for each of many jobs does not take a square."""

    def ends(prefix: str, suffix: str, lengths: tuple[int, int]) -> tuple[str, str]:
        return prefix[: lengths[0]], suffix[len(suffix) - lengths[1] :]

    def indexed(some: list[tuple[Glob, _Place]], lengths: tuple[int, int]) -> dict[object, list[tuple[Glob, _Place]]]:
        index = defaultdict[object, list[tuple[Glob, _Place]]](list)
        for glob, place in some:
            index[ends(glob.prefix, glob.suffix, lengths)].append((glob, place))
        return index

    for lengths, some in patterns.items():
        index = indexed(some, lengths)
        for path, here in by_path.items():
            for each in (path, *globs.above(path)):
                for glob, place in index.get(ends(each, each, lengths), ()):
                    yield from ((place, other) for other in here if glob.covers(path))
        for others, more in patterns.items():
            common = min(lengths[0], others[0]), min(lengths[1], others[1])
            index = indexed(more, common)
            for glob, place in some:
                candidates = index.get(ends(glob.prefix, glob.suffix, common), ())
                yield from ((place, other) for rival, other in candidates if glob.meets(rival))


def _is_clash(one: _Place, other: _Place) -> bool:
    """Otherwise they only may be, which the jobs find out by checking their inputs."""
    if one.use.is_output and other.use.is_output:
        return True
    if one.use.is_output or other.use.is_output:
        output, given = (one, other) if one.use.is_output else (other, one)
        return given.content is not None and globs.covers(output.path, given.path)
    return one.path == other.path and None not in (one.content, other.content) and one.content != other.content


def _refusal(job: FrozenJob, other: FrozenJob, own: _Place, theirs: _Place) -> InvalidStage:
    first, second = sorted((job, other), key=lambda each: each.index)
    path, met = (posixpath.relpath(each.path.removeprefix("@"), str(folder_of(job))) for each in (own, theirs))
    if not own.use.is_output:
        problem = f"each has another input at {path!r}"
    elif theirs.use.is_output:
        problem = f"both have the output {path!r}" if path == met else f"their outputs {path!r} and {met!r} overlap"
    else:
        problem = f"the output {path!r} of {job.name!r} takes in the other's input {met!r}"
    return InvalidStage(
        f"Jobs {first.name!r} and {second.name!r} can run together in {job.working_dir}, and {problem}. Give each its "
        "own working_dir or paths, or order them with after."
    )
