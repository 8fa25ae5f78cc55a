"""A stage in the hands of a worker or a hook: the one place that stores its ledger and submits for it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from airflow_hpc_provider._core.engine import report, try_setup
from airflow_hpc_provider._core.engine.planning import cancel_overdue
from airflow_hpc_provider._core.engine.progress import cancelling, live_slots, mark_cancelling, progress_of, stranded
from airflow_hpc_provider._core.engine.sending import Sender, postpone
from airflow_hpc_provider._core.engine.store import RESULT, Store, manifest_key, save_ledger
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, dump_manifest, load_manifest
from airflow_hpc_provider._core.model.observations import JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, OutcomeUnknown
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
        self._jobs: dict[int, FrozenJob] | None = None
        self._pinned = False

    @property
    def ledger(self) -> Ledger:
        return self.tracker.ledger

    @property
    def jobs(self) -> dict[int, FrozenJob]:
        """The manifest by slot, in the order of definition."""
        if self._jobs is None:
            revision = self.ledger.revision
            text = "[]" if revision is None else self._store.read(manifest_key(revision))
            if text is None:
                raise HpcError("The stage's manifest has been deleted from its store. Clear the task to start afresh.")
            self._jobs = {job.slot: job for job in load_manifest(text)}
        return self._jobs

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

    def statuses(self, files: Mapping[int, JobFiles] | None = None) -> list[JobStatus]:
        return report.job_statuses(self.ledger, self.jobs, files or {}, self._scheduler)

    def archive(self, result: StageExecutionResult) -> None:
        self._store.write(RESULT, result.model_dump_json())
        self.ledger.archived = True
        self.save()

    async def clean_up(self, result: StageExecutionResult) -> None:
        """Remove the stage's files if its policy says so. The result is stored first, for a try that follows."""
        if self.ledger.rules.cleanup != "on_success" or not result.success:
            return
        if self._pinned:
            self.tracker.log.warning("The stage folder is kept: XCom points to outputs in it. Give them a download_to.")
            return
        self.archive(result)
        try:
            await self._scheduler.staging.remove(self.ledger)
        except HpcError as error:
            self.tracker.log.warning("The stage's files were not removed: %s", error)

    async def abort(self, cause: str, *, patience: float | None = None) -> StageExecutionResult | None:
        """Cancel what can be reached, and say how far the stage came, if it ever began."""
        confirmed = await self.tracker.cancel(patience=patience)
        self.save()
        if self.ledger.current.opening:
            return None
        files: Mapping[int, JobFiles] = {}
        if confirmed and patience is None:
            with contextlib.suppress(HpcError, TimeoutError):
                files = await asyncio.wait_for(self._collect(), _LAST_COLLECT)
        return report.stage_result(self.ledger, self.statuses(files), cause)

    async def _watch(self) -> None:
        await self.tracker.until_worker_is_needed()

    async def _work(self, declare: Declare | None) -> StageExecutionResult | None:
        """All that can be done without waiting. An outage only postpones it, up to the site's limit."""
        while await self._advance(declare):
            if self.ledger.archived and (stored := self._store.read(RESULT)):
                return StageExecutionResult.model_validate_json(stored)
            with self._working():
                files = await self._collect()
                if progress_of(self.ledger).over:
                    return report.stage_result(self.ledger, self.statuses(files))
            if self.ledger.current.stalled_since is not None:
                break
        return None

    async def _advance(self, declare: Declare | None) -> bool:
        """Submit what is due. True if the stage is over."""
        with self._working():
            if self.ledger.current.opening and not (declare and await self._open(declare())):
                return False
            self._require_cancel_in_time()
            if held := stranded(self.ledger):
                self.tracker.log.info("%s Jobs will be sent as others end instead.", self.ledger.throttle_refusal)
                mark_cancelling(self.ledger, held, time.time())
            if progress_of(self.ledger).due or self.ledger.unconfirmed():
                await Sender(self.tracker, self._workspace(), self.jobs).send_due()
            return progress_of(self.ledger).over
        return False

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
        return Workspace(self.ledger, self._storage, self.save)

    def _require_cancel_in_time(self) -> None:
        if cancel_overdue(self.ledger, self._scheduler.site, time.time()):
            raise OutcomeUnknown(
                f"The cancelling of {self.tracker.describe(cancelling(self.ledger))} has not been confirmed. "
                "End those jobs there, then clear the task."
            )

    async def _open(self, declaration: Declaration) -> bool:
        """Can be repeated: until its last lines, the earlier manifest stays the stage's."""
        ledger, log = self.ledger, self.tracker.log
        cleared, outdated = ledger.current.cleared, ledger.revision
        ledger.rules, ledger.single = declaration.rules(), declaration.single
        jobs = await declaration.frozen(self._scheduler, self._storage)

        earlier = {}
        if not cleared or declaration.reuse_completed:
            earlier = {job.digest: slot for slot, job in self.jobs.items()}
        if ledger.archived and earlier and [job.digest for job in jobs] == list(earlier):
            ledger.current.opening = ledger.current.cleared = False
            return True
        if ledger.archived or not await try_setup.take_stock(self.tracker):
            earlier = {}
        keep = {earlier[job.digest] for job in jobs if job.digest in earlier}
        self._require_cancel_in_time()
        if not await try_setup.retire(self.tracker, set() if cleared else keep):
            return False
        if not earlier and (ledger.submissions or outdated):
            ledger = self.tracker.ledger = try_setup.afresh(ledger)
            self._jobs = None
        try_setup.assign_slots(ledger, jobs, earlier)

        slots = {job.slot for job in jobs}
        done = slots & set().union(*(sub.ended.get(COMPLETED, ()) for sub in ledger.submissions))
        live, revision = live_slots(ledger), try_setup.new_revision()
        if done or live:
            log.info("Keeping %d completed job(s) and attaching to %d live one(s).", len(done), len(live))
        if jobs:
            self.save()
            ledger.batch_limit = await self._scheduler.prepare(self._workspace(), revision, jobs)
        self._store.write(
            manifest_key(revision), dump_manifest(jobs, payloads=not self._scheduler.staging.keeps_payloads)
        )
        self._jobs = {job.slot: job for job in jobs}
        ledger.revision, ledger.slots = revision, slots
        ledger.next_slot = max(ledger.next_slot, max(slots, default=-1) + 1)
        ledger.current.adopted = live
        ledger.current.opening = ledger.current.cleared = False
        self.save()
        if outdated:
            self._store.delete(manifest_key(outdated))
        return True

    async def _collect(self) -> Mapping[int, JobFiles]:
        """A completed job whose results cannot be used has failed after all, and may then be retried."""
        attempts = [
            each for each in report.latest_attempts(self.ledger, self.jobs).values() if each.submission.native_id
        ]
        attempts.sort(key=lambda each: each.job.index)
        files = await self._scheduler.staging.collect(self._workspace(), attempts) if attempts else {}
        # The result does not wait for mere figures.
        with contextlib.suppress(ClusterUnreachable):
            await self._scheduler.add_usage(self.ledger, attempts, files)
        submissions = {submission.token: submission for submission in self.ledger.submissions}
        for each in attempts:
            left, submission = files.get(each.job.slot), submissions[each.submission.token]
            if left and left.fault and each.outcome == COMPLETED:
                submission.end({each.job.slot}, left.fault, left.message)
            elif left and each.outcome and any(output.download_to for output in each.job.outputs):
                submission.downloaded.add(each.job.slot)
        self._pinned = any(left.pinned for left in files.values())
        return files
