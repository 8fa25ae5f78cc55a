"""Takes the results of jobs that other stages have completed, and says why the rest must run."""

import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.engine.decide import changes, quorums
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.state.entries import Result
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.steps import intact, offers, settling
from airflow_hpc_provider._core.engine.steps.offers import Offer
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.defaults import without_collecting
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.graph import Graph
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Link
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.layout import REUSED, job_dir
from airflow_hpc_provider._core.staging.packs.files import EndIndex
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import InvalidStage

ANY_RUN, ANY_TASK = "any_run", "any_task"
# Stands for any parent that this stage has completed itself.
_NO_SLOT = 2**31


def choose_scope(ledger: Ledger, scheduler: Scheduler, wish: object) -> None:
    if isinstance(wish, str) and wish not in (ANY_RUN, ANY_TASK):
        raise InvalidStage(f'reuse_completed is {wish!r}. Give True, False, "{ANY_RUN}" or "{ANY_TASK}".')
    ledger.shares_results, ledger.takes_from_any_task = isinstance(wish, str), wish == ANY_TASK
    if ledger.shares_results and scheduler.shared_folder is None:
        raise InvalidStage(
            f'reuse_completed="{wish}" finds earlier results in the stage folders, and the jobs of '
            f"{scheduler.title} share none with us. Use reuse_completed=True."
        )


async def take(
    tracker: Tracker,
    workspace: Workspace,
    jobs: Sequence[FrozenJob],
    unfinished: Sequence[FrozenJob],
    known: Mapping[str, FrozenJob],
    *,
    proposing: bool,
    keys: Mapping[int, str] = {},
) -> AsyncIterator[list[Result]]:
    """The results of those of ``jobs`` that another stage has completed. Their files are read, or downloaded, afresh.

    ``unfinished`` are those jobs, and the others that have yet to run; ``known`` are the stage's earlier ones.
    """
    ledger, folder = tracker.ledger, tracker.watcher.scheduler.shared_folder
    if not ledger.shares_results or not jobs or folder is None:
        return
    graph = _graph_of(ledger, unfinished, known)
    found, namesakes = await offers.search(folder, ledger, {keys.get(job.slot, job.digest): job for job in jobs})
    now = await offers.stamps(folder, [path for offer in found.values() for path in offer.stamps])
    reasons = {slot: changes.OUTPUT_CHANGED for slot, offer in found.items() if not offer.stamps.items() <= now.items()}
    for job in jobs if proposing else ():
        if job.slot in found and job.has_temporary_outputs:
            reasons[job.slot] = changes.MAY_BE_NEEDED
    whole = _with_their_parents(Slots(found) - reasons, graph)
    kept = {job.name: job for job in jobs if job.slot in whole}

    def home(job: FrozenJob) -> str:
        return f"{found[job.slot].root}/{job_dir(found[job.slot].slot)}"

    def is_listed(link: Link) -> bool:
        return any(globs.covers(each.path, link.source) for each in kept[str(link.job)].outputs if not each.temporary)

    unfit = await intact.unfit(folder, unfinished, {name: home(job) for name, job in kept.items()}, is_listed)
    reasons |= {
        kept[name].slot: changes.TAKEN_FILES_GONE
        for name in unfit
        if name in kept and unfit.isdisjoint(kept[name].after)
    }
    chosen = {job.slot: job for name, job in kept.items() if name not in unfit}
    # An earlier try may have taken a job that must run now.
    if stale := ledger.logs.reused & graph.children & (job.slot for job in jobs):
        await folder.write_in(ledger, "\n".join(f"rm -f {job_dir(slot)}/reused" for slot in stale))
    taken, unread, indexes = Slots(), Slots(), dict[str, EndIndex | None]()
    for some in settling.batches(graph, list(chosen)):
        results = await _read(tracker, workspace, [chosen[slot] for slot in some], found, indexes, len(chosen))
        if missing := Slots(some) - (each.slot for each in results):
            unread |= graph.descendants(missing)
            reasons |= dict.fromkeys(missing, changes.UNREADABLE)
        results = [each for each in results if each.slot not in unread]
        taken.update(each.slot for each in results)
        yield results
    needed = taken & graph.ancestors(Slots(graph.parents) - taken)
    await folder.link(ledger, {f"{job_dir(slot)}/reused": home(chosen[slot]) for slot in needed})
    # A hook's stage may get more jobs at any time.
    if taken and (proposing or not ledger.origin):
        homes = "".join(f"{slot} {home(chosen[slot])}\n" for slot in taken)
        await folder.put(ledger, f"{REUSED}/{time.time_ns()}", homes.encode())
    if taken:
        tracker.log.info("Taking the results of %d job(s) from other runs.", len(taken))

    def reason_for(job: FrozenJob) -> str:
        if job.slot in found:
            return reasons.get(job.slot, changes.PARENT_RUNS)
        if job.slot not in namesakes:
            return changes.NEW
        return changes.since(namesakes[job.slot], job, parent_runs=not taken >= graph.parents.get(job.slot, ()))

    forget_reasons(ledger, Slots(job.slot for job in jobs))
    explain(tracker, [(job, reason_for(job)) for job in jobs if job.slot not in taken])


