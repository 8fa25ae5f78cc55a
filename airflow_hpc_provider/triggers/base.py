"""Watches a deferred stage, and cancels it when a user ends its task."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import time
from collections.abc import AsyncIterator
from typing import Any, ClassVar

import structlog
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_hpc_provider._airflow import ledger_backup
from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._airflow.connections import async_endpoint_of, async_mended_endpoint_of, shared_watcher
from airflow_hpc_provider._airflow.display.observer import TaskObserver
from airflow_hpc_provider._airflow.task import defer_race, trigger_ledger
from airflow_hpc_provider._airflow.task.hand_back import CutOff, TriggerTracker
from airflow_hpc_provider._core.engine.decide.progress import live_ids, live_slots
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.trigger_event import event_of
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook

_LONGEST_PAUSE = 300
_HOLD_LOG = 20

# The event loop holds its tasks only weakly.
_cancellations: set[asyncio.Task[None]] = set()


@functools.cache
def _spare_the_collector() -> None:
    """Each full garbage collection would walk all of Airflow's modules, and hold up every trigger meanwhile."""
    if not supervisor.runs_in_process():
        gc.freeze()


class BaseHpcTrigger(BaseTrigger):
    """What every scheduler's trigger does. Only the operator makes one, and its arguments are private."""

    hook_class: ClassVar[type[BaseHpcHook]]

    def __init__(self, **arguments: Any) -> None:
        # An error here could end the whole triggerer, so the arguments are first read in run().
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._arguments = arguments
        self._ledger: Ledger | None = None
        self._endpoint: Endpoint | None = None
        self._observer: TaskObserver | None = None
        self._cancelling: asyncio.Task[None] | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__qualname__}", self._arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        _spare_the_collector()
        ledger = self._ledger = await trigger_ledger.load(self._arguments)
        try:
            event = await self._await_event(ledger)
        except asyncio.CancelledError:
            # Ctrl-C in dag.test(), which calls no on_kill and leaves the task as it is.
            if supervisor.runs_in_process() and self._endpoint and self._arguments.get("cancel_on_kill", True):
                async with self._watcher(ledger) as watcher:
                    await Tracker(watcher, ledger, self.log).cancel()
            raise
        except Exception:
            # A crash wakes the task as an event does.
            await asyncio.sleep(defer_race.seconds_to_hold(ledger.current))
            raise
        await asyncio.sleep(defer_race.seconds_to_hold(ledger.current))
        yield event

    async def _await_event(self, ledger: Ledger) -> TriggerEvent:
        tokens = {submission.token for submission in ledger.watched()}
        deadline, error, cut_off = ledger.current.deadline, None, None
        self._endpoint = await async_mended_endpoint_of(ledger.conn_id, self.log)
        observer = self._observer = TaskObserver(ledger, self.log)
        try:
            async with asyncio.timeout(deadline and deadline - time.time()):
                await self._watch(ledger)
        except TimeoutError:
            pass
        except CutOff as caught:
            cut_off = caught
        except (ClusterUnreachable, UnknownFormat) as caught:
            error = caught
        except HpcError as caught:
            # Perhaps only this triggerer lacks the key file, say, or does not see the stage folder.
            cut_off = CutOff(caught, time.time())
        await observer.hand_over()
        if cut_off:
            return TriggerEvent(event_of(ledger, tokens, None) | {"cut_off": cut_off.word})
        async with self._watcher(ledger) as watcher:
            has_read = error is None and await observer.leave_results(watcher.scheduler)
        return TriggerEvent(event_of(ledger, tokens, error) | ({"has_read": True} if has_read else {}))

    async def on_kill(self) -> None:
        """Only starts the work: Airflow gives this method a second, and a slow link takes longer."""
        if self._arguments.get("cancel_on_kill", True):
            self._log_context = contextvars.copy_context()
            self._cancelling = asyncio.create_task(self._cancel_if_ended(), context=self._log_context)
            _cancellations.add(self._cancelling)
            self._cancelling.add_done_callback(_cancellations.discard)

    async def cleanup(self) -> None:
        """The task's log closes when this returns, so it waits a while for the cancel to be confirmed."""
        if self._cancelling is None:
            return
        until = time.monotonic() + _HOLD_LOG
        while not self._cancelling.done() and (left := until - time.monotonic()) > 0:
            # Airflow cancels the trigger again every second.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([self._cancelling], timeout=left)
        if not self._cancelling.done() and self._ledger:
            self.log.warning(
                "The cancelling of %s is unconfirmed. This triggerer goes on trying, and says more in its own log.",
                live_ids(self._ledger),
            )
            # Airflow routes lines by this id, which SQLite may give to another task's trigger.
            self._log_context.run(structlog.contextvars.unbind_contextvars, "trigger_id")

    async def _watch(self, ledger: Ledger) -> None:
        tracker = None
        while True:
            async with self._watcher(ledger) as watcher:
                tracker = tracker or TriggerTracker(watcher, ledger, self.log, self._observer)
                tracker.watcher = watcher
                following = asyncio.create_task(tracker.until_worker_is_needed())
                try:
                    if not await self._connection_changes(ledger, following, watcher):
                        return following.result()
                finally:
                    following.cancel()
            self.log.info("Connection %r has changed, and is tried at once.", ledger.conn_id)
            ledger.current.not_before = 0

    async def _connection_changes(self, ledger: Ledger, following: asyncio.Task[None], watcher: Watcher) -> bool:
        """Until ``following`` ends. While no look gets through, the connection is read again: it may be mended."""
        began, gap = time.time(), max(ledger.rules.poll_interval, watcher.scheduler.site.min_poll_interval)
        while True:
            silence = time.time() - max(ledger.looked_at, began)
            if silence > 2 * gap and await self._reread_connection(ledger):
                return not following.done()
            await asyncio.wait([following], timeout=min(max(gap, silence / 4), _LONGEST_PAUSE))
            if following.done():
                return False

    async def _reread_connection(self, ledger: Ledger) -> bool:
        """True if it has changed. One that is gone or half edited leaves us with the one that we have."""
        with contextlib.suppress(Exception):
            endpoint = await async_endpoint_of(ledger.conn_id)
            if self._endpoint is None or endpoint.fingerprint != self._endpoint.fingerprint:
                await self.hook_class._class_for(ledger.scheduler).scheduler_class(endpoint).close()
                self._endpoint = endpoint
                return True
        return False

    def _watcher(self, ledger: Ledger) -> contextlib.AbstractAsyncContextManager[Watcher]:
        scheduler, endpoint = self.hook_class._class_for(ledger.scheduler).scheduler_class, self._endpoint
        if endpoint is None:
            raise HpcError(f"Connection {ledger.conn_id!r} cannot be read")
        return shared_watcher(scheduler, endpoint)

    async def _cancel_if_ended(self) -> None:
        """Airflow also calls ``on_kill`` in a triggerer that stalled and was replaced, and after a clear.

        The task is then alive, and its jobs are for the new trigger or the new try to deal with.
        """
        ids = "the task's jobs"
        try:
            ledger = self._ledger = self._ledger or await trigger_ledger.load(self._arguments)
            ids = live_ids(ledger) or "the build of its environment"
            state = await asyncio.to_thread(supervisor.task_state, ledger.origin)
            if (live_slots(ledger) or ledger.current.building) and (state is None or state in ENDED_STATES):
                self.log.info("The task has been %s, so %s must go.", "ended" if state else "cleared", ids)
                await self._cancel(ledger)
                # After a clear, the copy may be the new try's by now.
                with contextlib.suppress(Exception):
                    if await asyncio.to_thread(supervisor.task_state, ledger.origin) in ENDED_STATES:
                        await asyncio.to_thread(ledger_backup.discard, ledger.origin)
        except Exception as error:
            self.log.warning("Could not cancel %s: %s. The sweeper will try again.", ids, error)

    async def _cancel(self, ledger: Ledger) -> None:
        """Nothing else of ours may ever run for this task, so an outage is waited out here too."""
        began, observer = time.time(), self._observer or TaskObserver(ledger, self.log)
        observer.outlive_task()
        self._endpoint = self._endpoint or await async_mended_endpoint_of(ledger.conn_id, self.log)
        while True:
            await self._reread_connection(ledger)
            async with self._watcher(ledger) as watcher:
                site = watcher.scheduler.site
                if await Tracker(watcher, ledger, self.log, observer).cancel():
                    return await observer.flush()
            waited = time.time() - began
            if waited >= site.outage_limit:
                raise HpcError("the connection's outage_limit has passed")
            await asyncio.sleep(min(max(waited / 2, site.min_poll_interval), _LONGEST_PAUSE))
