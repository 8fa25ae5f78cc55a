"""Turns Airflow's connections and object stores into what the engine takes."""

import asyncio
from pathlib import Path
from typing import Any

from airflow.providers.common.compat.connection import get_async_connection, get_async_extra_dejson
from airflow.sdk import BaseHook, ObjectStoragePath
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_hpc_provider._airflow import internals
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.folder.storage import Storage
from airflow_hpc_provider.models.site import Endpoint


def endpoint_of(hook: type[BaseHook] | BaseHook, conn_id: str | None) -> Endpoint:
    if conn_id is None:
        return Endpoint()
    try:
        connection = hook.get_connection(conn_id)
    except AirflowNotFoundException:
        raise InvalidStage(
            f"There is no connection {conn_id!r}. Add it under Admin > Connections, or set conn_id to another."
        ) from None
    return _endpoint(connection, connection.extra_dejson)


async def async_endpoint_of(conn_id: str | None) -> Endpoint:
    # Under dag.test(), the asynchronous way finds no connection that is in the database.
    if conn_id is None or internals.runs_in_process():
        return endpoint_of(BaseHook, conn_id)
    # Unshielded, Airflow's calls drop the message of a cancel, without which it does not call on_kill.
    return await asyncio.shield(_look_up(conn_id))


def storage_at(base: Path) -> Storage:
    return Storage(base, ObjectStoragePath)


async def _look_up(conn_id: str) -> Endpoint:
    connection = await get_async_connection(conn_id)
    return _endpoint(connection, await get_async_extra_dejson(connection))


def _endpoint(connection: Any, extra: dict[str, Any]) -> Endpoint:
    fields = ("conn_id", "host", "port", "login", "schema", "password")
    given: dict[str, Any] = {field: getattr(connection, field) or None for field in fields}
    return Endpoint(**given, extra=extra)
