"""Bohrium's job API. The access key goes to this host alone, and only in headers."""

import asyncio
import contextlib
import re
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from airflow_hpc_provider._core.model.faults import AccessDenied, UnreadableReply
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.bohrium.settings import (
    OLDER_HOST,
    BohriumSettings,
    access_key_of,
    address_of,
)
from airflow_hpc_provider._core.schedulers.http import Http, HttpReply
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage, OutcomeUnknown

PAGE = 100

_GIVE_UP = 8
_UNAUTHORISED = "2000"
_REMEDY = "Check the access key in the connection's password, and that it is for this host."
# Bohrium's error codes are not published, so failures are told apart by their words.
_RATE_LIMIT = re.compile(r"too frequent|too many requests|rate.?limit|频繁", re.IGNORECASE)
_BROKEN = re.compile(
    r"timed? ?out|deadline|internal (server )?error|rpc error|service unavailable|超时|繁忙|内部错误", re.IGNORECASE
)
_NO_ROUTE = re.compile(r"^$|route|page not found", re.IGNORECASE)
_NO_SUCH_JOB = re.compile(r"not.?found|not exist|no such|permission|不存在|权限", re.IGNORECASE)

_Result = TypeVar("_Result")
Json = dict[str, Any]
JobId = int | str


class Refused(InvalidStage):
    """Bohrium understood a request and turned it down."""

    def __init__(self, message: str, said: str = "") -> None:
        super().__init__(message)
        self.said = said


class NoRoute(Refused):
    """This host does not have the call at all."""


def job_id(value: object) -> JobId | None:
    """A number, but in the sandbox 32 hexadecimal digits."""
    return str(value) if re.fullmatch(r"[0-9a-fA-F]{32}", str(value)) else number(value) or None


def number(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"-?[0-9]{1,20}", str(value)) else None


def unwrap(http: Http, answer: HttpReply, title: str, action: str, *, once: bool = False) -> Any:
    """The ``data`` of a reply, from either host. ``action`` completes "refused to"."""
    unclear = OutcomeUnknown if once else ClusterUnreachable
    reply = answer.json()
    if not isinstance(reply, dict) or "code" not in reply:
        if not 400 <= answer.status < 500:
            unreadable = OutcomeUnknown if once else UnreadableReply
            raise unreadable(f"{title} gave an unreadable reply when asked to {action}: {http.quoted(answer.body)}")
        raise Refused(f"{title} refused to {action} (HTTP {answer.status}): {http.quoted(answer.body)}.")
    code = str(reply["code"])
    if code in ("0", "0000"):
        return reply.get("data")
    error = reply.get("error") or reply.get("message")
    if isinstance(error, dict):
        error = error.get("msg") or error.get("message") or error
    said = http.quoted(error or f"code {code}").rstrip(".")
    if code == _UNAUTHORISED:
        raise AccessDenied(f"{title} denied access: {said}. {_REMEDY}")
    if _RATE_LIMIT.search(said):
        raise ClusterUnreachable(f"{title} asks for fewer requests: {said}.")
    if _BROKEN.search(said):
        raise unclear(f"{title} failed to {action}: {said}.")
    raise Refused(f"{title} refused to {action}: {said}.", said)


async def together(work: Iterable[Coroutine[Any, Any, _Result]], width: int) -> list[_Result | HpcError]:
    """Each result or ``HpcError``, in order, with ``width`` under way at a time.

    Pass a generator: after a denial, or several outages in a row, the rest are not begun, and are left out.
    """
    results: dict[int, _Result | HpcError] = {}
    numbered, failures = enumerate(work), 0

    async def lane() -> None:
        nonlocal failures
        while failures < _GIVE_UP and (item := next(numbered, None)):
            try:
                results[item[0]] = await item[1]
                failures = 0
            except HpcError as error:
                results[item[0]] = error
                failures += _GIVE_UP if isinstance(error, AccessDenied) else isinstance(error, ClusterUnreachable)

    try:
        async with asyncio.TaskGroup() as lanes:
            for _ in range(width):
                lanes.create_task(lane())
    except ExceptionGroup as crashes:
        raise crashes.exceptions[0] from None
    return [results[at] for at in sorted(results)]


