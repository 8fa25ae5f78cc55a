"""``reuse_completed="any_run"``: a stage lists its completed jobs in its folder, and later runs read them there.

The list's first line is the stage's ledger. Each other has a job's digest, its slot, and its outputs as they were.
"""

import contextlib
import json
import posixpath
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from airflow_hpc_provider._core.engine import intact, report, results
from airflow_hpc_provider._core.engine.progress import progress_of
from airflow_hpc_provider._core.engine.roster import Report, Roster
from airflow_hpc_provider._core.engine.store import Store, ledger_text
from airflow_hpc_provider._core.engine.tracker import Tracker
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
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.staging.upload import require_written
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.models.results import StageExecutionResult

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
    lender: Ledger
    slot: int
    #: The size and time of each output, by absolute path.
    stamps: dict[str, str]


def require_possible(scheduler: Scheduler, *, grows: bool) -> None:
    if scheduler.shared_folder is None:
        why = f"finds earlier results in the stage folders, and the jobs of {scheduler.title} share none with us"
    elif grows:
        why = "cannot be used with propose, or with more than 50,000 jobs"
    else:
        return
    raise InvalidStage(f'reuse_completed="{ANY_RUN}" {why}. Use reuse_completed=True.')


async def lend(roster: Roster, scheduler: Scheduler, result: StageExecutionResult) -> None:
    """At the end of a try."""
    ledger, folder = roster.ledger, scheduler.shared_folder
    if not ledger.lends or ledger.archived or folder is None:
        return
    own = [each for each in result.job_statuses if each.status == COMPLETED and each.stage_id == ledger.stage_id]
    paths = {str(each.name): [f"{each.work_dir}/{path}" for path in each.outputs] for each in own if each.work_dir}
    if not paths:
        return
    stamps, lines = await _stamps(folder, [path for some in paths.values() for path in some]), [ledger_text(ledger)]
    for name, some in paths.items():
        job = roster.named[name]
        lines.append(f"{job.digest}\t{job.slot}\t{json.dumps({path: stamps.get(path, '') for path in some})}")
    path = quote(f"{root_of(ledger)}/{_list_name(ledger)}")
    reply = await folder.transport.run(f"cat >{path}.$$ && mv -f {path}.$$ {path}", _piped(lines))
    require_written(reply, f"{folder.transport.where}:{root_of(ledger)}")


