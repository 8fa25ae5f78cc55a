"""Begins a try: decides which earlier work is kept, ends the rest, and freezes the manifest."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from airflow_hpc_provider._core.engine.progress import cancelling, live_slots, mark_cancelling
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.model.defaults import job_specs, without_collecting
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Ledger, Rules, Try
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.specs import PolicySpec
from airflow_hpc_provider._core.model.validation import validated
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources.freeze import freeze
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import OutcomeUnknown

# Old jobs usually go within seconds. For those that do not, the task defers.
_WAIT_FOR_OLD_JOBS = 15


@dataclass(frozen=True)
class Declaration:
    """A stage as the user wrote it, rendered but not validated."""

    jobs: object
    job_defaults: object = None
    policy: object = None
    single: bool = False
    reuse_completed: bool = False

    def rules(self) -> Rules:
        policy = validated(PolicySpec, {} if self.policy is None else self.policy, "The policy")
        return Rules(**dict(policy))

    async def frozen(self, scheduler: Scheduler, storage: Storage) -> list[FrozenJob]:
        with without_collecting():
            specs = list(
                map(scheduler.staging.complete, job_specs(self.jobs, scheduler.site.job_defaults, self.job_defaults))
            )
            patterns = sorted({spec.remote_script for spec in specs if spec.remote_script})
            remote = await scheduler.staging.read_scripts(patterns) if patterns else {}
            return await asyncio.to_thread(freeze, specs, storage, remote, scheduler.admit, single=self.single)


def new_revision() -> str:
    return secrets.token_hex(4)


def begin_try(ledger: Ledger, current: Try) -> None:
    """Make ``current`` the try of a ledger that earlier ones have left."""
    earlier = ledger.current
    # Clearing raises max_tries, and a retry does not. A try that never opened passes the clear on.
    current.cleared = earlier.cleared or current.max_tries != earlier.max_tries
    # A task that is run again by hand can keep its number, but its jobs are an earlier try's.
    current.number = max(current.number, earlier.number + 1)
    ledger.current = current


def afresh(ledger: Ledger) -> Ledger:
    """A new stage for the same task and try."""
    current = ledger.current.model_copy(update={"cleared": False, "cancelled_at": None})
    kept = ("stage_name", "scheduler", "conn_id", "origin", "rules", "single")
    return Ledger(current=current, **{field: getattr(ledger, field) for field in kept})


async def take_stock(tracker: Tracker) -> bool:
    """Learn what became of the earlier tries' jobs. False if their files are gone."""
    ledger = tracker.ledger
    if not ledger.submissions:
        return True
    if doubt := await tracker.identify_or_abandon():
        if not ledger.current.cleared:
            raise OutcomeUnknown(doubt)
        # Clearing the task is how a user says that they have looked, and want to go on.
        tracker.log.warning("Going on after the clear, though an earlier job may exist: %s", doubt)
        for submission in ledger.unconfirmed():
            ledger.submissions.remove(submission)
    _reconsider_lost(ledger)
    try:
        await tracker.look(by=time.time())
    except StageGone:
        return False
    return ledger.gone_since is None


def _reconsider_lost(ledger: Ledger) -> None:
    """A lost job may be running after all, or have ended well. It has had its grace, so one more look decides."""
    later: set[int] = set()
    for submission in reversed(ledger.submissions):
        if lost := submission.ended.get("lost", set()) - later:
            submission.revive(lost)
            submission.doubted[0] = lost
        later |= submission.slots


def assign_slots(ledger: Ledger, jobs: Sequence[FrozenJob], earlier: Mapping[str, int]) -> None:
    """An unchanged job keeps its slot, and with it its attempts and its folder."""
    following = ledger.next_slot
    for job in jobs:
        if job.digest in earlier:
            job.slot = earlier[job.digest]
        else:
            job.slot, following = following, following + 1


async def retire(tracker: Tracker, keep: set[int]) -> bool:
    """Cancel the live jobs outside ``keep``. True once they have ended, so that new ones cannot meet them."""
    ledger = tracker.ledger
    mark_cancelling(ledger, live_slots(ledger) - keep, time.time())
    if old := cancelling(ledger):
        tracker.log.info("Cancelling an earlier try's jobs first: %s.", tracker.describe(old))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_OLD_JOBS):
                while cancelling(ledger):
                    await tracker.look()
    return not cancelling(ledger)
