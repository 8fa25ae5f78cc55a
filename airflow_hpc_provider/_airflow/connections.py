"""Turns Airflow's connections and object stores into what the engine takes."""

import asyncio
import functools
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook, ObjectStoragePath
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.vault import AirflowVault
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage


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
    return Endpoint(**given, extra=connection.extra_dejson)


async def async_endpoint_of(conn_id: str | None) -> Endpoint:
    # Under dag.test(), the way to Airflow cannot be shared with a thread.
    if conn_id is None or supervisor.runs_in_process():
        return endpoint_of(BaseHook, conn_id)
    # Before Airflow 3.3.2, its asynchronous look-up masks secrets with a blocking call that can deadlock.
    async with _lookups(asyncio.get_running_loop()):
        return await asyncio.to_thread(endpoint_of, BaseHook, conn_id)


@functools.lru_cache(maxsize=1)
def _lookups(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """A triggerer that takes over 1,000 tasks would otherwise go on with all of them in one turn of its loop."""
    return asyncio.Semaphore(20)


def storage_at(base: Path) -> Storage:
    return Storage(base, ObjectStoragePath, AirflowVault(renders=True))
