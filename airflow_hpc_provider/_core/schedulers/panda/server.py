"""The PanDA server over async HTTP: its own API, and its relay to iDDS."""

import asyncio
import gzip
import json
import re
import ssl
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import TypeAdapter

from airflow_hpc_provider._core.model.faults import AccessDenied, UnreadableReply
from airflow_hpc_provider._core.schedulers.http import Http
from airflow_hpc_provider._core.schedulers.panda.credentials import Credentials, read_credentials
from airflow_hpc_provider._core.schedulers.panda.hosts import one_server
from airflow_hpc_provider._core.schedulers.panda.replies import JobRecord, Message, Work, Works, messages_by_work
from airflow_hpc_provider._core.schedulers.panda.settings import Connection
from airflow_hpc_provider._core.transports.exchanges import exchange
from airflow_hpc_provider.exceptions import ClusterUnreachable

# iDDS has no paging: one reply holds all of a stage's works, or all of its results.
_MAX_REPLY = 512 * 1024**2
_AT_ONCE = 4
_REMEDY = "Check the connection's token or proxy, that it has not expired, and its vo."
_DENIAL = re.compile(r"no permission|SSL secure connection is required|authentication failed", re.IGNORECASE)
_BROKER = ("brokers", "broker_destination", "broker_username", "broker_password")
_WORKS = TypeAdapter(list[Work])
_RECORDS = TypeAdapter(list[JobRecord | None])
_IDS = TypeAdapter(list[int])

_Value = TypeVar("_Value")


