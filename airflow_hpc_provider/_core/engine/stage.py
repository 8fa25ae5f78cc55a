"""A stage in the hands of a worker or a hook: the one place that stores its ledger and submits for it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace

from airflow_hpc_provider._core.engine.backends import allocations, collecting, preassigned, reports, secret_files
from airflow_hpc_provider._core.engine.backends.allocations import for_scheduler
from airflow_hpc_provider._core.engine.decide.actions import Action, next_actions, spent_makers
from airflow_hpc_provider._core.engine.decide.planning import postpone
from airflow_hpc_provider._core.engine.decide.progress import (
    mark_cancelling,
    progress_of,
    stranded,
    unsettled,
)
from airflow_hpc_provider._core.engine.state import older_logs
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import RESULT, Store, restore_pack_options, save_ledger
from airflow_hpc_provider._core.engine.steps import adding, orders, reuse, settling, temporary
from airflow_hpc_provider._core.engine.steps.opening import open_try
from airflow_hpc_provider._core.engine.steps.sending import Sender
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.views import export, report, stage_result
from airflow_hpc_provider._core.engine.watch.backoff import AFTER_DENIAL
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model import whereabouts
from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import JobFiles
from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging import pickled_values
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.downloads import Undelivered
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.models.declarations import Prune
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

_LONGEST_BACKOFF = 300
_LAST_COLLECT = 60
_ORDERS_EVERY = 10
_WAIT_FOR_PRUNED = 5

Declare = Callable[[], Declaration]


class Stage:
    def __init__(self, tracker: Tracker, store: Store, storage: Storage) -> None:
        self.tracker = tracker
        self._scheduler = tracker.watcher.scheduler
        self._store = store
        self._storage = storage
        self._logs: StageLogs | None = None
        #: What the trigger has read, from ``prefetch``.
        self.read_ahead: str | None = None

    @property
    def ledger(self) -> Ledger:
        return self.tracker.ledger

    @property
    def logs(self) -> StageLogs:
        if self._logs is None or self._logs.ledger is not self.ledger:
            self._logs = StageLogs(self._store, self.ledger, self._scheduler.shared_folder)
        return self._logs

    @property
    def jobs(self) -> Mapping[int, FrozenJob]:
        return self.logs.jobs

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

    async def statuses(self, slots: Slots | None = None, *, whole: bool = False) -> list[JobStatus]:
        """In the order of definition. For ``whole`` ones, a job counts as running until it has its result."""
        logs, ledger = self.logs, self.ledger
        slots = ledger.slots if slots is None else slots
        await logs.load_jobs()
        results = await logs.results.whole() if ledger.is_listed else await export.pick(logs, slots & ledger.settled)
        known = {each.slot: each.status for each in results}
        if stage_result.has_been_removed(ledger):
            known = {slot: whereabouts.status_after_cleanup(each) for slot, each in known.items()}
        rest = report.job_statuses(
            ledger, logs.jobs, [slot for slot in slots if slot not in known], {}, self._scheduler
        )
        for slot in unsettled(ledger, progress_of(ledger)) & rest if whole else ():
            rest[slot] = rest[slot].model_copy(update={"status": "running", "reason": None, "message": None})
        return [known.get(slot) or rest[slot] for slot in logs.jobs if slot in slots]

    def archive(self, result: StageExecutionResult) -> None:
        """Mark the stage as ended. Its result is stored only if the logs cannot give it again without the cluster."""
        if not self.ledger.is_listed or self.logs.is_in_folder or not self.ledger.slots:
            self._store.write(RESULT, result.model_dump_json())
        self.ledger.archived = True
        self.save()

    def archived_result(self) -> StageExecutionResult | None:
        return older_logs.archived(self._store) if self.ledger.archived else None

    async def clean_up(self, result: StageExecutionResult) -> None:
        """Remove the stage's files if its policy says so. The result is stored first, for a try that follows."""
        if self.ledger.rules.cleanup != "on_success" or not result.success:
            return
        if self.ledger.pinned and self.ledger.is_taken:
            self.tracker.log.info("The stage folder is kept, since a later task takes files from it.")
            return
        if self.ledger.pinned:
            self.tracker.log.warning(
                "The stage folder is kept: XCom points to outputs in it. Give them a publish_to or download_to."
            )
            return
        self.archive(result)
        try:
            collecting.remove(self._scheduler, self.ledger)
            has_values = any(pickled_values.references_in(job.objectives) for job in result.job_statuses or ())
            folder = self._scheduler.shared_folder
            if folder and (result.results_location or self.logs.is_in_folder or has_values):
                await folder.empty(self.ledger)
            else:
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
        left = _LAST_COLLECT if patience is None else patience - (time.monotonic() - began)
        ledger, logs, files = self.ledger, self.logs, dict[int, JobFiles]()
        if ledger.is_listed:
            await logs.load()
        slots = stage_result.shown_slots(ledger) - ledger.settled
        with contextlib.suppress(HpcError, TimeoutError):
            async with asyncio.timeout(max(left, 0)):
                await logs.load_jobs()
                attempts = report.latest_attempts(ledger, {slot: logs.jobs[slot] for slot in slots if confirmed})
                try:
                    files |= await settling.read(ledger, self._scheduler, self._workspace(), attempts)
                except Undelivered as error:
                    files |= error.files
                self.tracker.draw_conclusions()
        rest = settling.results_of(ledger, logs.jobs, list(slots & logs.jobs), files, self._scheduler)
        if not ledger.is_listed and (left <= 0 or not logs.jobs):
            return report.counted_result(ledger, [each.status for each in rest], None, cause)
        return await stage_result.result_of(logs, self._scheduler.shared_folder, rest, cause)

    async def _watch(self) -> None:
        """Nothing can wake a worker that watches by itself, so it looks for orders now and then."""
        watching = asyncio.create_task(self.tracker.until_worker_is_needed())
        try:
            while not (await asyncio.wait([watching], timeout=_ORDERS_EVERY))[0]:
                if orders.pending(self._store, self.ledger) and self.ledger.current.stalled_since is None:
                    return
            watching.result()
        finally:
            watching.cancel()

    async def _work(self, declare: Declare | None) -> StageExecutionResult | None:
        """All that can be done without waiting. An outage only postpones it, up to the site's limit."""
        restore_pack_options(self._store, self.ledger)
        if not self.ledger.current.opening:
            if self.ledger.is_listed and not self.logs.is_in_folder:
                await self.logs.load()
            # Not at the end of a turn, when the observer still needs the ended submissions for its log.
            adding.compact(self.logs, shares_files=self._scheduler.staging.shares_files)
        while await self._advance(declare):
            if archived := self.archived_result():
                return archived
            if orders.pending(self._store, self.ledger):
                # It was given before the stored ledger showed that the stage is over.
                continue
            with self._working():
                await self.logs.load_jobs()
                await self.settle()
                if progress_of(self.ledger).over:
                    # If the trigger has read the results, the worker does not log in just to export them.
                    folder = None if self.read_ahead else self._scheduler.shared_folder
                    return await stage_result.result_of(self.logs, folder)
            if self.ledger.current.stalled_since is not None:
                break
        return None

    async def _advance(self, declare: Declare | None) -> bool:
        """Submit what is due. True if the stage is over."""
        with self._working():
            if self.ledger.current.opening:
                opened = declare and await open_try(
                    self.tracker, self.logs, self._workspace().storage, self.save, declare()
                )
                if not opened:
                    return False
                self._logs = opened
            await orders.carry_out(self.tracker, self.logs, self.save)
            self.tracker.require_cancel_in_time()
            steps: list[tuple[set[Action], Callable[[], Awaitable[None]]]] = [
                ({Action.RECALL}, self._recall),
                ({Action.RELEASE}, lambda: preassigned.release_ended(self._scheduler, self._workspace(), self.ledger)),
                ({Action.SETTLE}, self.settle),
                *([({Action.PROPOSE}, lambda: self._consult(declare()))] if declare else []),
                ({Action.CONFIRM, Action.ALLOCATE, Action.BUILD, Action.SEND, Action.SEND_AHEAD}, self._send),
                ({Action.STOP_PRUNED}, lambda: self.tracker.wait_for_cancels(_WAIT_FOR_PRUNED)),
                ({Action.DISMISS}, lambda: allocations.dismiss(self._scheduler, self.ledger)),
                ({Action.REMOVE_TEMPORARY}, self._remove_temporary),
            ]
            actions = self._next_actions()
            while True:
                for causes, step in steps:
                    if causes & actions:
                        await step()
                        actions = self._next_actions()
                await secret_files.remove_spent(self._scheduler, self.ledger)
                if Action.SETTLE not in actions and not (declare and Action.PROPOSE in actions):
                    return Action.FINISH in actions
                if (
                    Action.PROPOSE in actions
                    and progress_of(self.ledger).ended.get("rejected", Slots()) - self.ledger.settled
                ):
                    # No poll lies between a refusal and the next proposal, which may be refused too.
                    await asyncio.sleep(self._scheduler.site.min_poll_interval)
        return False

    def _next_actions(self) -> set[Action]:
        self.tracker.draw_conclusions()
        return next_actions(self.ledger, progress_of(self.ledger))

    async def _recall(self) -> None:
        self.tracker.log.info("%s Jobs will be sent as others end instead.", self.ledger.throttle_refusal)
        mark_cancelling(self.ledger, stranded(self.ledger), time.time())

    async def _send(self) -> None:
        ledger = self.ledger
        due = progress_of(ledger).due
        if due and ledger.after and not self._scheduler.staging.shares_files:
            # A parent's files may not have come back, which only reading them shows.
            await self.settle()
        if due or ledger.unconfirmed():
            await self.logs.load_jobs()
        if ledger.quorums:
            await reuse.take_after_gaps(self.tracker, self.logs, self._workspace(), due)
        await Sender(self.tracker, self._workspace(), self.jobs).send_due()

    async def _remove_temporary(self) -> None:
        # Reading a child's results may yet fail it, and its retry needs its inputs.
        await self.settle()
        await self.logs.load_jobs()
        if makers := spent_makers(self.ledger, progress_of(self.ledger)):
            self.save()
            await temporary.remove(self.tracker, self.logs, makers)

    async def settle(self) -> None:
        """Give the jobs that will not run again their results."""
        await settling.settle(self.tracker, self.logs, self._workspace(), self.read_ahead)

    async def _consult(self, declaration: Declaration) -> None:
        """What ``propose`` returned, and how far it has read, go into one write of the ledger."""
        search = self.ledger.search
        search.proposing = declaration.propose is not None
        given = self.ledger.logs.results.entries
        # A verdict that has been given is final, whatever happens next.
        self.save()
        running = progress_of(self.ledger).running
        mark = await reports.mark(self._scheduler, self.ledger, running)
        mask = secret_files.mask_for(self.ledger, self._storage)
        reported = await reports.read(self._scheduler, self.ledger, running, mask) if mark else {}
        wishes = await adding.ask(self.logs, declaration.propose, reported) if declaration.propose else []
        if wishes is None:
            self.tracker.log.info("propose has stopped the stage.")
            adding.stop(self.ledger)
        elif jobs := [each for each in wishes if not isinstance(each, Prune)]:
            added = replace(declaration, jobs=jobs, jobs_from=None)
            await adding.add(self.tracker, self.logs, self._workspace(), added)
        if pruned := adding.prune(self.logs, [each for each in wishes or () if isinstance(each, Prune)]):
            self.tracker.log.info("Pruning %s.", report.defused(report.some_names(self.jobs, pruned)))
        search.asked_at, search.reports_mark, search.has_reports = time.time(), mark, False
        search.answered = given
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
            self.tracker.record_outage(error)
            current.stalled_since = current.stalled_since or time.time()
            first = AFTER_DENIAL if isinstance(error, AccessDenied) else self._scheduler.site.min_poll_interval
            postpone(self.ledger, first, max(first, _LONGEST_BACKOFF), time.time())
        else:
            current = self.ledger.current
            current.stalled_since = None
            if current.not_before == began:
                current.not_before = 0
        self.ledger.current.worked_at = time.time()
        self.save()

    def _workspace(self) -> Workspace:
        return Workspace(self.ledger, replace(self._storage, sender=self.ledger.identity), self.save)
