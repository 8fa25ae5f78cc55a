"""Bohrium's storage host. Uploads carry a job's own token and downloads a signed link; neither has the access key."""

import asyncio
import base64
import json
import os
import posixpath
from collections.abc import AsyncIterator
from typing import IO, Any

from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.schedulers.bohrium.api import Json, Refused, unwrap
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings, base_url
from airflow_hpc_provider._core.schedulers.http import Http
from airflow_hpc_provider._core.staging.parcel import BadParcel
from airflow_hpc_provider._core.staging.storage import CHUNK
from airflow_hpc_provider._core.staging.upload import resuming
from airflow_hpc_provider.exceptions import ClusterUnreachable

_TITLE = "Bohrium's storage"
_NAME = "job.zip"
_OPTION = {"contentDisposition": f'attachment; filename="{_NAME}"'}
_MOST_PARTS = 9999


class Transfer:
    def __init__(self, settings: BohriumSettings) -> None:
        self._settings = settings
        # A token or a link that is turned down has merely expired, and says nothing about the access key.
        self.http = Http(timeout=settings.request_timeout, denials=())

    async def upload(self, created: Json, file: IO[bytes]) -> str:
        """Send a job's zip to the place that create gave, and return its key."""
        try:
            url = base_url(str(created.get("storeHost") or self._settings.storage_url))
        except ValueError as error:
            raise ClusterUnreachable(f"The storage host that Bohrium named {error}.") from None
        key = posixpath.join(str(created["storePath"]), _NAME)
        token, size = str(created["token"]), file.seek(0, os.SEEK_END)

        async def post(route: str, **options: Any) -> Any:
            headers = {"Authorization": f"Bearer {token}", **options.pop("headers", {})}
            answer = await self.http.request("POST", f"{url}/api/upload/{route}", headers=headers, **options)
            if answer.status == 413:
                raise Refused(f"{_TITLE} refused an upload as too large. Lower the connection's part_size.")
            if answer.status == 401:
                raise Refused(f"{_TITLE} at {url} does not know the job's token. Check the connection's storage_url.")
            return unwrap(self.http, answer, _TITLE, "take the job's files")

        async def send(route: str, parameter: Json, start: int, length: int) -> Any:
            headers = {
                "X-Storage-Param": base64.b64encode(json.dumps(parameter).encode()).decode(),
                "Content-Length": str(length),
            }
            return await resuming()(post, route, headers=headers, body=lambda: _chunks(file, start, length))

        if size <= self._settings.part_size:
            await send("binary", {"path": key, "option": _OPTION}, 0, size)
            return key
        step = max(self._settings.part_size, -(-size // _MOST_PARTS))
        upload = _field(await resuming()(post, "multipart/init", json={"path": key, "option": _OPTION}), "initialKey")
        receipts = []
        for count, start in enumerate(range(0, size, step), 1):
            length = min(step, size - start)
            part = {"initialKey": upload, "number": count, "partSize": length, "objectKey": key}
            receipts.append(_field(await send("multipart/upload", part, start, length), "partString"))
        await resuming()(post, "multipart/complete", json={"path": key, "initialKey": upload, "partString": receipts})
        return key

    async def download(self, link: str, file: IO[bytes], limit: int) -> bool:
        """False if there is no such file. A link may work only once, so a new one is needed to try again."""
        file.seek(0)
        file.truncate()

        async def write(chunk: bytes) -> None:
            if file.tell() + len(chunk) > limit:
                raise BadParcel(f"is larger than {show_size(limit)}; see the connection's max_result_size")
            await asyncio.to_thread(file.write, chunk)

        answer = await self.http.request("GET", link, sink=write, follow_redirects=True)
        if answer.status not in (200, 404, 410):
            raise ClusterUnreachable(f"{_TITLE} refused a download (HTTP {answer.status}).")
        file.seek(0)
        return answer.status == 200


async def _chunks(file: IO[bytes], start: int, length: int) -> AsyncIterator[bytes]:
    file.seek(start)
    for done in range(0, length, CHUNK):
        yield await asyncio.to_thread(file.read, min(CHUNK, length - done))


def _field(data: object, name: str) -> Any:
    if not isinstance(data, dict) or not data.get(name):
        raise ClusterUnreachable(f"{_TITLE} answered an upload without its {name}.")
    return data[name]
