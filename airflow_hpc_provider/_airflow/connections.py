"""Turns Airflow's connections and object stores into what the engine takes."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook, ObjectStoragePath
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.secrets.vault import AirflowVault
from airflow_hpc_provider._core.engine.watch.tracker import Log
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import WrongExtra
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.registry import SCHEDULERS, unknown_extras
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.relay import Relay
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage

_LONGEST_PAUSE = 60
_REREAD_EVERY = 5


class _StoredEndpoint(Endpoint):
    _latest: Endpoint | None = None
    _read_at = -math.inf

    async def latest(self) -> Endpoint:
        if time.monotonic() >= self._read_at + _REREAD_EVERY:
            self._read_at = time.monotonic()
            # One that is gone or half edited leaves us with what we have.
            with contextlib.suppress(Exception):
                self._latest = await async_endpoint_of(self.conn_id)
        return self._latest or self


def endpoint_of(hook: type[BaseHook] | BaseHook, conn_id: str | None) -> Endpoint:
    if conn_id is None:
        return Endpoint()
    try:
        connection = hook.get_connection(conn_id)
    except AirflowNotFoundException:
        raise InvalidStage(
            f"There is no connection {conn_id!r}. Add it under Admin > Connections, or set conn_id to another."
        ) from None
    fields = ("conn_id", "host", "port", "login", "schema", "password")
    given: dict[str, Any] = {field: getattr(connection, field) or None for field in fields}
    endpoint = _StoredEndpoint(**given, extra=connection.extra_dejson)
    _require_right_extras(endpoint, connection.conn_type, getattr(hook, "conn_type", None))
    return endpoint


def _require_right_extras(endpoint: Endpoint, conn_type: str | None, used_by: str | None) -> None:
    """Airflow's form saves whatever is typed, also while stages run."""
    try:
        if said := unknown_extras(conn_type, endpoint.extra, used_by):
            raise InvalidStage(f"Connection {endpoint.conn_id!r} has {said}")
        known = SCHEDULERS.get(used_by or conn_type or "")
        endpoint.settings(Site)
        for model in known.settings if known else ():
            endpoint.settings(model)
    except InvalidStage as error:
        limit = Site().outage_limit
        with contextlib.suppress(InvalidStage):
            limit = Endpoint(extra={"outage_limit": endpoint.extra.get("outage_limit")}).settings(Site).outage_limit
        raise WrongExtra(str(error), limit) from None


async def async_endpoint_of(conn_id: str | None) -> Endpoint:
    # Under dag.test(), the way to Airflow cannot be shared with a thread.
    if conn_id is None or supervisor.runs_in_process():
        return endpoint_of(BaseHook, conn_id)
    # Before Airflow 3.3.2, its asynchronous look-up masks secrets with a blocking call that can deadlock.
    async with _lookups(asyncio.get_running_loop()):
        return await asyncio.to_thread(endpoint_of, BaseHook, conn_id)


def mended_endpoint_of(hook: BaseHook, conn_id: str | None, log: Log, stop: Callable[[], bool]) -> Endpoint:
    """For a live stage, to which a wrong extra is an outage: it waits, unless it is told to ``stop``."""
    outage = _Outage(log)
    while True:
        try:
            return endpoint_of(hook, conn_id)
        except WrongExtra as error:
            if stop():
                raise
            until = time.monotonic() + outage.pause(error)
            while not stop() and time.monotonic() < until:
                time.sleep(0.2)


async def async_mended_endpoint_of(conn_id: str | None, log: Log) -> Endpoint:
    outage = _Outage(log)
    while True:
        try:
            return await async_endpoint_of(conn_id)
        except WrongExtra as error:
            await asyncio.sleep(outage.pause(error))


class _Outage:
    def __init__(self, log: Log) -> None:
        self._log, self._began, self._said = log, time.monotonic(), ""

    def pause(self, error: WrongExtra) -> float:
        """The seconds until the connection is read again. Raises ``error`` once it has lasted too long."""
        lasted, limit = time.monotonic() - self._began, error.outage_limit
        if lasted >= limit:
            raise error
        if self._said != str(error):
            self._said = str(error)
            self._log.warning("%s Waiting for up to %g s for it to be mended; the jobs are unaffected.", error, limit)
        return min(max(lasted / 4, 1), _LONGEST_PAUSE)


@functools.lru_cache(maxsize=1)
def _lookups(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """A triggerer that takes over 1,000 tasks would otherwise go on with all of them in one turn of its loop."""
    return asyncio.Semaphore(20)


def shared_watcher(scheduler: type[Scheduler], endpoint: Endpoint) -> contextlib.AbstractAsyncContextManager[Watcher]:
    """One login for all in this event loop that have the same connection."""
    return Watcher.shared((scheduler, endpoint.fingerprint), lambda: scheduler(endpoint))


def storage_at(base: Path) -> Storage:
    return Storage(base, ObjectStoragePath, AirflowVault(renders=True), relay=Relay(async_endpoint_of, portal.start))
