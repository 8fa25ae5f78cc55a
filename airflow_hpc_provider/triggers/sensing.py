"""Waits for a sensor's job or file."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_hpc_provider._airflow.connections import async_endpoint_of, shared_watcher
from airflow_hpc_provider._airflow.task import defer_race
from airflow_hpc_provider._core.engine.watch.sensing import FINAL, WAITS
from airflow_hpc_provider._core.model.ledger import Try
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook


class SensorTrigger(BaseTrigger):
    """Only a sensor makes one, and its arguments are private. It cancels nothing."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._arguments = arguments

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__qualname__}", self._arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        given = self._arguments
        wait = WAITS[given["kind"]](given["subject"], given["interval"], self.log)
        try:
            scheduler = BaseHpcHook._class_for(given["scheduler"]).scheduler_class
            endpoint = await async_endpoint_of(given["conn_id"])
            async with shared_watcher(scheduler, endpoint) as watcher:
                event = {"value": await wait.run(watcher.scheduler)}
        except HpcError as error:
            event = {"error": str(error), "final": isinstance(error, FINAL)}
        await asyncio.sleep(defer_race.seconds_to_hold(Try(worked_at=given["since"], startup=given["startup"])))
        yield TriggerEvent(event)