class Server:
    """A reply that does not have the expected shape is ``UnreadableReply``, and so changes nothing."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.title = f"PanDA on {connection.host}"
        self._credentials: Credentials | None = None
        self._turns = asyncio.Semaphore(_AT_ONCE)
        timeout = connection.extras.request_timeout
        self._http = Http(timeout=timeout, tls=self._tls, denials=(401, 403), remedy=_REMEDY)

    async def credentials(self) -> Credentials:
        latest = await asyncio.to_thread(read_credentials, self.connection)
        earlier, self._credentials = self._credentials, latest
        if latest.token:
            # A new set, since a reply may be being quoted in another thread.
            self._http.secrets = self._http.secrets | {latest.token}
        if earlier and earlier.proxy_expiry != latest.proxy_expiry:
            await self._http.close()
        return latest

    def quoted(self, said: object) -> str:
        return self._http.quoted(said)

    async def ping(self) -> str:
        return await self._relay("ping", lambda value: str(value["Status"]))

    async def request_named(self, name: str) -> int | None:
        # The search is SQL's LIKE, over all users' requests.
        return await self._relay("get_request_id_by_name", lambda ids: ids.get(name) and int(ids[name]), name=name)

    async def workflow_identity(self, request: int) -> dict[str, Any]:
        """What ties a work to its request. Without the user's name, its task is iDDS's, and the user cannot kill it."""

        def read(rows: Any) -> dict[str, Any]:
            context = rows[0]["request_metadata"]["workflow"]["attributes"]["_context"]["attributes"]
            return {"request_id": request, "token": str(context["_token"]), "username": rows[0]["username"]}

        return await self._relay("get_requests", read, request_id=request, with_metadata=True)

    async def works(self, request: int) -> Works:
        return await self._relay(
            "get_requests", lambda rows: Works(_WORKS.validate_python(rows)), request_id=request, with_transform=True
        )

    async def submit_errors(self, request: int) -> dict[int, str]:
        """Why iDDS could not make a task, by transform id."""

        def read(rows: Any) -> dict[int, str]:
            return {row["transform_id"]: self.quoted(json.dumps(row["errors"])) for row in rows if row.get("errors")}

        return await self._relay("get_transforms", read, request_id=request)

    async def messages(self, request: int, works: Sequence[Work]) -> dict[int, Message]:
        """Those of ``works`` at least, by transform id."""
        if not works:
            return {}

        def read(rows: Any) -> dict[int, Message]:
            if not isinstance(rows, list):
                raise TypeError
            return messages_by_work(rows)

        # A JSON null would match nothing.
        only = works[0].id if len(works) == 1 else "null"
        return await self._relay("get_messages", read, request_id=request, transform_id=only, internal_id="null")

    async def has_broker(self) -> bool:
        """Whether jobs publish over STOMP. The reply holds the broker's password, so it is never quoted."""
        return await self._relay(
            "get_metainfo", lambda info: all(map((info or {}).get, _BROKER)), name="asyncresult_config"
        )

    async def end_request(self, request: int, *, abort: bool) -> bool:
        """Whether the command was queued. Closing, too, aborts the works that have not ended."""
        command = "abort_request" if abort else "close_request"
        return await self._relay(command, lambda answers: bool(answers[0][0] == 0), request_id=request)

    async def kill_task(self, task: int) -> str | None:
        """Why not, if PanDA refuses."""
        reply = await self._api("POST", "task/kill", json={"task_id": task})
        return None if reply["success"] else self.quoted(reply.get("message"))

    async def pick_cache(self, earlier: str) -> str:
        """Empty if the connection's own name for it will do."""
        if self.connection.extras.behind_load_balancer:
            return ""
        credentials, url = await self.credentials(), self.connection.cache_url
        picked = await asyncio.to_thread(lambda: one_server(url, credentials.tls(), earlier))
        return "" if picked == url else picked

    async def touch_sandbox(self, name: str, cache: str) -> bool:
        """Keeps it in the cache for another week. False if the cache no longer has it."""
        host = urlsplit(cache or self.connection.cache_url).netloc
        reply = await self._api("POST", "file_server/touch_cache_file", host, json={"file_name": name})
        if not reply["success"] and "FileNotFoundError" not in str(reply.get("message")):
            raise ClusterUnreachable(f"{self.title} did not renew a sandbox: {self.quoted(reply.get('message'))}")
        return bool(reply["success"])

    async def task_status(self, task: int) -> str | None:
        reply = await self._api("GET", "task/get_status", params={"task_id": task})
        return reply["data"] if reply["success"] and isinstance(reply.get("data"), str) else None

    async def job_records(self, tasks: Sequence[int]) -> dict[int, JobRecord]:
        """The last job of each task that had one."""
        replies = await asyncio.gather(
            *(self._api("GET", "task/get_job_ids", params={"task_id": task}) for task in tasks)
        )
        try:
            ids = [max(_IDS.validate_python(each["data"])) for each in replies if each["success"] and each.get("data")]
            if not ids:
                return {}
            reply = await self._api("POST", "job/get_description_incl_archive", json={"job_ids": ids})
            return {each.task: each for each in _RECORDS.validate_python(reply.get("data")) if each}
        except ValueError:
            raise self._garbled("a query of jobs", replies) from None

    async def close(self) -> None:
        await self._http.close()

    def _tls(self) -> ssl.SSLContext:
        assert self._credentials
        return self._credentials.tls()

    def _garbled(self, what: str, reply: object) -> UnreadableReply:
        # These replies hold the broker's password, or a workflow's token.
        shown = "" if what in ("get_metainfo", "get_requests") and not isinstance(reply, bytes) else self.quoted(reply)
        return UnreadableReply(f"{self.title} answered {what} with something that is not the expected JSON. {shown}")

    async def _relay(self, command: str, read: Callable[[Any], _Value], **arguments: Any) -> _Value:
        idds = self.connection.extras.idds_url
        envelope = {"command_name": f"{command}+{idds}" if idds else command, "kwargs": json.dumps(arguments)}
        url, packed = f"{self.connection.url}/relay_idds_command", gzip.compress(json.dumps(envelope).encode())
        match reply := await self._send("POST", url, command, {"Content-Type": "application/json"}, content=packed):
            case [True, value]:
                try:
                    return await asyncio.to_thread(read, value)
                except (AttributeError, LookupError, TypeError, ValueError):
                    raise self._garbled(command, value) from None
            case [False, said] if _DENIAL.search(str(said)):
                raise AccessDenied(f"{self.title} denied {command}: {self.quoted(said)} {_REMEDY}")
            case [False, said]:
                raise ClusterUnreachable(f"{self.title} could not relay {command} to iDDS: {self.quoted(said)}")
        raise self._garbled(command, reply)

    async def _api(self, method: str, path: str, host: str | None = None, **options: Any) -> dict[str, Any]:
        # Without this header, the reply to a GET is a Python literal.
        url, headers = f"https://{host or self.connection.host}/api/v1/{path}", {"Accept": "application/json"}
        reply = await self._send(method, url, path, headers, **options)
        if not isinstance(reply, dict) or "success" not in reply:
            raise self._garbled(path, reply)
        return reply

    async def _send(self, method: str, url: str, what: str, headers: dict[str, str], **options: Any) -> Any:
        received = bytearray()

        async def keep(chunk: bytes) -> None:
            received.extend(chunk)
            if len(received) > _MAX_REPLY:
                raise ClusterUnreachable(f"{self.title} answered {what} with more than {_MAX_REPLY} bytes.")

        async with self._turns:
            if token := (await self.credentials()).token:
                headers |= {"Authorization": f"Bearer {token}", "Origin": str(self.connection.extras.vo)}
            answer = await self._http.request(method, url, headers=headers, sink=keep, **options)
        if answer.status != 200:
            raise ClusterUnreachable(
                f"{self.title} answered {what} with HTTP {answer.status}: {self.quoted(answer.body)}. Check the "
                "connection's host."
            )
        try:
            # It was streamed, so the request's own record lacks it.
            with exchange("panda", what) as noted:
                noted.received = received
                return await asyncio.to_thread(json.loads, received)
        except (ValueError, RecursionError):
            # What begins like the relay's JSON may be one of those that must not be quoted.
            raise self._garbled(what, "" if received[:1] == b"[" else bytes(received)) from None
