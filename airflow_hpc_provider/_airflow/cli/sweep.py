"""Cancels the jobs of tasks that have ended, and removes old stage folders.

It never stores a ledger. A task can be cleared at any moment, and the ledger is then its worker's.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli.survey import OwnStage
from airflow_hpc_provider._airflow.compat import database
from airflow_hpc_provider._airflow.compat.database import TaskRow
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.staging import environments, layout
from airflow_hpc_provider._core.staging.environments import Stored
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError


class Outcome(NamedTuple):
    action: Literal["none", "cancelled", "removed", "skipped", "failed"]
    detail: str | None = None


_LONGEST_STAGE = 30 * 24 * 3600
_REVIVED = Outcome("skipped", "Its task has been cleared or changed meanwhile.")


class _Warnings:
    """A tracker's log, of which only the last complaint is wanted."""

    last: str | None = None

    def info(self, message: str, /, *args: Any) -> None:
        pass

    def warning(self, message: str, /, *args: Any) -> None:
        self.last = message % args


def orphans(stages: Sequence[OwnStage]) -> list[OwnStage]:
    return [stage for stage in stages if stage.live and stage.task_has_ended]


def last_used(stage: OwnStage) -> float | None:
    """When the folder's task or the last of its jobs ended."""
    if stage.folder is None or stage.folder.changed_at is None:
        return None
    return max(stage.folder.changed_at, (stage.row and stage.row.ended_at) or 0)


def with_old_folders(stages: Sequence[OwnStage], age: float) -> list[OwnStage]:
    now = time.time()
    return [
        stage
        for stage in stages
        if _is_done_with(stage.row) and (used := last_used(stage)) is not None and max(now - used, 0) >= age
    ]


def cancel(watcher: Watcher, stages: Sequence[OwnStage]) -> dict[str, Outcome]:
    """By stage id. All at once, so that they share their queries and one cancel command."""
    rows = database.task_rows({stage.task for stage in stages})
    due = [stage for stage in stages if _is_unchanged(stage, rows.get(stage.task))]

    async def cancel_all() -> list[Outcome]:
        return await asyncio.gather(*(cancel_stage(watcher, stage) for stage in due))

    outcomes = {stage.ledger.stage_id: _REVIVED for stage in stages}
    outcomes.update(zip((stage.ledger.stage_id for stage in due), portal.run(cancel_all()), strict=True))
    return outcomes


def remove(watcher: Watcher, stages: Sequence[OwnStage], cancelled: dict[str, Outcome]) -> dict[str, Outcome]:
    """By stage id. One by one, each straight after a last look at its task."""
    outcomes: dict[str, Outcome] = {}
    outage = None
    for stage in stages:
        stage_id = stage.ledger.stage_id
        if outage:
            outcomes[stage_id] = outage
        elif stage.live and cancelled[stage_id].action != "cancelled":
            outcomes[stage_id] = Outcome("skipped", "Its jobs may still be running.")
        else:
            try:
                outcomes[stage_id] = _remove(watcher, stage)
            except HpcError as error:
                outcomes[stage_id] = Outcome("failed", str(error))
                outage = outcomes[stage_id] if isinstance(error, ClusterUnreachable) else None
    return outcomes


def remove_secrets(watcher: Watcher, stages: Sequence[OwnStage]) -> None:
    """Those of tasks that have ended, at any age. They are listed first, so that a new try's are not among them."""
    folder = watcher.scheduler.shared_folder
    roots = {each.folder.path: each for each in stages if each.folder and each.task_has_ended}
    if folder is None or not roots:
        return
    listing = f"shopt -s nullglob; for root in {join(roots)}; do printf '%s\\0' \"$root\"/{layout.SECRETS}/*; done"
    paths = portal.run(folder.transport.run(listing)).out.decode(errors="surrogateescape").split("\0")
    owners = {path: roots[path.rsplit("/", 2)[0]] for path in paths if path}
    rows = database.task_rows({stage.task for stage in owners.values()})
    if spent := [path for path, stage in owners.items() if _is_unchanged(stage, rows.get(stage.task))]:
        reply = portal.run(folder.transport.run(f"printf '%s\\0' {join(spent)} | xargs -0 rm -f --"))
        if reply.code:
            raise HpcError(f"Could not remove the secrets of tasks that have ended: {reply.complaint}")


def evict(watcher: Watcher) -> None:
    if isinstance(folder := watcher.scheduler.staging, SharedFolder):
        portal.run(folder.evict())


def unused_environments(watcher: Watcher, stages: Sequence[OwnStage], age: float) -> list[Stored]:
    """One that a stage may still need is never among them. Of a hook's stage, only its folder can tell."""
    if (folder := watcher.scheduler.shared_folder) is None:
        return []
    now, known = time.time(), {each.folder.path: each for each in stages if each.folder}

    def is_needed(path: str, since: float) -> bool:
        stage = known.get(path)
        return bool(stage.live or not stage.task_has_ended) if stage else now - since < _LONGEST_STAGE

    return [
        each
        for each in portal.run(environments.stored(folder.transport, folder.work_dir))
        if max(now - each.used_at, 0) >= age and not any(itertools.starmap(is_needed, each.stages.items()))
    ]


def remove_environment(watcher: Watcher, environment: Stored) -> Outcome:
    folder = watcher.scheduler.shared_folder
    assert folder
    try:
        is_gone = portal.run(environments.remove(folder.transport, folder.work_dir, environment))
    except HpcError as error:
        return Outcome("failed", str(error))
    return Outcome("removed") if is_gone else Outcome("skipped", "It has been used meanwhile.")


def _remove(watcher: Watcher, stage: OwnStage) -> Outcome:
    row = database.task_rows([stage.task]).get(stage.task)
    if not _is_unchanged(stage, row) or not _is_done_with(row):
        return _REVIVED
    portal.run(watcher.scheduler.staging.remove(stage.ledger))
    return Outcome("removed")


async def cancel_stage(watcher: Watcher, stage: OwnStage) -> Outcome:
    ledger, log, now = stage.ledger.model_copy(deep=True), _Warnings(), time.time()
    ledger.current.cancelled_at = now
    tracker = Tracker(watcher, ledger, log)
    # The cancelling tries this again, and reports it.
    with contextlib.suppress(HpcError):
        await tracker.identify_or_abandon()
    # Jobs that bear the stage's tokens though the ledger does not know them, or there is no ledger any more.
    watched = {submission.native_id for submission in ledger.watched()}
    strays = [presence for presence in stage.live if presence.native_id and presence.native_id not in watched]
    ledger.submissions += [
        Submission(token=each.token, native_id=each.native_id, slots={slot}, attempt=1, try_number=1, submitted_at=now)
        for slot, each in enumerate(strays, ledger.next_slot)
    ]
    return Outcome("cancelled") if await tracker.cancel() else Outcome("failed", log.last)


def _is_done_with(row: TaskRow | None) -> bool:
    """While its run goes on, later tasks may read the folder."""
    return row is None or (row.state in ENDED_STATES and row.run_state in ENDED_STATES)


def _is_unchanged(stage: OwnStage, row: TaskRow | None) -> bool:
    """A task that has run again and ended again has other jobs than those that were seen."""
    if row is None or stage.row is None:
        return row is None
    return row.state in ENDED_STATES and (row.try_number, row.ended_at) == (stage.row.try_number, stage.row.ended_at)