async def borrow(
    tracker: Tracker, store: Store, workspace: Workspace, jobs: Sequence[FrozenJob], unfinished: Sequence[FrozenJob]
) -> list[Report]:
    """Reports on those of ``jobs`` that another stage has completed. Their files are read, or downloaded, afresh.

    ``unfinished`` are those jobs, and the others that this stage has not completed.
    """
    ledger, scheduler, graph = tracker.ledger, tracker.watcher.scheduler, Graph({})
    slots = {job.name: job.slot for job in unfinished}
    for job in unfinished:
        for parent in job.after:
            graph.add(slots.get(parent, _NO_SLOT), job.slot)
    folder = scheduler.shared_folder
    assert folder
    offers = await _offers(folder, ledger, [job.digest for job in jobs]) if jobs else {}
    now = await _stamps(folder, [path for offer in offers.values() for path in offer.stamps])
    unchanged = {
        job.slot: job for job in jobs if job.digest in offers and offers[job.digest].stamps.items() <= now.items()
    }
    groups: dict[str, list[FrozenJob]] = defaultdict(list)
    for slot in _with_their_parents(unchanged, graph):
        groups[offers[unchanged[slot].digest].lender.stage_id].append(unchanged[slot])

    reports: dict[int, Report] = {}
    for group in groups.values():
        lender = offers[group[0].digest].lender
        theirs = {(slot := offers[job.digest].slot): replace(job, slot=slot) for job in group}
        with contextlib.suppress(StageGone):
            attempts, there = report.latest_attempts(lender, theirs), replace(workspace, stage=lender)
            attempts = [replace(each, downloaded=False) for each in attempts]
            files = await results.collect(Roster(store, lender), scheduler, there, attempts, final=False)
            good = [slot for slot in progress_of(lender).ended.get(COMPLETED, ()) if slot in files]
            statuses = report.job_statuses(lender, theirs, good, files, scheduler)
            for job in group:
                if (status := statuses.get(slot := offers[job.digest].slot)) and status.work_dir:
                    status.job_id = report.job_id(ledger, job)
                    reports[job.slot] = results.report_of(job.slot, status, files[slot])

    whole = _with_their_parents(reports, graph)
    kept = {job.name: job for job in jobs if job.slot in whole}
    homes = {
        name: f"{root_of(offers[job.digest].lender)}/{job_dir(offers[job.digest].slot)}" for name, job in kept.items()
    }

    def is_listed(link: Link) -> bool:
        return any(globs.covers(output.path, link.source) for output in kept[str(link.job)].outputs)

    unfit = await intact.unfit(folder, unfinished, homes, is_listed)
    taken = [reports[job.slot] for name, job in kept.items() if name not in unfit]
    # Where a job looks for its parents' files. An earlier try may have taken a job that must run now.
    links = [
        f"rm -f {job_dir(job.slot)}/reused"
        for job in jobs
        if job.slot in ledger.borrowed and job.slot in graph.children
    ]
    links += (
        f"mkdir -p {job_dir(job.slot)} && ln -sfn {quote(homes[name])} {job_dir(job.slot)}/reused || exit"
        for name, job in kept.items()
        if name not in unfit and job.slot in graph.children
    )
    if links:
        await folder.write_in(ledger, "\n".join(links))
    if taken:
        tracker.log.info("Taking the results of %d job(s) from other runs.", len(taken))
    return taken


def _with_their_parents(slots: Collection[int], graph: Graph) -> Slots:
    """A job runs again if one that it is after does."""
    return Slots(slots) - graph.descendants(graph.ancestors(Slots(slots)) - Slots(slots))


def _list_name(ledger: Ledger) -> str:
    return f"completed-{digest_of([ledger.origin.get(key) for key in ('airflow_url', 'dag_id', 'task_id')])[:16]}"


async def _offers(folder: SharedFolder, ledger: Ledger, digests: Sequence[str]) -> Mapping[str, _Offer]:
    parent, own = posixpath.split(root_of(ledger))
    lists = f"printf '%s\\0' */{_list_name(ledger)} | xargs -0 ls -t -- 2>/dev/null | grep -vF -e {quote(f'{own}/')}"
    script = f"cd {quote(parent)} && {{ cat; {lists} | head -n {_NEWEST_LISTS}; }} | awk {quote(_SEARCH)}"
    offers, lender = {}, None
    for line in (await folder.transport.run(script, _piped(digests))).text.splitlines():
        head, _, rest = line.partition("\t")
        # A list from a newer release, or one that is damaged, offers nothing.
        with contextlib.suppress(UnknownFormat, ValueError):
            if "/" in head:
                lender = None
                found = Ledger.load(json.loads(rest))
                # Not a folder that has been copied or moved.
                lender = found if root_of(found) == f"{parent}/{posixpath.dirname(head)}" else None
            elif lender:
                slot, _, stamps = rest.partition("\t")
                offers[head] = _Offer(lender, int(slot), dict(json.loads(stamps)))
    return await _without_unknown_images(folder, offers)


async def _without_unknown_images(folder: SharedFolder, offers: Mapping[str, _Offer]) -> Mapping[str, _Offer]:
    """Under the first rules, a job that had an image has the digest of one that has none."""
    roots = {root_of(offer.lender) for offer in offers.values() if offer.lender.digest_rules == 1}
    search = "grep -rqs ' hpc_image=' \"$root\"/revisions/*/{specs,packed}"
    script = f'for root in {join(roots)}; do ! {search} || echo "$root"; done'
    doubtful = set((await folder.transport.run(script)).text.splitlines()) if roots else set()
    return {digest: offer for digest, offer in offers.items() if root_of(offer.lender) not in doubtful}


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
