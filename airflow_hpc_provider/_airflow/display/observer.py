"""Follows one task's stage, on a worker or in a trigger."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote

from airflow_hpc_provider._airflow.display import (
    allocations,
    brief,
    earlier_attempts,
    early_results,
    metrics,
    publishing,
    summary,
    tab_data,
    telling,
)
from airflow_hpc_provider._airflow.display.output import OutputReader
from airflow_hpc_provider._airflow.display.pacing import Pacer
from airflow_hpc_provider._airflow.display.stage_view import Change, StageView
from airflow_hpc_provider._airflow.secrets.vault import AirflowVault
from airflow_hpc_provider._core.engine.decide.progress import cancelling, progress_of, stage_status
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.steps import prefetch
from airflow_hpc_provider._core.engine.watch.tracker import Log, Observer
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.secrets import Blindfold, Mask
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

_PATIENCE = 20
# When hundreds of tasks end together their writes queue up, and each that is given up costs the cluster a login.
_PATIENCE_FOR_RESULTS = 120
# The longest that catching up with a large stage holds the event loop before it lets others run.
_SLICE = 0.01

_logger = logging.getLogger(__name__)


class TaskObserver(Observer):
    """None of its methods raises: a stage does not fail for want of being shown."""

    def __init__(self, ledger: Ledger, log: Log, *, first_turn: bool = False) -> None:
        self._ledger = ledger
        self._log = log
        self._board = StageView("")
        self._reader = OutputReader(self._board, log)
        self._pacer = Pacer(self._publish)
        self._tally = metrics.Tally()
        self._hidden: list[str] = []
        self._mask: Mask | None = None
        self._allocations: list[dict[str, Any]] = []
        self._place: dict[str, str | None] = {}
        self._published_status: dict[str, Any] | None = None
        self._on_worker = self._complained = self._write_failed = self._new_results = False
        self._outlives_task = self._recalled = False
        self._told_to_stop = Slots()
        # Airflow logs an error for each read of an XCom that is not there.
        self._in_xcom = not first_turn
        # From Airflow 3.4 a trigger's context says which task it belongs to, and so which pass of a loop.
        self._context = contextvars.copy_context()

    def submitted(self, ledger: Ledger, jobs: int) -> None:
        metrics.count_up("jobs_submitted", ledger, jobs)

    def outage(self, ledger: Ledger) -> None:
        metrics.count_up("outages", ledger)
        with self._harmless():
            self._board.outage_since = time.time()
            self._pacer.touch()

    async def seen(self, ledger: Ledger, observations: Mapping[int, Observation], watcher: Watcher) -> None:
        with self._harmless():
            self._ledger = ledger
            metrics.time_poll(ledger, watcher)
            # A look is given only once the scheduler has taken the cancels that it led to.
            self._told_to_stop = (stopping := cancelling(ledger)) and stopping & Slots(observations)
            if not ledger.current.opening:
                await self._see(ledger, observations, watcher)

    async def hand_over(self) -> None:
        """In a trigger, before its event. The worker of a stage that is over will find the rest in its result."""
        if progress_of(self._ledger).over and not self._recalled and not self._ledger.gives_early:
            self._pacer.behind = False
        await self.flush()

    async def leave_results(self, scheduler: Scheduler) -> bool:
        """In a trigger, before its event. True if the worker need not ask the cluster for them."""
        ledger = self._ledger
        with contextlib.suppress(Exception):
            if self._board.roster["outputs"] == [[]] and prefetch.is_simple(ledger):
                if (text := await prefetch.read(scheduler, ledger)) is None:
                    return False
                write = self._in_executor(publishing.leave_results, ledger.origin, ledger.current.number, text)
                await asyncio.wait_for(asyncio.wrap_future(write), _PATIENCE_FOR_RESULTS)
                return True
        return False

    def take_results(self) -> str | None:
        with contextlib.suppress(Exception):
            text: str | None = self._in_executor(
                publishing.take_results, self._ledger.origin, self._ledger.current.number
            ).result()
            return text
        return None

    def outlive_task(self) -> None:
        """In a trigger whose task has ended. Its calls to Airflow can then no longer be made in that task's name."""
        self._context, self._outlives_task = contextvars.Context(), True

    async def flush(self) -> None:
        """Write now what is waiting to be written."""
        if self._pacer.behind:
            self._pacer.behind = False
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._publish(), _PATIENCE)

    def waiting(self, stage: Stage) -> None:
        """On a worker, each time that it has done what it can, before it defers or starts to watch."""
        with self._harmless():
            ledger, scheduler = self._take_up(stage), stage.tracker.watcher.scheduler
            self._board.outage_since = ledger.current.stalled_since
            if not ledger.current.opening:
                changes = self._note(ledger, {}, scheduler)
                reports = {each.slot: each.status for each in stage.logs.results.known if each.slot in _listed(stage)}
                self._new_results |= early_results.take(self._board, reports, final=True)
                telling.retell_failures(self._log, self._board)
                self._tell(ledger, changes)
            self._in_executor(publishing.write_as_worker, self._snapshot(), self._link(), last=False).result()
            self._in_xcom, self._pacer.behind = True, False
            self._take_tally().send(ledger)

    def ended(self, stage: Stage, result: StageExecutionResult) -> None:
        """On a worker, when the stage has ended or was aborted."""
        self._pacer.behind = False
        with self._harmless():
            summary.log_summary(self._log, result, stage.ledger)
        with self._harmless():
            ledger = self._take_up(stage)
            jobs = result.job_statuses or []
            observations = dict(zip(_listed(stage), map(summary.observation_of, jobs), strict=True))
            self._board.outage_since = None
            self._note(ledger, observations, stage.tracker.watcher.scheduler)
            self._board.correct_times(observations)
            self._take_tally().send(ledger)
            details = early_results.kept_in(summary.details_of(jobs), self._board)
            for slot, each in zip(self._board.roster["slots"], details, strict=True):
                if each["status"] == "unknown" and slot in self._told_to_stop:
                    each.update(status="cancelled", message="was cancelled, and was still stopping when the task ended")
            self._board.results = {}
            snapshot = self._snapshot(result.job_statuses or result.failures or ())
            snapshot.view["details"] = details
            if result.failures is not None:
                snapshot.view["failures"] = tab_data.failures_of(ledger, stage.jobs, result.failures)
            if snapshot.status["status"] in ("queued", "running"):
                snapshot.status["status"] = "failed"
            self._in_executor(publishing.write_as_worker, snapshot, self._link(), last=True).result()

    async def _see(self, ledger: Ledger, observations: Mapping[int, Observation], watcher: Watcher) -> None:
        await self._load()
        self._locate(watcher.scheduler)
        mask = self._reader.mask = await self._mask_for(ledger)
        board, changes, paused_at = self._board, list[Change](), time.monotonic()
        if not ledger.single:
            # First, since what it reads may fail a job.
            last = self._outlives_task
            self._new_results |= await early_results.read(board, ledger, watcher.scheduler, mask, last=last)
        for some in board.note(ledger, observations, watcher.scheduler, time.time()):
            changes += some
            self._tally.add(some)
            if time.monotonic() - paused_at > _SLICE:
                await asyncio.sleep(0)
                paused_at = time.monotonic()
        if ledger.single:
            # What a job printed belongs after the line that says it runs, and before the one that says it ended.
            self._tell(ledger, [each for each in changes if not each.ends])
            printed = await self._reader.stream(ledger, changes, watcher)
            self._tell(ledger, [each for each in changes if each.ends])
        else:
            ended = [each for each in changes if each.ends]
            printed = await self._reader.sample(ledger, telling.failures_among(ended), ended, watcher)
            self._tell(ledger, changes)
        if await earlier_attempts.read(board, ledger, watcher.scheduler, mask):
            self._recalled = printed = True
        shown, self._allocations = self._allocations, allocations.rows(ledger)
        said, board.allocation_note = board.allocation_note, brief.allocation_note(ledger, observations)
        printed |= (shown, said) != (self._allocations, board.allocation_note)
        printed |= not ledger.is_listed and stage_status(ledger).model_dump() != self._published_status
        if changes or printed or self._new_results or board.outage_since or self._write_failed:
            board.outage_since, self._write_failed = None, False
            self._pacer.touch()

    async def _mask_for(self, ledger: Ledger) -> Mask | None:
        if ledger.hidden != self._hidden:
            vault = AirflowVault(renders=self._on_worker)
            self._mask = await asyncio.wrap_future(self._in_executor(vault.mask, ledger.hidden))
            self._hidden = ledger.hidden
            if isinstance(self._mask, Blindfold):
                self._log.info("The jobs' output is not shown while they run, as its secrets cannot be masked here.")
        return self._mask

    def _note(self, ledger: Ledger, observations: Mapping[int, Observation], scheduler: Scheduler) -> list[Change]:
        changes = [each for some in self._board.note(ledger, observations, scheduler, None) for each in some]
        self._tally.add(changes)
        return changes

    def _tell(self, ledger: Ledger, changes: Sequence[Change]) -> None:
        telling.tell(self._log, self._board, ledger, changes, on_worker=self._on_worker)

    def _take_up(self, stage: Stage) -> Ledger:
        ledger = self._ledger = stage.ledger
        self._on_worker = True
        self._locate(stage.tracker.watcher.scheduler)
        if self._board.stage_id != ledger.stage_id:
            self._adopt(self._in_executor(self._read_view).result())
        if not ledger.current.opening and (self._board.revision, len(self._board.roster.get("slots", ()))) != (
            ledger.revision,
            len(ledger.slots) if ledger.is_listed else 0,
        ):
            self._board.set_roster(ledger.revision, tab_data.roster_of(list(_listed(stage).values())))
        return ledger

    async def _load(self) -> None:
        if self._board.stage_id != self._ledger.stage_id:
            view = await asyncio.wrap_future(self._in_executor(self._read_view))
            if self._board.stage_id != self._ledger.stage_id:
                self._adopt(view)

    def _read_view(self) -> tuple[StageView, dict[str, Any]]:
        ledger = self._ledger
        with contextlib.suppress(Exception):
            view = self._in_xcom and publishing.read_view(ledger.origin, ledger.current.number)
            if view and view["board"]["stage_id"] == ledger.stage_id:
                return StageView.load(view["board"]), view
        return StageView(ledger.stage_id), {}

    def _adopt(self, loaded: tuple[StageView, dict[str, Any]]) -> None:
        board, view = loaded
        board.outage_since = board.outage_since or self._board.outage_since
        self._board, self._reader = board, OutputReader(board, self._log)
        self._place = self._place or view.get("place", {})
        self._published_status = view.get("status")

    def _locate(self, scheduler: Scheduler) -> None:
        template = scheduler.site.job_url or ""
        is_web_page = template.lower().startswith(("http://", "https://"))
        self._place = {"title": scheduler.title, "job_url": template if is_web_page else None}

    def _link(self) -> str | None:
        """To a single job's latest attempt, or to a stage's first submission."""
        ids = [row.ids[0] if len(row.ids) == 1 else row.native_id for row in self._board.rows.values() if row.native_id]
        template = self._place.get("job_url")
        if not ids or not template:
            return None
        return template.replace("{id}", quote(str(ids[-1 if self._ledger.single else 0]), safe=""))

    def _snapshot(self, results: Sequence[JobStatus] = ()) -> publishing.ViewSnapshot:
        ledger = self._ledger
        status = stage_status(ledger).model_dump()
        progress, with_results, self._new_results = progress_of(ledger), self._new_results, False
        view = tab_data.view_of(ledger, progress, self._board, status, self._place)
        short = brief.of(ledger, progress, self._board, view, results)
        return publishing.ViewSnapshot(
            ledger.origin, ledger.current.number, ledger.current.worked_at, status, view, short, with_results
        )

    async def _publish(self) -> int:
        if not self._in_xcom:
            return 0
        size, tally = 0, self._take_tally()
        try:
            await self._load()
            if not self._board.roster:
                # XCom could not be read at first, and a board without names must not replace the worker's.
                stored, _ = await asyncio.wrap_future(self._in_executor(self._read_view))
                self._board.set_roster(stored.revision, stored.roster)
            if self._board.roster or self._ledger.current.opening:
                size = await asyncio.wrap_future(self._in_executor(self._write, self._snapshot(), tally))
            else:
                self._write_failed = True
        except Exception:
            _logger.debug("The live view of stage %s was not written", self._ledger.stage_id, exc_info=True)
            self._write_failed, self._new_results = True, bool(self._board.results)
        if not size:
            self._tally.merge(tally)
        return size

    def _write(self, snapshot: publishing.ViewSnapshot, tally: metrics.Tally) -> int:
        size = publishing.write_as_watcher(snapshot, with_status=snapshot.status != self._published_status)
        if size:
            self._published_status = snapshot.status
            tally.send(self._ledger)
        return size

    def _in_executor(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
        return publishing.xcom_executor().submit(self._context.copy().run, call, *args, **kwargs)

    def _take_tally(self) -> metrics.Tally:
        tally, self._tally = self._tally, metrics.Tally()
        return tally

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._complained:
                self._complained = True
                self._log.warning("The log and the HPC tab may be out of date; the jobs are unaffected: %r", error)


def _listed(stage: Stage) -> Mapping[int, FrozenJob]:
    return stage.jobs if stage.ledger.is_listed else {}
