"""One turn of a task on a worker: from its start or its waking until it ends or defers again."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTimeout

from airflow_hpc_provider._airflow import internals, portal
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._airflow.observer import TaskObserver
from airflow_hpc_provider._airflow.state import TaskStore
from airflow_hpc_provider.engine import handover
from airflow_hpc_provider.engine.opening import Declaration
from airflow_hpc_provider.engine.report import reasons_of
from airflow_hpc_provider.engine.stage import Stage
from airflow_hpc_provider.engine.standing import live_slots
from airflow_hpc_provider.engine.store import load_ledger
from airflow_hpc_provider.engine.tracker import Log, Tracker
from airflow_hpc_provider.exceptions import (
    ClusterUnreachable,
    HpcError,
    InvalidStage,
    OutcomeUnknown,
    StageFailed,
)
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.models.faults import AccessDenied, UnknownFormat, UnknownHost
from airflow_hpc_provider.models.ledger import Ledger, Try
from airflow_hpc_provider.models.results import StageExecutionResult

ENDED_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})

# A triggerer that cannot run the trigger, perhaps for want of this package, leaves the watching to the worker.
_MOST_TRIGGER_CRASHES = 3
# Airflow follows its SIGTERM with SIGKILL after five seconds.
_DYING = 4.5


class _FinalInvalidStage(InvalidStage, AirflowFailException):
    """Airflow does not retry it."""


class _FinalUnreachable(ClusterUnreachable, AirflowFailException):
    """Airflow does not retry it."""


class _FinalStageFailed(StageFailed, AirflowFailException):
    """Airflow does not retry it."""


class _OutOfTime(HpcError):
    pass


class _Interrupted(HpcError):
    pass


class Turn:
    def __init__(
        self, context: Any, log: Log, folder: Path, on_abort: Callable[[Ledger, StageExecutionResult], None]
    ) -> None:
        self._ti = context["ti"]
        self._store = TaskStore(context["task_state_store"])
        self._log = log
        self._storage = storage_at(folder)
        self._on_abort = on_abort
        self._stage: Stage | None = None
        self._hooks: list[BaseHpcHook] = []
        self._interrupted = False
        self._interrupt: Callable[[], object] | None = None

    @property
    def stage(self) -> Stage:
        assert self._stage is not None
        return self._stage

    def begin(self, hook: BaseHpcHook, stage_name: str, timeout: float | None) -> None:
        """Take up what earlier tries left, if anything, as a new try."""
        ti = self._ti
        origin = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id}
        origin["map_index"] = -1 if ti.map_index is None else ti.map_index
        current = Try(number=ti.try_number, max_tries=ti.max_tries, deadline=timeout and time.time() + timeout)
        ledger = load_ledger(self._store)
        if ledger is not None:
            # Clearing raises max_tries, and a retry does not. A try that never opened passes the clear on.
            current.cleared = ledger.current.cleared or ti.max_tries != ledger.current.max_tries
            # A task that is run again by hand can keep its number, but its jobs are an earlier try's.
            current.number = max(current.number, ledger.current.number + 1)
            ledger.current, ledger.stage_name = current, stage_name
            if (ledger.scheduler, ledger.conn_id) != (hook.conn_type, hook.conn_id):
                self._leave(ledger, hook)
                ledger = None
        fresh = Ledger(
            stage_name=stage_name,
            scheduler=hook.conn_type,
            conn_id=hook.conn_id,
            origin=origin,
            current=current,
        )
        self._hold(ledger or fresh, hook)

    def resume(self, hook: BaseHpcHook) -> None:
        ledger = load_ledger(self._store)
        if ledger is None:
            raise HpcError(
                "The task's ledger has been deleted from its state store, so its jobs cannot be followed or "
                "cancelled. Look for them on the cluster before you run the task again."
            )
        self._hold(ledger, hook)

    def run(
        self,
        declare: Callable[[], Declaration],
        event: dict[str, Any] | None,
        *,
        deferrable: bool,
        cancel_on_kill: bool,
    ) -> StageExecutionResult | None:
        """The result, or None to defer. Whatever it raises, it has first cancelled the jobs that it could."""
        try:
            return portal.run(self._work(declare, event, deferrable))
        except UnknownFormat:
            raise
        except _Interrupted:
            self._after_sigterm(deferrable, cancel_on_kill)
            return None
        except BaseException as error:
            self._abort(str(error) or type(error).__name__)
            if isinstance(error, _OutOfTime):
                raise AirflowTaskTimeout(str(error)) from None
            raise

    def interrupt(self) -> None:
        """Called from a signal handler, so it only passes the word on."""
        self._interrupted = True
        if self._interrupt:
            self._interrupt()

    def close(self) -> None:
        for hook in self._hooks:
            hook._close()

    def _hold(self, ledger: Ledger, hook: BaseHpcHook) -> None:
        """The ledger says where the jobs are, whatever the DAG file says by now."""
        if (ledger.scheduler, ledger.conn_id) != (hook.conn_type, hook.conn_id):
            hook = BaseHpcHook._class_for(ledger.scheduler)(ledger.conn_id)
        self._hooks.append(hook)
        self._observer = TaskObserver(ledger, self._log)
        tracker = Tracker(hook._watcher, ledger, self._log, self._observer)
        self._stage = Stage(tracker, self._store, self._storage)

    def _leave(self, ledger: Ledger, hook: BaseHpcHook) -> None:
        """The task has moved to another cluster, and must not leave jobs running on the old one."""
        if not live_slots(ledger):
            return
        self._hold(ledger, hook)
        if not portal.run(self.stage.tracker.cancel()):
            self.stage.save()
            raise OutcomeUnknown(f"The task has moved, but its jobs on connection {ledger.conn_id!r} may still run.")

    async def _work(
        self, declare: Callable[[], Declaration], event: dict[str, Any] | None, deferrable: bool
    ) -> StageExecutionResult | None:
        stage, loop, task = self.stage, asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        self._interrupt = lambda: loop.call_soon_threadsafe(task.cancel)
        deadline = stage.ledger.current.deadline
        try:
            if event is not None:
                handover.take_event(stage.ledger, event)
            if self._interrupted:
                raise _Interrupted
            if deadline is not None and time.time() >= deadline:
                raise TimeoutError
            async with asyncio.timeout(deadline and deadline - time.time()):
                while (result := await stage.step(declare)) is None:
                    self._observer.waiting(stage)
                    if deferrable and stage.ledger.current.trigger_crashes < _MOST_TRIGGER_CRASHES:
                        break
                    await stage.tracker.until_worker_is_needed()
                if result:
                    self._observer.ended(stage, result)
                return result
        except TimeoutError:
            if deadline is None or time.time() < deadline - 1:
                raise
            raise _OutOfTime("The task's execution_timeout has passed, so its jobs are cancelled.") from None
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
            raise _Interrupted from None
        finally:
            self._interrupt = None

    def _abort(self, cause: str, patience: float | None = None) -> None:
        # Airflow's own alarm for execution_timeout must not cut the cancelling short.
        if threading.current_thread() is threading.main_thread() and self.stage.ledger.current.deadline:
            signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            if result := portal.run(self.stage.abort(cause, patience=patience)):
                self._observer.ended(self.stage, result)
                self._on_abort(self.stage.ledger, result)
        except Exception as error:
            self._log.warning("Could not record how far the stage came: %s", error)

    def _after_sigterm(self, deferrable: bool, cancel_on_kill: bool) -> None:
        """A user's action and an eviction send the same signal, and only the task's state tells them apart."""
        ledger = self.stage.ledger
        state: str | None = "running"
        with contextlib.suppress(Exception):
            state = internals.task_state(ledger.origin)
        cleared = state in (None, "restarting")
        if not cleared and state not in ENDED_STATES:
            self.stage.save()
            if deferrable:
                return
            if self._ti.try_number <= self._ti.max_tries:
                raise HpcError("The worker was stopped. The jobs run on, and the task's next try will attach to them.")
        if cleared:
            ledger.current.cleared = True
            with contextlib.suppress(Exception):
                self.stage.save()
        if cancel_on_kill:
            self._abort("The task was stopped.", _DYING)
        raise HpcError("The task was stopped.")


def final_form(error: HpcError) -> HpcError:
    """For an error that a retry could only repeat, the same error in a class that Airflow does not retry."""
    if isinstance(error, InvalidStage):
        return _FinalInvalidStage(str(error))
    if isinstance(error, AccessDenied | UnknownHost):
        return _FinalUnreachable(str(error))
    if isinstance(error, StageFailed) and reasons_of(error.result) == {"rejected"}:
        return _FinalStageFailed(str(error), error.result)
    return error
