"""A task's stay on a worker: from its start or its waking until it ends or defers again."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from airflow.sdk import conf
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferred

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.connections import mended_endpoint_of, storage_at
from airflow_hpc_provider._airflow.display.observer import TaskObserver
from airflow_hpc_provider._airflow.ledger_backup import BackedUpStore
from airflow_hpc_provider._airflow.task import defer_race, detached_cancel, hand_back
from airflow_hpc_provider._airflow.task.lineage import Lineage
from airflow_hpc_provider._airflow.task.task_state import TaskState, state_of, take_word_of_clear
from airflow_hpc_provider._core.engine.decide.progress import live_ids, live_slots
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import load_ledger, save_ledger
from airflow_hpc_provider._core.engine.steps import offers, orders
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration, begin_try
from airflow_hpc_provider._core.engine.views import usage
from airflow_hpc_provider._core.engine.watch import trigger_event
from airflow_hpc_provider._core.engine.watch.tracker import Log, Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger, Try
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage, OutcomeUnknown
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.models.results import StageExecutionResult

# Airflow follows its SIGTERM with SIGKILL after five seconds.
_DYING = 4
# We keep the deadline ourselves. Airflow's alarm, put back by this much, is for a call that blocks.
_ALARM_SLACK = 30


class _Interrupted(Exception):
    pass


class _OutOfTime(Exception):
    pass


class WorkerSession:
    def __init__(
        self,
        context: Any,
        log: Log,
        folder: Path,
        on_abort: Callable[[Ledger, StageExecutionResult], None],
        *,
        deferrable: bool,
        cancel_on_kill: bool,
    ) -> None:
        self._ti = context["ti"]
        self._store = BackedUpStore(context["task_state_store"], cancel_on_kill=cancel_on_kill)
        self._log = log
        self._storage = storage_at(folder)
        self._on_abort = on_abort
        self._deferrable = deferrable
        self._cancel_on_kill = cancel_on_kill
        self._stage: Stage | None = None
        self._watchers: list[Watcher] = []
        #: The jobs have ended, or what becomes of them has been decided.
        self._settled = False
        self._first = self._interrupted = False
        self._interrupt: Callable[[], object] | None = None

    @property
    def stage(self) -> Stage:
        assert self._stage is not None
        return self._stage

    def lineage(self, result: StageExecutionResult) -> Lineage:
        return Lineage(self.stage.ledger, result, self._endpoint, self._storage.base)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Whatever the block raises, the live jobs that can be reached are cancelled first."""
        try:
            try:
                yield
            except BaseException:
                # The alarm must not cut the cancelling short, nor turn a deferral into a failure.
                _move_alarm(0)
                raise
        except (TaskDeferred, UnknownFormat):
            raise
        except BaseException as error:
            if self._stage is not None and not self._settled:
                self._cancel_or_detach(self._task_state(), str(error) or type(error).__name__)
            raise
        finally:
            for watcher in self._watchers:
                portal.run(watcher.close())

    def begin(self, hook: BaseHpcHook, stage_name: str, timeout: float | None) -> None:
        """Take up what earlier tries left, if anything, as a new try."""
        ti, self._first = self._ti, True
        current = Try(number=ti.try_number, max_tries=ti.max_tries, deadline=timeout and time.time() + timeout)
        current.startup = defer_race.startup_seconds(ti)
        _put_alarm_behind(current.deadline)
        ledger = self._store.earlier_ledger(self._origin({}), ti.try_number)
        if ledger is not None:
            # The last try could not begin and said why, and the user has answered with a clear.
            insisted = ledger.current.opening and ledger.current.max_tries != ti.max_tries
            if ledger.current.max_tries == ti.max_tries and orders.pending(self._store, ledger):
                self._log.warning("A request to stop or rerun jobs came too late for the last try, and is dropped.")
            begin_try(ledger, current)
            ledger.stage_name, ledger.origin = stage_name, self._origin(ledger.origin)
            ledger.current.cleared |= take_word_of_clear(ti, ledger.origin)
            save_ledger(self._store, ledger)
            if (ledger.scheduler, ledger.conn_id) == (hook.conn_type, hook.conn_id):
                self._hold(ledger, hook)
                return
            self._leave(ledger, hook, insisted)
        fresh = Ledger(
            stage_name=stage_name,
            scheduler=hook.conn_type,
            conn_id=hook.conn_id,
            origin=self._origin({}),
            current=Try(**current.model_dump(include={"number", "max_tries", "deadline", "startup"})),
        )
        self._hold(fresh, hook)
        if ledger is not None:
            self.stage.save()
            StageLogs(self._store, ledger).delete()

    def resume(self, hook: BaseHpcHook) -> bool:
        """False if it was an earlier try that deferred, so that this one has yet to begin."""
        ledger = load_ledger(self._store)
        if ledger is None:
            raise HpcError(
                "The task's ledger has been deleted from its state store, so its jobs cannot be followed or "
                "cancelled. Look for them on the cluster before you run the task again."
            )
        if self._ti.try_number > ledger.current.number:
            return False
        _put_alarm_behind(ledger.current.deadline)
        self._hold(ledger, hook)
        return True

    def count_trigger_failures(self, event: dict[str, Any] | None) -> None:
        """A triggerer that cannot run the trigger, perhaps for want of this package, leaves the watching to us."""
        current = self.stage.ledger.current
        if not event:
            current.trigger_crashes += 1
        elif "cut_off" not in event:
            current.trigger_crashes = 0

    def hold_leftovers(self, hook: BaseHpcHook) -> None:
        """For a try that cannot begin, so that the guard can cancel what an earlier one left running."""
        ledger = self._store.earlier_ledger(self._origin({}), self._ti.try_number)
        if ledger is not None and live_slots(ledger):
            self._hold(ledger, hook)

    def run(self, declare: Callable[[], Declaration], event: dict[str, Any] | None) -> StageExecutionResult | None:
        """The result, or None to defer."""
        try:
            result = portal.run(self._work(declare, event))
        except _Interrupted:
            result = None
        except _OutOfTime:
            raise AirflowTaskTimeout("The task's execution_timeout has passed, so its jobs are cancelled.") from None
        if result is not None:
            self._settled = True
            return result
        # A user's action and an eviction send the same signal, and only the task's state tells them apart. It
        # is also read with no signal: a turn is often over before one comes, and then no trigger would start.
        state = self._task_state()
        if state is TaskState.RUNNING:
            self.stage.save()
            if self._deferrable:
                return None
            if self._ti.try_number <= self._ti.max_tries:
                self._settled = True
                raise HpcError("The worker was stopped. The jobs run on, and the task's next try will attach to them.")
        cause = (
            "The worker was stopped, and no retry is left." if state is TaskState.RUNNING else "The task was stopped."
        )
        self._cancel_or_detach(state, cause)
        raise HpcError(cause)

    def interrupt(self) -> None:
        """Called from a signal handler, so it only passes the word on."""
        self._interrupted = True
        if self._interrupt:
            self._interrupt()

    def _origin(self, earlier: dict[str, Any]) -> dict[str, Any]:
        ti = self._ti
        return {
            "dag_id": ti.dag_id,
            "run_id": ti.run_id,
            "task_id": ti.task_id,
            "map_index": -1 if ti.map_index is None else ti.map_index,
            # By these two `airflow hpc sweep` tells our stage folders from another Airflow's with the same DAGs.
            "dag_version": str(ti.dag_version_id),
            "airflow_url": conf.get("api", "base_url", fallback=""),
            **earlier,
            "do_xcom_push": ti.task.do_xcom_push,
        }

    def _hold(self, ledger: Ledger, hook: BaseHpcHook) -> None:
        """The ledger says where the jobs are, whatever the DAG file says by now."""
        if (ledger.scheduler, ledger.conn_id) != (hook.conn_type, hook.conn_id):
            hook = BaseHpcHook._class_for(ledger.scheduler)(ledger.conn_id)
        try:
            waits = bool(live_slots(ledger)) or not self._first
            self._endpoint = mended_endpoint_of(hook, hook.conn_id, self._log, lambda: self._interrupted or not waits)
            watcher = Watcher(hook.scheduler_class(self._endpoint))
        except Exception as error:
            if not live_slots(ledger):
                raise
            # Not final: a secrets backend that is down looks the same, and a retry would attach.
            said = f"{error}" if isinstance(error, InvalidStage) else f"The connection cannot be read: {error}."
            raise ClusterUnreachable(f"{said} These jobs were not cancelled: {live_ids(ledger)}.") from error
        self._watchers.append(watcher)
        self._observer = TaskObserver(ledger, self._log, first_turn=self._first)
        self._stage = Stage(Tracker(watcher, ledger, self._log, self._observer), self._store, self._storage)

    def _leave(self, ledger: Ledger, hook: BaseHpcHook, insisted: bool) -> None:
        """The task has moved to another cluster, and must not leave jobs running on the old one."""
        if not live_slots(ledger):
            return
        with contextlib.suppress(ClusterUnreachable):
            self._hold(ledger, hook)
            portal.run(self.stage.tracker.cancel())
            self.stage.save()
        self._stage = None
        if live_slots(ledger):
            doubt = f"The task has moved from connection {ledger.conn_id!r}, where {live_ids(ledger)} may still run."
            if not insisted:
                raise OutcomeUnknown(f"{doubt} Mend that connection, or end the jobs there and clear the task.")
            self._log.warning("%s Going on after the clear.", doubt)

    async def _work(
        self, declare: Callable[[], Declaration], event: dict[str, Any] | None
    ) -> StageExecutionResult | None:
        stage, loop, task = self.stage, asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        self._interrupt = lambda: loop.call_soon_threadsafe(task.cancel)
        deadline = stage.ledger.current.deadline
        try:
            if event is not None:
                trigger_event.take_event(stage.ledger, event)
                stage.read_ahead = self._observer.take_results() if event.get("has_read") else None
            if self._interrupted:
                raise _Interrupted
            if deadline is not None and time.time() >= deadline:
                raise TimeoutError
            async with asyncio.timeout(deadline and deadline - time.time()):
                if event and "cut_off" in event and not await hand_back.take_back(stage.tracker, event["cut_off"]):
                    return None
                result = await stage.run(declare, until=self._defers)
                if result:
                    self._observer.ended(stage, result)
                    await self._file_away(result)
                return result
        except TimeoutError:
            if deadline is None or time.time() < deadline - 1:
                raise
            raise _OutOfTime from None
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
            raise _Interrupted from None
        finally:
            self._interrupt = None

    async def _file_away(self, result: StageExecutionResult) -> None:
        """What is for later runs and for ``airflow hpc usage`` is not worth failing the task for."""
        for step in (usage.record, offers.write):
            try:
                await step(self.stage.logs, self.stage.tracker.watcher.scheduler, result)
            except Exception as error:
                self._log.warning("The stage's usage, or its list of reusable jobs, was not stored: %s", error)

    def _defers(self) -> bool:
        self._observer.waiting(self.stage)
        return self._deferrable and self.stage.ledger.current.trigger_crashes < hand_back.MOST_TRIGGER_FAILURES

    def _task_state(self) -> TaskState:
        state = state_of(self.stage.ledger.origin)
        # The one that is running may be the next try.
        if state is TaskState.RUNNING and self.stage.ledger.submissions and self._store.has_disowned_us():
            return TaskState.SUPERSEDED
        return state

    def _cancel_or_detach(self, state: TaskState, cause: str) -> None:
        self._settled = True
        if state is TaskState.SUPERSEDED:
            self._log.warning("Airflow has given this try up. Its jobs are left to the next one.")
        elif state is TaskState.RUNNING or self._cancel_on_kill:
            _move_alarm(0)
            ledger, dying = self.stage.ledger, self._interrupted or state is not TaskState.RUNNING
            with contextlib.ExitStack() as stack:
                if ids := live_ids(ledger):
                    if dying:
                        scheduler = type(self.stage.tracker.watcher.scheduler)
                        stack.enter_context(detached_cancel.as_backup(scheduler, self._endpoint, ledger))
                    self._log.info("The try is over, so %s must go.", ids)
                self._abort(cause, _DYING if dying else None, state)

    def _abort(self, cause: str, patience: float | None, state: TaskState) -> None:
        try:
            if state is TaskState.CLEARED:
                # The state store and the XComs are the next try's by now.
                portal.run(self.stage.tracker.cancel(patience=patience))
            elif result := portal.run(self.stage.abort(cause, patience=patience)):
                self._observer.ended(self.stage, result)
                if patience is None:
                    portal.run(self._file_away(result))
                self._on_abort(self.stage.ledger, result)
        except Exception as error:
            self._log.warning("Could not record how far the stage came: %s", error)


def _put_alarm_behind(deadline: float | None) -> None:
    if deadline is not None:
        _move_alarm(max(deadline - time.time(), 0) + _ALARM_SLACK)


def _move_alarm(seconds: float) -> None:
    """Moves the alarm that Airflow sets for ``execution_timeout``, if it has set one. Zero turns it off."""
    handler = getattr(signal.getsignal(signal.SIGALRM), "__module__", None) or ""
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and handler.startswith("airflow.") and signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, seconds)
