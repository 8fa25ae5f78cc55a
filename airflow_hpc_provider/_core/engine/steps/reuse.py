"""``reuse_completed="any_run"``: a stage lists its completed jobs in its folder, and later runs read them there.

The list's first line is the stage's ledger. Each other has a job's digest, its slot, and its outputs as they were.
"""

import contextlib
import json
import posixpath
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.state.entries import Result
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import ledger_text
from airflow_hpc_provider._core.engine.steps import intact, settling
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.faults import StageGone, UnknownFormat
from airflow_hpc_provider._core.model.graph import Graph
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Link, digest_of
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.layout import job_dir, root_of
from airflow_hpc_provider._core.staging.packs.files import EndIndex
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

ANY_RUN = "any_run"
_NEWEST_LISTS = 1000
# Stands for any parent that this stage has completed itself.
_NO_SLOT = 2**31
# Takes digests, and then the lists' names. Prints the newest line for each, and before it its list's first line.
_SEARCH = """
!/\\// { wanted[$0]; next }
{
    told = 0
    getline ledger <$0
    while ((getline line <$0) > 0) if ((digest = substr(line, 1, index(line, "\\t") - 1)) in wanted) {
        if (!told++) print $0 "\\t" ledger
        print line; delete wanted[digest]
    }
    close($0)
}"""


class _Offer(NamedTuple):
    source: Ledger
    root: str
    slot: int
    #: The size and time of each output, by absolute path.
    stamps: dict[str, str]


def require_possible(scheduler: Scheduler) -> None:
    if scheduler.shared_folder is None:
        raise InvalidStage(
            f'reuse_completed="{ANY_RUN}" finds earlier results in the stage folders, and the jobs of '
            f"{scheduler.title} share none with us. Use reuse_completed=True."
        )


async def offer(logs: StageLogs, scheduler: Scheduler, result: StageExecutionResult) -> None:
    """At the end of a try."""
    ledger, folder = logs.ledger, scheduler.shared_folder
    if not ledger.shares_results or ledger.archived or folder is None:
        return
    await logs.load_jobs()
    lines: dict[int, str] = {}

    async def note(statuses: Iterable[tuple[FrozenJob, JobStatus]]) -> None:
        own = ((job, each) for job, each in statuses if (each.status, each.stage_id) == (COMPLETED, ledger.stage_id))
        paths = [
            (job, [f"{each.work_dir}/{path}" for path in each.outputs]) for job, each in own if each.return_code == 0
        ]
        stamps = await _stamps(folder, [path for _, some in paths for path in some])
        for job, some in paths:
            lines[job.slot] = f"{job.digest}\t{job.slot}\t{json.dumps({path: stamps.get(path, '') for path in some})}"

    # The result of a stage that was stopped has jobs that are not in its log.
    if result.job_statuses is not None:
        await note(zip(logs.jobs.values(), result.job_statuses, strict=True))
    else:
        async for some in logs.results.batches():
            await note((logs.jobs[each.slot], each.status) for each in some if each.slot in logs.jobs)
    if lines:
        await folder.put(ledger, _list_name(ledger), "\n".join([ledger_text(ledger), *lines.values(), ""]).encode())


async def take(
    tracker: Tracker,
    workspace: Workspace,
    jobs: Sequence[FrozenJob],
    unfinished: Sequence[FrozenJob],
    known: Mapping[str, FrozenJob],
    *,
    link_all: bool = True,
) -> AsyncIterator[list[Result]]:
    """The results of those of ``jobs`` that another stage has completed. Their files are read, or downloaded, afresh.

    ``unfinished`` are those jobs, and the others that have yet to run; ``known`` are the stage's earlier ones. With
    ``link_all``, a job's files can be found by children that are added later.
    """
    ledger, scheduler, graph = tracker.ledger, tracker.watcher.scheduler, Graph({})
    if not ledger.shares_results or not jobs or (folder := scheduler.shared_folder) is None:
        return
    slots = {job.name: job.slot for job in unfinished}
    for job in unfinished:
        for parent in job.after:
            if parent not in known or known[parent].slot not in ledger.logs.reused:
                graph.add(slots.get(parent, _NO_SLOT), job.slot)
    offers = await _offers(folder, ledger, [job.digest for job in jobs])
    now = await _stamps(folder, [path for offer in offers.values() for path in offer.stamps])
    unchanged = (job.slot for job in jobs if job.digest in offers and offers[job.digest].stamps.items() <= now.items())
    whole = _with_their_parents(Slots(unchanged), graph)
    kept = {job.name: job for job in jobs if job.slot in whole}

    def home(job: FrozenJob) -> str:
        return f"{offers[job.digest].root}/{job_dir(offers[job.digest].slot)}"

    def is_listed(link: Link) -> bool:
        return any(globs.covers(output.path, link.source) for output in kept[str(link.job)].outputs)

    unfit = await intact.unfit(folder, unfinished, {name: home(job) for name, job in kept.items()}, is_listed)
    chosen = {job.slot: job for name, job in kept.items() if name not in unfit}
    # An earlier try may have taken a job that must run now.
    if stale := ledger.logs.reused & graph.children & (job.slot for job in jobs):
        await folder.write_in(ledger, "\n".join(f"rm -f {job_dir(slot)}/reused" for slot in stale))
    count, unread, indexes = 0, Slots(), dict[str, EndIndex | None]()
    for some in settling.batches(graph, list(chosen)):
        results = await _read(tracker, workspace, [chosen[slot] for slot in some], offers, indexes, len(chosen))
        if missing := Slots(some) - (each.slot for each in results):
            unread |= graph.descendants(missing)
        results = [each for each in results if each.slot not in unread]
        # Where a job looks for its parents' files.
        if parents := [each.slot for each in results if link_all or each.slot in graph.children]:
            links = (
                f"mkdir -p {job_dir(s)} && ln -sfn {quote(home(chosen[s]))} {job_dir(s)}/reused || exit"
                for s in parents
            )
            await folder.write_in(ledger, "\n".join(links))
        count += len(results)
        yield results
    if count:
        tracker.log.info("Taking the results of %d job(s) from other runs.", count)