async def link_parents(scheduler: Scheduler, ledger: Ledger, jobs: Sequence[FrozenJob]) -> None:
    """For added jobs that take files from reused ones."""
    slots = ledger.logs.reused & (link.slot for job in jobs for link in job.links if link.slot is not None)
    if slots and (folder := scheduler.shared_folder):
        patterns = quote("".join(f"^{slot} \n" for slot in slots))
        lines = await folder.write_in(ledger, f"printf %s {patterns} | grep -hsf - {REUSED}/*[0-9]; :")
        homes = (line.split(" ", 1) for line in lines.splitlines())
        await folder.link(ledger, {f"{job_dir(int(slot))}/reused": home for slot, home in homes})


async def take_after_gaps(tracker: Tracker, logs: StageLogs, workspace: Workspace, due: Slots) -> None:
    """Whether a job that gathers is like an earlier one only shows once it is known which parents have failed."""
    ledger, sent = logs.ledger, Slots.joined(submission.slots for submission in logs.ledger.submissions)
    if not ledger.shares_results or not (
        first := Slots(s for s in (due - sent) & ledger.quorums if quorums.left_out(ledger, s))
    ):
        return
    below = first | (quorums.whole_graph(ledger).descendants(first) - ledger.settled - ledger.current.withdrawn)
    jobs, keys = [logs.jobs[slot] for slot in below], offers.keys_after_gaps(ledger, logs.jobs)
    fresh = [job for job in jobs if job.slot not in sent]
    async for some in take(tracker, workspace, fresh, jobs, logs.named, proposing=ledger.search.proposing, keys=keys):
        await logs.add_results(some)
        logs.heads.reused.update(each.slot for each in some)


def explain(tracker: Tracker, reasons: Sequence[tuple[FrozenJob, str]]) -> None:
    """In the log and, through the ledger, in the tab."""
    groups: dict[str, dict[int, FrozenJob]] = defaultdict(dict)
    for job, reason in reasons:
        groups[reason][job.slot] = job
    for reason, jobs in groups.items():
        tracker.ledger.not_reused.setdefault(reason, Slots()).update(jobs)
        tracker.log.info("Not reusing %s: %s.", report.defused(report.some_names(jobs, Slots(jobs))), reason)


def forget_reasons(ledger: Ledger, slots: Slots) -> None:
    ledger.not_reused = {reason: rest for reason, each in ledger.not_reused.items() if (rest := each - slots)}


def _graph_of(ledger: Ledger, unfinished: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> Graph:
    """The dependencies of the ``unfinished`` jobs, without the parents that have been reused or left out."""
    graph, slots = Graph({}), {job.name: job.slot for job in unfinished}
    left_out = quorums.gatherers(ledger).left_out if known else {}
    for job in unfinished:
        for parent in job.after:
            slot = known[parent].slot if parent in known else _NO_SLOT
            if slot not in ledger.logs.reused and slot not in left_out.get(job.slot, ()):
                graph.add(slots.get(parent, _NO_SLOT), job.slot)
    return graph


async def _read(
    tracker: Tracker,
    workspace: Workspace,
    jobs: Sequence[FrozenJob],
    found: Mapping[int, Offer],
    indexes: dict[str, EndIndex | None],
    in_all: int,
) -> list[Result]:
    """Of those that can still be read, and are completed by the present rules."""
    scheduler, results = tracker.watcher.scheduler, list[Result]()
    groups: dict[str, dict[int, FrozenJob]] = defaultdict(dict)
    for job in jobs:
        groups[found[job.slot].root][found[job.slot].slot] = job
    for root, group in groups.items():
        source = found[next(iter(group.values())).slot].source
        theirs = {slot: replace(job, slot=slot) for slot, job in group.items()}
        with contextlib.suppress(StageGone), without_collecting():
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
