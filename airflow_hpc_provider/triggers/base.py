"""Watches a deferred stage, and cancels it when a user ends its task."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_hpc_provider._airflow import internals
from airflow_hpc_provider._airflow.connections import async_endpoint_of
from airflow_hpc_provider._airflow.observer import TaskObserver
from airflow_hpc_provider._airflow.turn import ENDED_STATES
from airflow_hpc_provider.engine.handover import event_of
from airflow_hpc_provider.engine.tracker import Tracker
from airflow_hpc_provider.engine.watcher import Watcher
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.models.faults import AccessDenied
from airflow_hpc_provider.models.ledger import Ledger
from airflow_hpc_provider.models.site import Endpoint

# While the cluster rejects our credentials, the connection is read again this often, in case it was mended.
_REREAD_CONNECTION = 30

# The event loop holds its tasks only weakly.
_cancellations: set[asyncio.Task[None]] = set()


class BaseHpcTrigger(BaseTrigger):
    """What every scheduler's trigger does. Only the operator makes one, and its arguments are private."""

    hook_class: ClassVar[type[BaseHpcHook]]

    def __init__(self, **arguments: Any) -> None:
        # An error here could end the whole triggerer, so the arguments are first read in run().
        super().__init__()
        self._arguments = arguments
        self._ledger: Ledger | None = None
        self._endpoint: Endpoint | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__qualname__}", self._arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        ledger = self._ledger = Ledger.load(self._arguments.get("ledger"))
        tokens = {submission.token for submission in ledger.watched()}
        deadline, error = ledger.current.deadline, None
        try:
            async with asyncio.timeout(deadline and deadline - time.time()):
                await self._watch(ledger)
        except TimeoutError:
            pass
        except HpcError as caught:
            error = caught
        yield TriggerEvent(event_of(ledger, tokens, error))

    async def on_kill(self) -> None:
        if self._arguments.get("cancel_on_kill", True):
            # Airflow gives this method a second, and cancelling over a slow link takes longer.
            work = asyncio.create_task(self._cancel_if_ended())
            _cancellations.add(work)
            work.add_done_callback(_cancellations.discard)
            await asyncio.shield(work)

    async def _watch(self, ledger: Ledger) -> None:
        tracker = None
        while True:
            self._endpoint = await async_endpoint_of(ledger.conn_id)
            async with self._watcher(ledger, self._endpoint) as watcher:
                tracker = tracker or Tracker(watcher, ledger, self.log, TaskObserver(ledger, self.log))
                tracker.watcher = watcher
                with contextlib.suppress(AccessDenied):
                    return await tracker.until_worker_is_needed(stop_at_denial=True)
                await asyncio.sleep(_REREAD_CONNECTION)

    def _watcher(self, ledger: Ledger, endpoint: Endpoint) -> contextlib.AbstractAsyncContextManager[Watcher]:
        scheduler = self.hook_class._class_for(ledger.scheduler).scheduler_class
        return Watcher.shared((scheduler, endpoint.fingerprint), lambda: scheduler(endpoint))

    async def _cancel_if_ended(self) -> None:
        """Airflow also calls ``on_kill`` in a triggerer that stalled and was replaced, and after a clear.

        The task is then alive, and its jobs are for the new trigger or the new try to deal with.
        """
        try:
            ledger = self._ledger or Ledger.load(self._arguments.get("ledger"))
            state = await asyncio.to_thread(internals.task_state, ledger.origin)
            if state is None or state in ENDED_STATES:
                endpoint = self._endpoint or await async_endpoint_of(ledger.conn_id)
                async with self._watcher(ledger, endpoint) as watcher:
                    await Tracker(watcher, ledger, self.log).cancel()
        except Exception as error:
            self.log.warning("The jobs were not cancelled: %s. Run `airflow hpc sweep` to end them.", error)