async def _read(
    tracker: Tracker,
    workspace: Workspace,
    jobs: Sequence[FrozenJob],
    offers: Mapping[str, _Offer],
    indexes: dict[str, EndIndex | None],
    in_all: int,
) -> list[Result]:
    """Of those that can still be read, and are completed by the present rules."""
    scheduler, results = tracker.watcher.scheduler, list[Result]()
    groups: dict[str, dict[int, FrozenJob]] = defaultdict(dict)
    for job in jobs:
        groups[offers[job.digest].root][offers[job.digest].slot] = job
    for root, group in groups.items():
        source = offers[next(iter(group.values())).digest].source
        theirs = {slot: replace(job, slot=slot) for slot, job in group.items()}
        with contextlib.suppress(StageGone):
            if root not in indexes:
                indexes[root] = await settling.index_for(scheduler, source, in_all)
            attempts = [replace(each, downloaded=False) for each in report.latest_attempts(source, theirs)]
            there = replace(workspace, stage=source)
            files = await settling.read(source, scheduler, there, attempts, indexes[root], with_usage=False)
            good = list(progress_of(source).ended.get(COMPLETED, Slots()) & files)
            for each in settling.results_of(source, theirs, good, files, scheduler):
                job = group[each.slot]
                each.slot, each.status.job_id = job.slot, report.job_id(tracker.ledger, job)
                results.append(each)
    return results


def _with_their_parents(slots: Collection[int], graph: Graph) -> Slots:
    """A job runs again if one that it is after does."""
    return Slots(slots) - graph.descendants(graph.ancestors(Slots(slots)) - Slots(slots))


def _list_name(ledger: Ledger) -> str:
    return f"completed-{digest_of([ledger.origin.get(key) for key in ('airflow_url', 'dag_id', 'task_id')])[:16]}"


async def _offers(folder: SharedFolder, ledger: Ledger, digests: Sequence[str]) -> Mapping[str, _Offer]:
    parent, own = posixpath.split(root_of(ledger))
    lists = f"printf '%s\\0' */{_list_name(ledger)} | xargs -0 ls -t -- 2>/dev/null | grep -vF -e {quote(f'{own}/')}"
    script = f"cd {quote(parent)} && {{ cat; {lists} | head -n {_NEWEST_LISTS}; }} | awk {quote(_SEARCH)}"
    offers, source, root = {}, None, ""
    for line in (await folder.transport.run(script, _piped(digests))).text.splitlines():
        head, _, rest = line.partition("\t")
        # A list from a newer release, or one that is damaged, offers nothing.
        with contextlib.suppress(UnknownFormat, ValueError):
            if "/" in head:
                source = None
                found = Ledger.load(json.loads(rest))
                # Not a folder that has been copied or moved.
                source = found if (root := root_of(found)) == f"{parent}/{posixpath.dirname(head)}" else None
                # Its jobs are judged again.
                found.logs.verdicts = {}
            elif source:
                slot, _, stamps = rest.partition("\t")
                offers[head] = _Offer(source, root, int(slot), dict(json.loads(stamps)))
    return await _without_unknown_images(folder, offers)


async def _without_unknown_images(folder: SharedFolder, offers: Mapping[str, _Offer]) -> Mapping[str, _Offer]:
    """Under the first rules, a job that had an image has the digest of one that has none."""
    roots = {offer.root for offer in offers.values() if offer.source.digest_rules == 1}
    search = "grep -rqs ' hpc_image=' \"$root\"/revisions/*/{specs,packed}"
    script = f'for root in {join(roots)}; do ! {search} || echo "$root"; done'
    doubtful = set((await folder.transport.run(script)).text.splitlines()) if roots else set()
    return {digest: offer for digest, offer in offers.items() if offer.root not in doubtful}


async def _stamps(folder: SharedFolder, paths: Sequence[str]) -> dict[str, str]:
    if not paths:
        return {}
    reply = await folder.transport.run(
        f"printf '%s\\0' {join(paths)} | TZ=UTC0 xargs -0 stat -L --printf '%n\\0%s %y\\0'"
    )
    fields = reply.out.decode(errors="surrogateescape").split("\0")
    return dict(zip(fields[::2], fields[1::2], strict=False))


async def _piped(lines: Sequence[str]) -> AsyncIterator[bytes]:
    yield "".join(f"{line}\n" for line in lines).encode()
