"""Takes more jobs into a stage: from ``propose``, or from a hook's ``add_jobs``."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from airflow_hpc_provider._core.engine.backends import secret_files
from airflow_hpc_provider._core.engine.backends.choice import backend_for
from airflow_hpc_provider._core.engine.decide import bad_nodes, core_hours, quorums
from airflow_hpc_provider._core.engine.decide.progress import mark_cancelling, progress_of
from airflow_hpc_provider._core.engine.state.entries import Result, Reusable
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.steps import building, reuse, try_setup
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.views.report import job_id
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.sources import dependencies
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage, StopStage
from airflow_hpc_provider.models.declarations import Prune
from airflow_hpc_provider.models.results import Progress


async def ask(
    logs: StageLogs, propose: Callable[[Progress], object], running: Mapping[int, list[Any]]
) -> Sequence[object] | None:
    """The jobs that ``propose`` wants, or None to stop. ``running`` has the live jobs' reports."""
    await logs.load()
    ledger, results = logs.ledger, logs.results.known
    progress = Progress.model_construct(
        ended=[each.status for each in results if each.slot in ledger.slots],
        fresh=[each.status for each in results[ledger.search.answered or 0 :] if each.slot in ledger.slots],
        live=[
            job.name
            for job in sorted(map(logs.jobs.__getitem__, ledger.slots - ledger.settled), key=lambda job: job.index)
        ],
        params=dict(logs.params),
        reports={str(each.status.name): each.reports for each in results if each.reports and each.slot in ledger.slots}
        | {logs.jobs[slot].name: reports for slot, reports in running.items()},
    )

    def call() -> Sequence[object] | None:
        try:
            jobs = propose(progress)
            return list(jobs) if isinstance(jobs, Iterator) else _as_jobs(jobs)
        except StopStage:
            return None

    return await asyncio.to_thread(call)


def _as_jobs(jobs: object) -> Sequence[object]:
    if jobs is not None and not isinstance(jobs, list | tuple):
        raise InvalidStage(f"propose returned a {type(jobs).__name__}. Return a list of jobs, which may be empty.")
    return jobs or []


def stop(ledger: Ledger) -> None:
    ledger.search.stopped = True
    ledger.search.dropped |= progress_of(ledger).unfinished
    mark_cancelling(ledger, ledger.search.dropped, time.time())


def prune(logs: StageLogs, wishes: Sequence[Prune]) -> Slots:
    """Gives those that had not ended. The jobs that come after them do not count either."""
    ledger = logs.ledger
    if unknown := [each.name for each in wishes if each.name not in logs.named]:
        raise InvalidStage(f"propose returned Prune({unknown[0]!r}), but the stage has no job of that name.")
    unfinished = progress_of(ledger).unfinished
    slots = (unfinished & (logs.named[each.name].slot for each in wishes)) - ledger.search.pruned
    ledger.search.pruned |= slots
    ledger.search.dropped |= slots | (ledger.graph.descendants(slots) & unfinished)
    mark_cancelling(ledger, ledger.search.dropped, time.time())
    return slots


async def add(tracker: Tracker, logs: StageLogs, workspace: Workspace, declaration: Declaration) -> None:
    """The ledger's list of jobs changes only after the last thing that can fail."""
    await logs.load_jobs()
    ledger, scheduler, reusable = logs.ledger, tracker.watcher.scheduler, await logs.reusable()
    backend = backend_for(scheduler, ledger)
    jobs = await declaration.frozen(backend, workspace.storage, logs.named)
    secrets = secret_files.references(jobs, ledger.secrets)
    secret_files.resolve(secrets, workspace.storage, busy=False)
    revision, following = new_revision(), ledger.next_slot
    for job in jobs:
        if earlier := reusable.get(job.digest):
            job.slot = earlier.slot
        else:
            job.slot, following = following, following + 1
        job.revision = revision
    dependencies.bind(jobs, logs.named)
    await backend.define(workspace, revision, jobs, is_first=not ledger.slots)
    await reuse.link_parents(scheduler, ledger, jobs)
    await building.define(scheduler, workspace, ledger, jobs)
    new = [job for job in jobs if job.digest not in reusable]
    taken = [
        each
        async for some in reuse.take(tracker, workspace, new, new, logs.named, proposing=ledger.search.proposing)
        for each in some
    ]
    try_setup.drop_payloads(backend, jobs)
    await logs.add_jobs(jobs)
    ledger.slots.update(job.slot for job in jobs)
    ledger.next_slot, ledger.secrets, ledger.has_grown = following, secrets, True
    dependencies.link(ledger, jobs, logs.named)
    # Without their results they are only run again.
    with contextlib.suppress(ClusterUnreachable):
        await logs.add_results([*taken, *results_from_before(ledger, jobs, reusable, ledger.settled)])
        logs.heads.reused.update(each.slot for each in taken)


async def reusable_of(logs: StageLogs) -> dict[str, Reusable]:
    """After a clear, all that has completed in the stage's tries, and would be the same again."""
    completed = progress_of(logs.ledger).ended.get(COMPLETED, Slots()) - logs.heads.reused
    removed = Slots(slot for slot in completed - logs.ledger.temporary if logs.jobs[slot].has_temporary_outputs)
    completed -= quorums.with_gaps(logs.ledger) | removed | quorums.whole_graph(logs.ledger).descendants(removed)
    results = {each.slot: each for each in await logs.results.whole()}
    own = (Reusable(digest=logs.jobs[slot].digest, slot=slot, result=results.get(slot)) for slot in completed)
    return await logs.reusable() | {each.digest: each for each in own}


def results_from_before(
    ledger: Ledger, jobs: Sequence[FrozenJob], reusable: Mapping[str, Reusable], settled: Slots
) -> Iterator[Result]:
    """Jobs that had a result before a clear get it again, under their present names."""
    for job in jobs if reusable else ():
        if (earlier := reusable.get(job.digest)) and earlier.result and job.slot not in settled:
            status = earlier.result.status.model_copy(update={"job_id": job_id(ledger, job)})
            yield earlier.result.model_copy(update={"status": status, "index": job.index})


def compact(logs: StageLogs, *, shares_files: bool) -> None:
    """Forget the submissions of which the results tell all, where those outlast the try and no other run needs them.

    The last stays, as the sign that something was sent; and so do those that a job may yet need for its inputs.
    """
    ledger = logs.ledger
    if not ledger.gives_early or ledger.shares_results or ledger.temporary or not (forgettable := ledger.settled):
        return
    if not shares_files:
        forgettable -= {
            slot for slot in ledger.slots & logs.heads.verdicts.get(COMPLETED, ()) if logs.jobs[slot].outputs
        }
    awaited = {token for submission in ledger.submissions if submission.is_live for token in submission.after}
    needed = {sub.token for sub in ledger.submissions if sub.queue and (sub.is_live or not sub.slots <= forgettable)}
    forgettable |= Slots.joined(
        s.slots for s, own in ledger.allocations() if own.released and needed.isdisjoint(own.held)
    )
    forgotten = {
        each.token: each
        for each in ledger.submissions[:-1]
        if not each.is_live and each.token not in awaited and each.slots <= forgettable
        # The stage learns of a bad node from several jobs.
        if not bad_nodes.is_evidence(ledger, each)
    }
    ledger.forgotten_core_hours += sum(map(core_hours.spent_by, forgotten.values()))
    ledger.submissions[:] = [each for each in ledger.submissions if each.token not in forgotten]
