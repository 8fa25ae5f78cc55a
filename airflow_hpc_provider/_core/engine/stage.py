"""A stage in the hands of a worker or a hook: the one place that stores its ledger and submits for it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from airflow_hpc_provider._core.engine import dealing, growing, reading_ahead, report, results, secret_files
from airflow_hpc_provider._core.engine.large import large_manifest, large_results
from airflow_hpc_provider._core.engine.manifest_setup import open_try
from airflow_hpc_provider._core.engine.packing import demand, returns
from airflow_hpc_provider._core.engine.packing.allocations import for_scheduler
from airflow_hpc_provider._core.engine.progress import (
    awaits_proposal,
    mark_cancelling,
    progress_of,
    stranded,
    unreported,
)
from airflow_hpc_provider._core.engine.roster import Roster
from airflow_hpc_provider._core.engine.sending import Sender, postpone
from airflow_hpc_provider._core.engine.store import RESULT, Store, save_ledger
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.downloads import Undelivered
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

_LONGEST_BACKOFF = 300
_AFTER_DENIAL = 600
_LAST_COLLECT = 60

Declare = Callable[[], Declaration]


class Stage:
    def __init__(self, tracker: Tracker, store: Store, storage: Storage) -> None:
        self.tracker = tracker
        self._scheduler = tracker.watcher.scheduler
        self._store = store
        self._storage = storage
        self._roster: Roster | None = None
        #: What has been read of ended attempts before the stage's end, by token and slot.
        self._files: dict[tuple[str, int], JobFiles] = {}
        #: Of a large stage that has been collected: its first failures, and where all its results are.
        self._failures: list[JobStatus] = []
        self._location: str | None = None
        #: What the trigger has read, from ``reading_ahead``.
        self.read_ahead: str | None = None

    @property
    def ledger(self) -> Ledger:
        return self.tracker.ledger

    @property
    def roster(self) -> Roster:
        if self._roster is None or self._roster.ledger is not self.ledger:
            self._roster = Roster(self._store, self.ledger)
        return self._roster

    @property
    def jobs(self) -> Mapping[int, FrozenJob]:
        return self.roster.jobs

    def save(self, *sending: SubmissionRef) -> None:
        tokens, now = {each.token for each in sending}, time.time()
        for submission in self.ledger.submissions:
            if submission.token in tokens:
                submission.submitted_at = now
        save_ledger(self._store, self.ledger)

    async def run(
        self, declare: Declare | None = None, *, until: Callable[[], bool] = lambda: False
    ) -> StageExecutionResult | None:
        """Work and watch in turn, to the stage's end. None if ``until()`` is true when there is only watching to do.

        ``declare()`` gives the jobs, should the try have yet to be opened.
        """
        while (result := await self._work(declare)) is None and not until():
            await self._watch()
        return result

    async def load_jobs(self) -> None:
        """Until then, a large stage seems to have none."""
        await large_manifest.load(self.roster, self._scheduler)

    def statuses(self, *, whole: bool = False) -> list[JobStatus]:
        """With all that has been read so far. For ``whole`` ones, a job counts as running until it has been read."""
        if self.ledger.large:
            return []
        known = {each.slot: each.status for each in self.roster.reports}
        rest = {slot: job for slot, job in self.jobs.items() if slot not in known}
        known |= report.job_statuses(self.ledger, self.jobs, rest, self._read(rest), self._scheduler)
        for each in self._unread() if whole else ():
            known[each.job.slot] = known[each.job.slot].model_copy(
                update={"status": "running", "reason": None, "message": None}
            )
        return [known[slot] for slot in self.jobs]

    def archive(self, result: StageExecutionResult) -> None:
        """The reports, where every job has one, are the result."""
        if self.ledger.growth is None or not self.ledger.slots <= self.ledger.settled:
            self._store.write(RESULT, result.model_dump_json())
        self.ledger.archived = True
        self.save()

    def archived_result(self) -> StageExecutionResult | None:
        stored = self._store.read(RESULT) if self.ledger.archived else None
        return StageExecutionResult.model_validate_json(stored) if stored else None

    async def clean_up(self, result: StageExecutionResult) -> None:
        """Remove the stage's files if its policy says so. The result is stored first, for a try that follows."""
        if self.ledger.rules.cleanup != "on_success" or not result.success:
            return
        if self.ledger.pinned:
            self.tracker.log.warning("The stage folder is kept: XCom points to outputs in it. Give them a download_to.")
            return
        self.archive(result)
        try:
            returns.remove(self._scheduler, self.ledger)
            await self._scheduler.staging.remove(for_scheduler(self.ledger))
        except HpcError as error:
            self.tracker.log.warning("The stage's files were not removed: %s", error)

    async def abort(self, cause: str, *, patience: float | None = None) -> StageExecutionResult | None:
        """Cancel what can be reached, and say how far the stage came, if it ever began."""
        began = time.monotonic()
        confirmed = await self.tracker.cancel(patience=patience)
        self.save()
        if self.ledger.current.opening:
            return None
        files: Mapping[int, JobFiles] = {}
        left = _LAST_COLLECT if patience is None else patience - (time.monotonic() - began)
        if confirmed and left > 0:
            with contextlib.suppress(HpcError, TimeoutError):
                try:
                    files = await asyncio.wait_for(self._collect(whole=False), left)
                except Undelivered as error:
                    files = {} if self.ledger.large else error.files
        return self._result(files, cause)

    async def _watch(self) -> None:
        await self.tracker.until_worker_is_needed()

    async def _work(self, declare: Declare | None) -> StageExecutionResult | None:
        """All that can be done without waiting. An outage only postpones it, up to the site's limit."""
        # The observer has been shown the last turn's endings by now.
        if not self.ledger.current.opening:
            growing.compact(self.roster, shares_files=self._scheduler.staging.shares_files)
        while await self._advance(declare):
            if archived := self.archived_result():
                return archived
            with self._working():
                files = await self._collect()
                if progress_of(self.ledger).over:
                    return self._result(files)
            if self.ledger.current.stalled_since is not None:
                break
        return None

    async def _advance(self, declare: Declare | None) -> bool:
        """Submit what is due. True if the stage is over."""
        with self._working():
            if self.ledger.current.opening:
                opened = declare and await open_try(
                    self.tracker, self._store, self._workspace().storage, self.save, declare()
                )
                if not opened:
                    return False
                self._roster = opened
            ledger = self.ledger
            self.tracker.require_cancel_in_time()
            if held := stranded(ledger):
                self.tracker.log.info("%s Jobs will be sent as others end instead.", ledger.throttle_refusal)
                mark_cancelling(ledger, held, time.time())
            while True:
                await dealing.release_ended(self._scheduler, self._workspace(), ledger)
                self.tracker.draw_conclusions()
                await self._settle()
                if declare and awaits_proposal(ledger, progress_of(ledger)):
                    await self._consult(declare())
                progress = progress_of(ledger)
                if progress.due and ledger.after and not self._scheduler.staging.shares_files:
                    # A parent's files may not have come back, which only reading them shows.
                    await self._read_ended()
                if progress.due or ledger.unconfirmed():
                    await self.load_jobs()
                if progress.due or progress.waiting or ledger.unconfirmed() or demand.allocations_due(ledger):
                    await Sender(self.tracker, self._workspace(), self.jobs).send_due()
                    progress = progress_of(ledger)
                await secret_files.remove_spent(self._scheduler, ledger)
                unanswered = awaits_proposal(ledger, progress)
                if not unreported(ledger, progress) and not (declare and unanswered):
                    return progress.over and not unanswered
                if unanswered and progress.ended.get("rejected", Slots()) - ledger.settled:
                    # No poll lies between a refusal and the next proposal, which may be refused too.
                    await asyncio.sleep(self._scheduler.site.min_poll_interval)
        return False

    async def _settle(self) -> None:
        """In a stage that grows, make the verdicts on the ended jobs final."""
        ledger = self.ledger
        if unreported(ledger, progress_of(ledger)):
            await self._read_ended()
            jobs = {slot: self.jobs[slot] for slot in sorted(unreported(ledger, progress_of(ledger)))}
            files = self._read(jobs)
            statuses = report.job_statuses(ledger, self.jobs, jobs, files, self._scheduler)
            self.roster.report([results.report_of(slot, each, files.get(slot)) for slot, each in statuses.items()])
            self._files = {key: left for key, left in self._files.items() if key[1] not in jobs}

    async def _consult(self, declaration: Declaration) -> None:
        """What ``propose`` returned, and how far it has read, go into one write of the ledger."""
        growth = self.ledger.growth
        assert growth
        growth.proposing = declaration.propose is not None
        reported = growth.reported
        # A verdict that has been given is final, whatever happens next.
        self.save()
        jobs = await growing.ask(self.roster, declaration.propose) if declaration.propose else []
        if jobs is None:
            self.tracker.log.info("propose has stopped the stage.")
            growing.stop(self.ledger)
        elif jobs:
            await growing.add(self.roster, self._scheduler, self._workspace(), replace(declaration, jobs=jobs))
        growth.answered = reported
        self.save()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Stores the ledger afterwards, and turns an outage into a postponement."""
        began = self.ledger.current.not_before
        try:
            yield
        except ClusterUnreachable as error:
            # Before any job exists, these are mistakes in the connection, and waiting would only hide them.
            if isinstance(error, AccessDenied | UnknownHost) and not self.ledger.submissions:
                raise
            current = self.ledger.current
            self.tracker.endure(error)
            current.stalled_since = current.stalled_since or time.time()
            first = _AFTER_DENIAL if isinstance(error, AccessDenied) else self._scheduler.site.min_poll_interval
            postpone(self.ledger, first, max(first, _LONGEST_BACKOFF))
        else:
            current = self.ledger.current
            current.stalled_since = None
            if current.not_before == began:
                current.not_before = 0
        self.ledger.current.worked_at = time.time()
        self.save()

    def _workspace(self) -> Workspace:
        return Workspace(self.ledger, replace(self._storage, sender=self.ledger.identity), self.save)

    async def _read_ended(self) -> None:
        """Read what the jobs that have ended since the last time left, in one batch."""
        attempts = self._unread()
        final = self.ledger.growth is not None
        files = await results.collect(self.roster, self._scheduler, self._workspace(), attempts, final=final)
        self._files |= {
            (each.submission.token, each.job.slot): files.get(each.job.slot, JobFiles()) for each in attempts
        }
        self.tracker.draw_conclusions()

    def _unread(self) -> list[Attempt]:
        ended = Slots.joined(progress_of(self.ledger).ended.values()) - self.ledger.settled
        attempts = report.latest_attempts(self.ledger, {slot: self.jobs[slot] for slot in ended})
        return [e for e in attempts if e.submission.native_id and (e.submission.token, e.job.slot) not in self._files]

    def _read(self, jobs: Mapping[int, FrozenJob]) -> dict[int, JobFiles]:
        attempts = report.latest_attempts(self.ledger, jobs) if self._files else ()
        return {e.job.slot: left for e in attempts if (left := self._files.get((e.submission.token, e.job.slot)))}

    async def _collect(self, *, whole: bool = True) -> Mapping[int, JobFiles]:
        """All jobs without a report together, so that they share the limits of a stage fairly."""
        if self.ledger.large:
            await self.load_jobs()
            reader = self.roster, self._scheduler, self._workspace()
            self._location = await large_results.write(*reader) if whole else None
            self._failures = await large_results.read(*reader, large_results.first_failures(self.roster))
            return {}
        jobs = {slot: self.jobs[slot] for slot in self.ledger.slots - self.ledger.settled}
        attempts = report.latest_attempts(self.ledger, jobs)
        if known := reading_ahead.adopted(self.read_ahead, attempts):
            return known
        files = await results.collect(self.roster, self._scheduler, self._workspace(), attempts, final=True)
        self.tracker.draw_conclusions()
        return files

    def _result(self, files: Mapping[int, JobFiles], cause: str | None = None) -> StageExecutionResult:
        ledger, roster = self.ledger, self.roster
        if ledger.large:
            return report.large_result(ledger, self._failures, self._location, cause)
        reports = {each.slot: each for each in roster.reports if each.slot in ledger.slots}
        rest = {slot: job for slot, job in self.jobs.items() if slot not in reports}
        own = report.job_statuses(ledger, self.jobs, rest, files, self._scheduler)
        statuses, pinned = list(own.values()), any(left.pinned for left in files.values())
        if reports:
            reports |= {slot: results.report_of(slot, each, files.get(slot)) for slot, each in own.items()}
            fitted = results.within_limits([reports[slot] for slot in self.jobs])
            statuses, pinned = [each.status for each in fitted], any(each.pinned for each in fitted)
        ledger.pinned = pinned and ledger.rules.cleanup != "never"
        dropped = {self.jobs[slot].name for slot in ledger.growth.dropped & ledger.slots} if ledger.growth else ()
        return report.stage_result(ledger, statuses, cause, dropped)
