"""Follows one stage without submitting for it: all that a trigger does, and part of what a worker does."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Set
from typing import Any, Protocol

from airflow_hpc_provider._core.engine.backends import builds, polling, reports, secret_files
from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.engine.decide.actions import cancel_overdue, needs_worker
from airflow_hpc_provider._core.engine.decide.dependencies import withdraw_descendants
from airflow_hpc_provider._core.engine.decide.progress import (
    accept,
    cancelling,
    live_ids,
    live_slots,
    progress_of,
    withdraw,
)
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.answers import Accepted, Unknown
from airflow_hpc_provider._core.model.faults import (
    AccessDenied,
    CredentialExpired,
    StageGone,
    UnknownFormat,
    UnreadableReply,
)
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import RECALLED, UPSTREAM_FAILED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, OutcomeUnknown

_GRACES_FOR_GARBAGE = 10


class Log(Protocol):
    def info(self, message: str, /, *args: Any) -> Any: ...
    def warning(self, message: str, /, *args: Any) -> Any: ...


class Observer:
    """Is told what happens to a stage. It must not raise."""

    async def seen(self, ledger: Ledger, observations: Mapping[int, Observation], watcher: Watcher) -> None:
        """After each look, which the ledger already reflects."""

    def submitted(self, ledger: Ledger, jobs: int) -> None:
        """After the scheduler has accepted some jobs."""

    def outage(self, ledger: Ledger) -> None:
        """When the cluster is first found out of reach."""


class Tracker:
    def __init__(self, watcher: Watcher, ledger: Ledger, log: Log, observer: Observer | None = None) -> None:
        self.watcher = watcher
        self.ledger = ledger
        self.log = log
        self.observer = observer or Observer()
        self._outage_since: float | None = None
        self._denied = False
        self._credentials = watcher.scheduler.credentials_stamp()

    async def look(self, *, by: float | None = None) -> None:
        """Wait for one look. Raises what kept it from being had, unless that may still be a passing fault."""
        ledger = self.ledger
        try:
            observations = await self.watcher.look(ledger, by=by)
        except StageGone:
            now = ledger.looked_at = time.time()
            ledger.gone_since = ledger.gone_since or now
            if now >= ledger.gone_since + self.watcher.scheduler.site.grace_period or not live_slots(ledger):
                raise
            return
        ledger.gone_since = ledger.current.unreadable_since = None
        if ledger.current.stalled_since and (stamp := self.watcher.scheduler.credentials_stamp()) != self._credentials:
            # The worker that could not log in need not wait any longer.
            self._credentials, ledger.current.not_before = stamp, 0
        # A poll may be answered while what the worker has to do still fails.
        if self._outage_since is not None and not ledger.current.stalled_since:
            self.log.info("%s answers again.", self.watcher.scheduler.title)
        self._outage_since = None
        self.draw_conclusions()
        await builds.look(self.watcher.scheduler, ledger, time.time())
        await secret_files.remove_spent(self.watcher.scheduler, ledger)
        await self._notice_reports()
        await self.observer.seen(ledger, observations, self.watcher)

    async def _notice_reports(self) -> None:
        ledger, search = self.ledger, self.ledger.search
        if search.proposing and not search.has_reports and time.time() >= search.asked_at + ledger.rules.poll_interval:
            mark = await reports.mark(self.watcher.scheduler, ledger, progress_of(ledger).running)
            search.has_reports = mark not in (0, search.reports_mark)

    def draw_conclusions(self) -> None:
        """Mark the jobs that others' failures have made pointless."""
        ledger = self.ledger
        if not ledger.current.opening:
            withdraw_descendants(ledger, time.time())
        if ledger.rules.fail_fast and not ledger.current.opening and ledger.current.withdrawn != ledger.slots:
            progress = progress_of(ledger)
            if progress.hopeless and progress.unfinished:
                self.log.warning("Too many jobs have failed and fail_fast is set, so the rest are cancelled.")
                withdraw(ledger, ledger.slots, time.time())
        autoscale.conclude(ledger, time.time())

    async def until_worker_is_needed(self) -> None:
        """Waits outages out, up to the site's limit."""
        while not self.needs_worker():
            try:
                await self.look(by=self._next_appointment())
            except ClusterUnreachable as error:
                self.record_outage(error)

    def record_outage(self, error: ClusterUnreachable) -> None:
        """Log an outage once, and raise when it has lasted too long."""
        now, limit = time.time(), self.watcher.scheduler.site.outage_limit
        current = self.ledger.current
        denied = isinstance(error, AccessDenied | CredentialExpired)
        stalled, unreadable = current.stalled_since, current.unreadable_since
        current.unreadable_since = (unreadable or now) if isinstance(error, UnreadableReply) else None
        if current.unreadable_since:
            limit = min(limit, _GRACES_FOR_GARBAGE * self.watcher.scheduler.site.grace_period)
            if now - current.unreadable_since >= limit:
                raise UnknownFormat(
                    f"For {limit:g} s, {self.watcher.scheduler.title} has answered in a way that this release of "
                    f"airflow-hpc-provider cannot read. {sentence(error)} No job was cancelled, and the next try will "
                    "attach to them. Run `airflow hpc check`, look for a site's wrapper around the scheduler's "
                    "commands, or upgrade the provider."
                )
        if self._outage_since is None:
            self._outage_since = stalled or now
            if stalled is None:
                self.log.warning("%s Waiting for up to %g s; the jobs are unaffected.", sentence(error), limit)
                self.observer.outage(self.ledger)
        elif (denied and not self._denied) or (current.unreadable_since and not unreadable):
            # Unlike the outage that they follow, these may not pass by themselves.
            self.log.warning("%s", error)
        self._denied = denied
        if not current.unreadable_since and now - self._outage_since >= limit:
            raise ClusterUnreachable(
                f"{self.watcher.scheduler.title} has been out of reach for longer than the connection's "
                f"outage_limit of {limit:g} s. {error}"
            )

    async def find(self, submission: Submission, *, abandon: bool) -> Accepted | Unknown | None:
        """Look up a submission whose reply was lost, and write what is found into the ledger."""
        found = await polling.find(self.watcher.scheduler, self.ledger, submission, abandon=abandon)
        if isinstance(found, Accepted):
            accept(submission, found)
        elif found is None and abandon:
            self.ledger.submissions.remove(submission)
        return found

    async def identify_or_abandon(self) -> str | None:
        """Settle the submissions whose reply was lost, so that none can start behind our back. Says why not."""
        found = [await self.find(submission, abandon=True) for submission in self.ledger.unconfirmed()]
        return next((each.reason for each in found if isinstance(each, Unknown)), None)

    async def cancel(self, slots: Set[int] | None = None, *, patience: float | None = None) -> bool:
        """Cancel some jobs, or all, and say whether that was confirmed in time. Never raises ``HpcError``."""
        ledger, site = self.ledger, self.watcher.scheduler.site
        ledger.current.closed |= slots is None and ledger.gives_early
        slots = ledger.slots | live_slots(ledger) if slots is None else slots
        withdraw(ledger, slots, time.time())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(builds.stop_needless(self.watcher.scheduler, ledger, time.time()), patience)
        if not cancelling(ledger):
            await self._remove_secrets(patience)
            return True
        marked = [(sub, sub.cancelling & sub.live) for sub in ledger.submissions if sub.cancelling]
        allocations = Slots.joined(submission.slots for submission, _ in ledger.allocations())
        why = "the scheduler still lists them"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience or max(2 * site.grace_period, 30)):
                why = await self._confirm_cancel() or why
        await self._remove_secrets(patience)
        if left := cancelling(ledger):
            self.log.warning("The cancelling of %s is unconfirmed: %s", self.describe(left), why)
        elif lost := [str(sub.native_id) for sub, slots in marked if slots & sub.ended.get("lost", set())]:
            title = self.watcher.scheduler.title
            self.log.warning("No cancel was sent for %s: %s does not list them as ours.", ", ".join(lost), title)
        else:
            stopped = Slots.joined(
                slots & sub.ended_by(["cancelled", RECALLED, UPSTREAM_FAILED]) for sub, slots in marked
            )
            count = len(stopped - allocations)
            self.log.info("Cancelled %d job(s) on %s, confirmed.", count, self.watcher.scheduler.title)
            return True
        return False

    async def wait_for_cancels(self, seconds: float) -> None:
        """Send those that the ledger asks for. Any that take longer are left to the next looks."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while cancelling(self.ledger):
                    await self.look()

    def require_cancel_in_time(self) -> None:
        if cancel_overdue(self.ledger, self.watcher.scheduler.site, time.time()):
            raise OutcomeUnknown(
                f"The cancelling of {self.describe(cancelling(self.ledger))} has not been confirmed. "
                "End those jobs there, then clear the task."
            )

    def describe(self, slots: Slots) -> str:
        return f"{live_ids(self.ledger, slots)} on {self.watcher.scheduler.title}"

    async def _remove_secrets(self, patience: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(secret_files.remove_spent(self.watcher.scheduler, self.ledger), patience)

    async def _confirm_cancel(self) -> str | None:
        """Returns why it gave up."""
        ledger, failures = self.ledger, 0
        while cancelling(ledger):
            try:
                doubt = await self.identify_or_abandon()
                if any(sub.cancelling & sub.live for sub in ledger.watched()):
                    await self.look()
                elif cancelling(ledger):
                    return doubt
            except ClusterUnreachable as error:
                failures += 1
                if failures >= 5 or isinstance(error, AccessDenied):
                    return str(error)
                await asyncio.sleep(failures / 2)
            except HpcError as error:
                return str(error)
        return None

    def needs_worker(self, *, gather: bool = True) -> bool:
        """Without ``gather``, also for jobs that have only just become due."""
        ledger, scheduler = self.ledger, self.watcher.scheduler
        # A worker that found the cluster out of reach is woken only once a look has got through.
        if ledger.current.stalled_since is not None and ledger.looked_at <= ledger.current.worked_at:
            return False
        return needs_worker(
            ledger, progress_of(ledger), scheduler.throttles, scheduler.site, time.time(), gather=gather
        )

    def _next_appointment(self) -> float | None:
        current, now = self.ledger.current, time.time()
        rest = current.worked_at + self.ledger.rules.poll_interval
        has_due_jobs = max(rest, current.probe_at) > now and progress_of(self.ledger).due
        moments = [current.not_before, *([rest, current.probe_at] if has_due_jobs else [])]
        return min((moment for moment in moments if moment > now), default=None)


def sentence(said: object) -> str:
    return str(said).rstrip(".") + "."
