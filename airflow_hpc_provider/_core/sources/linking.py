"""Decides which inputs jobs get as links. For a parent's files it only counts the takers, as the size is not known."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model import globs, links
from airflow_hpc_provider._core.model.manifest import Bundle, FrozenJob, Link, digest_of


def choose(jobs: Sequence[FrozenJob]) -> None:
    jobs = [job for job in jobs if job.definition.inputs or job.definition.links]
    uses = Counter(id(bundle) for job in jobs for bundle in job.definition.inputs)
    bundles = {id(bundle): bundle for job in jobs for bundle in job.definition.inputs}
    takers = Counter[object]((link.job, link.source) for job in jobs for link in job.definition.links)
    for key, bundle in bundles.items():
        for file in bundle.files:
            if file.size >= links.LINK_FROM:
                takers[file.digest] += uses[key]
    linked = {key: _linked(bundle, uses[key], takers, ()) for key, bundle in bundles.items()}
    variants: dict[tuple[int, tuple[str, ...]], Bundle] = {}

    def bundle_for(job: FrozenJob, bundle: Bundle) -> Bundle:
        if not (paths := linked[id(bundle)]):
            return bundle
        if written := tuple(path for path in paths if _must_be_own(job, bundle, path, holders)):
            paths = _linked(bundle, uses[id(bundle)], takers, written)
        if (key := (id(bundle), paths)) not in variants:
            variants[key] = replace(bundle, linked=paths, variant=digest_of(bundle.variant, paths)[:8])
        return variants[key]

    def link_for(job: FrozenJob, link: Link) -> Link:
        mode = "copy" if link.job and _must_be_own(job, link, link.path, holders) else link.mode
        return replace(link, mode=mode, takers=takers[link.job, link.source])

    for job in jobs:
        payload = job.definition
        if payload.links or any(linked[id(bundle)] for bundle in payload.inputs):
            holders = _holders(job)
            inputs = tuple(bundle_for(job, bundle) for bundle in payload.inputs)
            job.payload = replace(payload, inputs=inputs, links=tuple(link_for(job, link) for link in payload.links))


def _must_be_own(job: FrozenJob, own: Bundle | Link, path: str, holders: Mapping[str, set[int]]) -> bool:
    """Another input goes into it; or the job says that it writes there, and has not asked for a link."""
    outputs = (each.path for each in job.outputs if own.mode is None)
    return any(f"{each}/".startswith(f"{path}/") for each in outputs) or bool(holders.get(path, set()) - {id(own)})


def _holders(job: FrozenJob) -> dict[str, set[int]]:
    """The inputs that put something in each folder."""
    payload, found = job.definition, defaultdict[str, set[int]](set)
    if len(payload.links) + len(payload.inputs) > 1:
        places = {(link.path.rpartition("/")[0], id(link)) for link in payload.links}
        places |= {(file.path.rpartition("/")[0], id(bundle)) for bundle in payload.inputs for file in bundle.files}
        for folder, owner in places:
            for each in (folder, *globs.above(folder)) if folder else ():
                found[each].add(owner)
    return found


def _linked(bundle: Bundle, uses: int, takers: Counter[object], copied: Sequence[str]) -> tuple[str, ...]:
    """A folder is linked whole only if it is still too large without its large files."""
    if bundle.mode == "copy" or not bundle.files:
        return ()
    limit = links.limits(bundle.mode, uses)
    if len(bundle.files) < limit.files and sum(file.size for file in bundle.files) < min(limit.size, links.LINK_FROM):
        return ()
    folders = {folder.path for folder in bundle.folders}
    large: dict[str | None, list[str]] = defaultdict(list)
    sizes, counts = Counter[str | None](), Counter[str | None]()
    for file in bundle.files:
        root = (
            next((each for each in reversed([*globs.above(file.path)]) if each in folders), None) if folders else None
        )
        counts[root] += 1
        if file.size >= (links.limits(bundle.mode, takers[file.digest]) if file.digest in takers else limit).size:
            large[root].append(file.path)
        else:
            sizes[root] += file.size
    paths: list[str] = []
    for root, count in counts.items():
        whole = root and root not in copied and (sizes[root] >= limit.size or count >= limit.files)
        paths += [str(root)] if whole else (path for path in large[root] if path not in copied)
    return tuple(paths)
