"""Stages that are kept in a folder, where threads and processes take turns at them. All runs on one event loop."""

import asyncio
import contextlib
import json
import math
import re
import time
from collections.abc import AsyncIterator, Iterable, Set
from pathlib import Path

from airflow_hpc_provider._core.engine.decide.poll_schedule import FIRST_LOOK
from airflow_hpc_provider._core.engine.decide.progress import awaits_proposal, progress_of, stage_status
from airflow_hpc_provider._core.engine.stage import Declare, Stage
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import LEDGER, RESULT, FolderStore, ledger_text, load_ledger
from airflow_hpc_provider._core.engine.steps import adding, offers
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.engine.watch.tracker import Log, Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import StageGone, UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult, StageStatus

_NEVER_SENT = "The stage was never sent: the process that was submitting it has ended. Submit it again."
# Each holds its lock file open, and a process may have as few as 1,024.
_CANCELS_AT_ONCE = 200


class SharedStage(Stage):
    """Between turns it is watched in the background, so a check seldom needs a poll of its own."""

    def __init__(self, tracker: Tracker, store: FolderStore, storage: Storage) -> None:
        super().__init__(tracker, store, storage)
        self._folder = store
        self._turn = asyncio.Lock()
        #: The ledger in the folder, when this process last read or wrote it.
        self._stored: str | None = None
        self._watching: asyncio.Task[None] | None = None
        self._watched_since = math.inf
        #: Only the process that began a stage has its ``propose``.
        self._declare: Declare | None = None

    @property
    def is_held(self) -> bool:
        return self._turn.locked()

    def save(self, *sending: SubmissionRef) -> None:
        if sending or ledger_text(self.ledger) != self._stored:
            super().save(*sending)
            self._stored = ledger_text(self.ledger)

    async def submit(self, declaration: Declaration) -> None:
        """In one turn, so that whoever next finds the try still opening knows that it never will be opened."""
        async with self._holding():
            self._declare = (lambda: declaration) if declaration.propose else None
            sender = Stage(self.tracker, self._store, self._storage)
            await sender.run(lambda: declaration, until=self._is_submitted)
            self._logs = sender.logs

    def _is_submitted(self) -> bool:
        current = self.ledger.current
        return not (current.opening or current.building or self.ledger.unconfirmed())

    async def add(self, jobs: object) -> None:
        async with self._holding():
            ledger = self.ledger
            declaration = Declaration(jobs, {"working_dir": ledger.working_dir} if ledger.working_dir else None)
            if ledger.archived or ledger.current.opening:
                self._require_files()
            if jobs == []:
                return
            self._give_early()
            self.stop_watching()
            # Each submission puts the next look off, so a stream of them would see no job end.
            is_overdue = time.time() > ledger.looked_at + min(ledger.rules.poll_interval, FIRST_LOOK)
            if is_overdue and any(ledger.watched()) and self.tracker.watcher.is_rested(ledger):
                with contextlib.suppress(ClusterUnreachable):
                    await self.tracker.look(by=time.time())
            await adding.add(self.tracker, self.logs, self._workspace(), declaration)
            self._store.delete(RESULT)
            ledger.archived = False
            self.save()
            await Stage._work(self, self._declare)
            self.keep_watching()

    async def ended_since(self, count: int) -> list[JobStatus] | None:
        """Waits for final verdicts beyond the first ``count``. None when the stage has ended with no more."""
        async with self._holding():
            self._give_early()
            await self.logs.load_jobs()
        if self.ledger.logs.results.entries <= count:
            await self.run(until=lambda: self.ledger.logs.results.entries > count)
        async with self._holding():
            return [each.status for each in await self.logs.results.since(count)] or None

    async def read_ended(self) -> None:
        """So that ``statuses`` knows what the ended jobs left. An outage only puts that off."""
        async with self._holding():
            if not self.ledger.current.opening and self.ledger.current.stalled_since is None:
                with contextlib.suppress(ClusterUnreachable):
                    await self.settle()
                if self._watching and self.tracker.needs_worker():
                    self.stop_watching()

    async def load_jobs(self) -> None:
        async with self._holding():
            await self.logs.load_jobs()

    async def slots_named(self, job_id: str) -> Slots:
        await self.load_jobs()
        return Slots(slot for slot, job in self.jobs.items() if job_id in (report.job_id(self.ledger, job), job.name))

    async def statuses(self, slots: Slots | None = None, *, whole: bool = False) -> list[JobStatus]:
        async with self._holding():
            return await super().statuses(slots, whole=whole)

    def _give_early(self) -> None:
        if not self.ledger.gives_early:
            self.stop_watching()
            self.ledger.gives_early = True

    def _require_files(self) -> None:
        ledger = self.ledger
        whole = progress_of(ledger).completed == len(ledger.slots - ledger.search.dropped)
        if ledger.revision is None or (ledger.rules.cleanup == "on_success" and whole and not ledger.pinned):
            raise InvalidStage(f"Stage {ledger.stage_id} has been cleaned up and takes no more jobs. Submit a new one.")

    async def check(self, *, afresh: bool = False) -> StageExecutionResult | None:
        """Do what is due. It waits for a look only if the last is out of date, or with ``afresh``."""
        async with self._holding():
            ledger, now = self.ledger, time.time()
            self.keep_watching()
            outdated = afresh or ledger.looked_at < max(self._watched_since, now - 2 * ledger.rules.poll_interval)
            if outdated and any(ledger.watched()) and self.tracker.watcher.is_rested(ledger):
                try:
                    await self.tracker.look(by=now)
                except ClusterUnreachable as error:
                    # It would raise the same at the next turn, when the outage may be over.
                    self.stop_watching()
                    self.tracker.record_outage(error)
                    ledger.current.stalled_since = ledger.current.stalled_since or now
                    return None
            if any(ledger.watched()) and ledger.looked_at > (ledger.current.stalled_since or 0):
                ledger.current.stalled_since = None
            result = await self._take_turn(gather=False)
            self.keep_watching()
            return result

    async def cancel(self, slots: Set[int] | None = None) -> bool:
        """False if they had all ended, or the cancel was not confirmed."""
        async with self._holding():
            self.stop_watching()
            progress = progress_of(self.ledger)
            unfinished = progress.unfinished
            self.ledger.current.closed |= slots is None and self.ledger.gives_early
            if not (unfinished if slots is None else slots & unfinished) or not await self.tracker.cancel(slots):
                return False
            return slots is None or bool(
                slots & (progress.due | progress.waiting | progress_of(self.ledger).ended.get("cancelled", Slots()))
            )

    def keep_watching(self) -> None:
        if self._watching is None and any(self.ledger.watched()):
            self._start_watching()

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._watching = None

    def _start_watching(self) -> asyncio.Task[None]:
        self._watched_since = min(self._watched_since, time.time())
        self._watching = asyncio.create_task(self.tracker.until_worker_is_needed())
        # Its error is for the next turn, and there may be none.
        self._watching.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._watching

    async def _watch(self) -> None:
        if self._declare is None and awaits_proposal(self.ledger, progress_of(self.ledger)):
            await asyncio.sleep(self._scheduler.site.min_poll_interval)
        elif not self.is_held:
            await asyncio.wait([self._watching or self._start_watching()])

    async def _work(self, declare: Declare | None) -> StageExecutionResult | None:
        async with self._holding():
            return await self._take_turn(gather=True)

    async def _take_turn(self, *, gather: bool) -> StageExecutionResult | None:
        ledger, watching = self.ledger, self._watching
        if watching and watching.done():
            self._watching = None
            watching.result()
        elif any(ledger.watched()) and not self.tracker.needs_worker(gather=gather):
            return None
        self.stop_watching()
        if ledger.current.opening and not ledger.submissions:
            ledger.current.opening = False
            self.archive(report.stage_result(ledger, [], _NEVER_SENT))
            with contextlib.suppress(HpcError):
                await self._scheduler.staging.remove(ledger)
        result = await super()._work(self._declare) if time.time() >= ledger.current.not_before else None
        if result and not ledger.archived:
            try:
                await offers.write(self.logs, self._scheduler, result)
            except HpcError as error:
                self.tracker.log.warning("The stage's list of reusable jobs was not stored: %s", error)
            self.archive(result)
            await self.clean_up(result)
        return result

    @contextlib.asynccontextmanager
    async def _holding(self) -> AsyncIterator[None]:
        async with self._turn, self._folder.lock():
            if (stored := self._store.read(LEDGER)) not in (None, self._stored):
                # Another process has had a turn, and what it wrote outranks what has been seen here.
                self.stop_watching()
                self.tracker.ledger, self._stored = Ledger.load(json.loads(str(stored))), stored
                self._watched_since = math.inf
            try:
                yield
            except StageGone as error:
                # As a task does: nothing that the jobs go on to do could be read.
                self.stop_watching()
                await self.tracker.cancel()
                raise HpcError(str(error)) from error
            finally:
                self.save()