class Api:
    def __init__(self, endpoint: Endpoint, settings: BohriumSettings) -> None:
        self._url = address_of(endpoint)
        host = urlsplit(self._url).hostname
        self.title = f"Bohrium at {host}"
        self.version = settings.api_version or ("v1" if host == OLDER_HOST else "v4")
        self._sandbox = settings.sandbox
        #: By call: the version that last had it, where hosts differ.
        self._found: dict[str, str] = {}
        key = access_key_of(endpoint)
        # The older host is not known to accept the Bearer header alone.
        headers = {"Authorization": f"Bearer {key}", "accessKey": key}
        if settings.app_secret:
            headers["x-app-key"] = settings.app_secret
        self.http = Http(
            timeout=settings.request_timeout, headers=headers, secrets=(key, settings.app_secret), remedy=_REMEDY
        )

    async def user(self) -> str:
        data = await self._call("GET", "v1/ak/get", "check the access key")
        return self.http.quoted(_mapping(data).get("user_id", "unknown"))

    async def add_group(self, project: int, name: str) -> int:
        action = f"make a job group in project {project}"
        body = {"name": name, "projectId": project}
        data = await self._call("POST", f"{self.version}/job_group/add", action, json=body)
        if not (group := number(_mapping(data).get("groupId"))):
            raise ClusterUnreachable(f"{self.title} gave no id when asked to {action}.")
        return group

    async def create(self, project: int, name: str, group: int | None) -> Json:
        """Reserves an id and a place for the upload. It schedules nothing, so it can be repeated."""
        body = {"projectId": project, "name": name, **({"bohrGroupId": group} if group else {})}
        data = _mapping(await self._call("POST", self._job("create", self.version), "create the job", json=body))
        if not (job_id(data.get("jobId")) and data.get("storePath") and data.get("token")):
            # As an outage, this would leave one more unused record at every try.
            raise Refused(
                f"{self.title} created a job, but gave no place for its files, or an id that cannot be read "
                f"({self.http.quoted(data.get('jobId'))}). Check the connection's api_version and sandbox."
            )
        return data

    async def add(self, body: Json) -> Json:
        """Schedules the job. A second add may make a second job."""
        route = self._job("add", "v4" if self.version == "v4" else "v2")
        data = _mapping(await self._call("POST", route, "start the job", once=True, json=body))
        if not job_id(data.get("jobId")):
            raise OutcomeUnknown(f"{self.title} gave no id when asked to start job {body['jobId']}.")
        return data

    async def page(self, group: int, page: int) -> tuple[list[Json], int | None]:
        """Some of a group's jobs, and how many there are."""
        query = {"groupId": group, "page": page, "pageSize": PAGE}
        data = _mapping(await self._in_either("GET", "list", "list jobs", params=query))
        items = data.get("items")
        return list(map(_mapping, items)) if isinstance(items, list) else [], number(data.get("total"))

    async def detail(self, job_id: object, bohr_id: object = None) -> Json | None:
        """None if Bohrium says that we have no such job. ``NoRoute`` if this host describes no single job."""
        routes = [self._job(str(job_id)), *([f"v4/job/detail/{bohr_id}"] if bohr_id and not self._sandbox else [])]
        for route in routes[:-1]:
            with contextlib.suppress(NoRoute):
                return await self._detail(route, job_id)
        return await self._detail(routes[-1], job_id)

    async def _detail(self, route: str, job_id: object) -> Json | None:
        try:
            data = await self._call("GET", route, f"describe job {job_id}")
        except NoRoute:
            raise
        except Refused as refusal:
            if _NO_SUCH_JOB.search(refusal.said):
                return None
            raise ClusterUnreachable(str(refusal)) from None
        if data and number(_mapping(data).get("status")) is None:
            raise UnreadableReply(f"{self.title} described job {job_id} without its status: {self.http.quoted(data)}")
        return _mapping(data) or None

    async def log(self, job_id: object, file: str, page: int, size: int) -> object:
        query = {"logFile": file, "page": page, "pageSize": size}
        return _mapping(await self._in_either("GET", "{}/log", "give a log", job_id, params=query)).get("log")

    async def terminate(self, job_id: object) -> None:
        await self._in_either("POST", "terminate/{}", f"terminate job {job_id}", job_id)

    async def kill(self, job_id: object) -> None:
        await self._call("POST", self._job(f"kill/{job_id}", self.version), f"kill job {job_id}")

    async def _in_either(self, method: str, path: str, action: str, job_id: object = None, **options: Any) -> Any:
        """For the calls that the vendor documents under v1, and its users report under v4."""
        first, own = self._found.get(path, "v1"), path.format(job_id)
        try:
            return await self._call(method, self._job(own, first), action, **options)
        except NoRoute:
            if self._sandbox:
                raise
        other = "v4" if first == "v1" else "v1"
        data = await self._call(method, self._job(own, other), action, **options)
        self._found[path] = other
        return data

    def _job(self, path: str, version: str = "v1") -> str:
        return f"v1/sandbox/job/{path}" if self._sandbox else f"{version}/job/{path}"

    async def _call(self, method: str, route: str, action: str, *, once: bool = False, **options: Any) -> Any:
        answer = await self.http.request(method, f"{self._url}/openapi/{route}", once=once, **options)
        try:
            return unwrap(self.http, answer, self.title, action, once=once)
        except Refused as refusal:
            if answer.status != 404:
                raise
            hint = f"If it has no route {route}, correct the connection's host or api_version (now {self.version})."
            raise (NoRoute if _NO_ROUTE.search(refusal.said) else Refused)(f"{refusal} {hint}", refusal.said) from None


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}