class SharedStages:
    """Those of one connection. They share a watcher, and with it a login and each poll."""

    def __init__(self, watcher: Watcher, state_dir: Path, scheduler: str, conn_id: str | None, log: Log) -> None:
        self.watcher = watcher
        self._state_dir, self._scheduler, self._conn_id, self._log = state_dir, scheduler, conn_id, log
        self._known: dict[str, SharedStage] = {}

    @property
    def is_empty(self) -> bool:
        return not self._known

    async def submit(
        self, stage_id: str, name: str, declaration: Declaration, storage: Storage, working_dir: str | None
    ) -> None:
        ledger = Ledger(stage_id=stage_id, stage_name=name, scheduler=self._scheduler, conn_id=self._conn_id)
        ledger.working_dir = working_dir
        await self._hold(ledger, storage).submit(declaration)

    async def cancel(self, stage_ids: Iterable[str], storage: Storage) -> bool:
        """Side by side, so that they share their polls and commands. One stage's error does not spare the others."""
        stages = [self.get(stage_id, storage) for stage_id in dict.fromkeys(stage_ids)]
        room = asyncio.Semaphore(_CANCELS_AT_ONCE)

        async def cancel(stage: SharedStage) -> bool:
            async with room:
                return await stage.cancel()

        answers = await asyncio.gather(*map(cancel, stages), return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return all(answers)

    async def abandon(self, stage_id: str) -> None:
        """Cancel a stage of this process's, and forget it if nothing was ever sent."""
        if stage := self._known.get(stage_id):
            await stage.cancel()
            if stage.ledger.shares_results and stage.ledger.submissions and progress_of(stage.ledger).over:
                # So that the next run need not repeat what has completed.
                with contextlib.suppress(HpcError):
                    await stage.check()
            if not stage.ledger.submissions:
                FolderStore(self._state_dir / self._known.pop(stage_id).ledger.stage_id).discard()

    def get(self, stage_id: str, storage: Storage) -> SharedStage:
        if stage := self._known.get(stage_id):
            return stage
        is_id = re.fullmatch(r"[0-9a-f]{32}", stage_id)
        ledger = load_ledger(FolderStore(self._state_dir / stage_id)) if is_id else None
        if ledger is None:
            raise KeyError(f"There is no stage {stage_id!r} in {self._state_dir}")
        if (ledger.scheduler, ledger.conn_id) != (self._scheduler, self._conn_id):
            raise InvalidStage(
                f"Stage {stage_id} needs a hook for the {ledger.scheduler} connection {ledger.conn_id!r}."
            )
        return self._hold(ledger, storage)

    async def on_disk(self, storage: Storage) -> list[StageStatus]:
        """Oldest first, as they were last stored. Asks the cluster nothing."""
        found = []
        for file in self._state_dir.glob(f"*/{LEDGER}.json"):
            store = FolderStore(file.parent)
            with contextlib.suppress(UnknownFormat):
                ledger = load_ledger(store)
                if ledger and (ledger.scheduler, ledger.conn_id) == (self._scheduler, self._conn_id):
                    stage, status = (
                        Stage(Tracker(self.watcher, ledger, self._log), store, storage),
                        stage_status(ledger),
                    )
                    stage._logs = StageLogs(store, ledger, read_only=True)
                    if ledger.is_listed and stage.logs.can_load:
                        status.job_statuses = await stage.statuses()
                    found.append((min((each.submitted_at for each in ledger.submissions), default=0), status))
        return [status for _, status in sorted(found, key=lambda pair: pair[0])]

    def watch_all(self) -> None:
        """So that the poll which one check waits for serves the checks of the others."""
        for stage in self._known.values():
            if not stage.is_held:
                stage.keep_watching()

    async def close(self) -> None:
        for stage in self._known.values():
            stage.stop_watching()
        await self.watcher.close()

    def _hold(self, ledger: Ledger, storage: Storage) -> SharedStage:
        self._known = {key: stage for key, stage in self._known.items() if not stage.ledger.archived}
        store = FolderStore(self._state_dir / ledger.stage_id)
        return self._known.setdefault(
            ledger.stage_id, SharedStage(Tracker(self.watcher, ledger, self._log), store, storage)
        )
