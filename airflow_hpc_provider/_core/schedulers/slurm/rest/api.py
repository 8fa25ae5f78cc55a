"""Calls slurmrestd in the newest version of its API that we both know."""

import asyncio
import getpass
import json
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from airflow_hpc_provider._core.model.faults import AccessDenied, UnreadableReply
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.settings import SlurmSettings
from airflow_hpc_provider._core.schedulers.http import Http, HttpReply
from airflow_hpc_provider._core.schedulers.slurm.rest.tokens import Token, Tokens
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: The last version that takes a job's options as sbatch spells them. Slurm 22.05 to 23.11 have it.
OLD = 38
# Not 39, which only releases that also have 38 or 40 offer.
VERSIONS = (45, 44, 43, 42, 41, 40, OLD)

# A listing has everybody's jobs, at up to 10 kB each.
_LONGEST_REPLY = 1024**3
_NOT_AUTHENTICATED = 1007
_DENIALS = (401, 403, 511)
_NOT_FOUND = 404
_HINT_FOR_OLD = " Slurm before 23.02 says so both when its controller is down and when it rejects the token."

Trim = Callable[[dict[str, Any]], Any]


class Answer(NamedTuple):
    status: int
    #: Empty unless it is slurmrestd's own, which always has a list of errors.
    body: dict[str, Any]
    #: In Slurm's words; empty if all went well.
    error: str

    @property
    def has_no_route(self) -> bool:
        return self.status == _NOT_FOUND and not self.body


class Api:
    def __init__(self, endpoint: Endpoint) -> None:
        settings = endpoint.settings(SlurmSettings)
        self._url, self._login, self._conn_id = str(settings.rest_url), endpoint.login, endpoint.conn_id
        self.url = urlsplit(self._url)
        self.where = self.url.netloc
        self.tokens = Tokens(endpoint)
        # slurmrestd hangs up after an error without saying so, which would put the next submission in doubt.
        headers = {"Accept": "application/json", "Connection": "close"}
        self._http = Http(timeout=settings.command_timeout, headers=headers, denials=(), longest=_LONGEST_REPLY)
        self._negotiating = asyncio.Lock()
        self._version: int | None = None
        #: Slurm's own, once a version has been agreed.
        self.release = ""
        #: Whose jobs they are, and the token, as of the last request.
        self.user = self.token = ""

    async def close(self) -> None:
        await self._http.close()

    async def version(self) -> int:
        async with self._negotiating:
            self._version = self._version or await self._negotiate()
            return self._version

    async def call(self, method: str, path: str, *, trim: Trim | None = None, **options: Any) -> Answer:
        """``path`` has ``{}`` for the version. ``options`` are those of ``Http.request``.

        :param trim: is applied to each object of the reply as it is read, so that a long one takes little memory.
        """
        version = await self.version()
        answer = await self._authenticated(method, path.format(f"v0.0.{version}"), trim, options)
        if answer.has_no_route and path.startswith("slurm/"):
            self._version = None
            raise ClusterUnreachable(f"slurmrestd on {self.where} no longer has v0.0.{version} of its API.")
        return answer

    async def items(self, path: str, key: str, *, trim: Trim | None = None) -> list[Any]:
        """The list called ``key`` in a reply that is beyond doubt whole."""
        return self.items_of(await self.call("GET", path, trim=trim), key)

    def items_of(self, answer: Answer, key: str) -> list[Any]:
        if answer.error and answer.body:
            hint = _HINT_FOR_OLD if self._version == OLD and "Unspecified error" in answer.error else ""
            raise ClusterUnreachable(f"slurmrestd on {self.where} could not list the {key}: {answer.error}.{hint}")
        if answer.error or not isinstance(found := answer.body.get(key), list):
            raise UnreadableReply(f"{self.where} sent no list of {key} that can be read: {answer.error}")
        return found

    async def _negotiate(self) -> int:
        for version in VERSIONS:
            answer = await self._authenticated("GET", f"slurm/v0.0.{version}/ping", None, {})
            if answer.body:
                meta = answer.body.get("meta") or {}
                self.release = str((meta.get("slurm") or meta.get("Slurm") or {}).get("release", ""))
                return version
            if not answer.has_no_route:
                raise UnreadableReply(f"{self.where} does not answer as slurmrestd does: {answer.error}")
        raise AccessDenied(
            f"{self._url} has none of the versions v0.0.{OLD} and v0.0.{VERSIONS[-2]} to v0.0.{VERSIONS[0]} of Slurm's "
            f"API. Check the rest_url of connection {self._conn_id!r}, which ends before /slurm/v0.0.N. Slurm "
            "must be 22.05 or later; if it is newer than this provider, upgrade that."
        )

    async def _authenticated(self, method: str, path: str, trim: Trim | None, options: dict[str, Any]) -> Answer:
        token = await self.tokens.current()
        answer = await self._request(token, method, path, trim, options)
        # slurmdbd has its own key, and may take no token at all.
        if _is_denial(answer) and path.startswith("slurm/"):
            if other := await self.tokens.instead_of(token):
                answer = await self._request(other, method, path, trim, options)
            if _is_denial(answer):
                raise AccessDenied(
                    f"slurmrestd on {self.where} rejected the token for {self.user}: {answer.error}. Check the login, "
                    f"and the password or token_command, of connection {self._conn_id!r}."
                )
        return answer

    async def _request(
        self, token: Token, method: str, path: str, trim: Trim | None, options: dict[str, Any]
    ) -> Answer:
        self.user, self._http.secrets = self._login or token.user or getpass.getuser(), {token.text}
        self.token = token.text
        headers = {"X-SLURM-USER-NAME": self.user.encode(), "X-SLURM-USER-TOKEN": token.text.encode()}
        reply = await self._http.request(method, f"{self._url}/{path}", headers=headers, explains=_is_own, **options)
        return await asyncio.to_thread(self._read, reply, trim)

    def _read(self, reply: HttpReply, trim: Trim | None) -> Answer:
        try:
            # Names and comments are whatever bytes their owners gave.
            body = json.loads(reply.body.decode(errors="replace"), object_hook=trim, strict=False)
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict) or not isinstance(body.get("errors"), list):
            return Answer(reply.status, {}, f"HTTP {reply.status}: {self._http.quoted(reply.body[:2000])}")
        said = dict.fromkeys(filter(None, map(_words, body["errors"])))
        error = self._http.quoted("; ".join(said)) or ("" if reply.status < 300 else f"HTTP {reply.status}")
        return Answer(reply.status, body, error)


def _is_own(reply: HttpReply) -> bool:
    """slurmrestd gives a 5xx for a plain refusal too. A proxy's is an outage."""
    return reply.status in _DENIALS or b'"errors"' in reply.body


def _words(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)
    # 22.05 reports an array's update as an error, with no cause, when it has succeeded.
    if not error.get("error") and "job array update" in str(error.get("description")):
        return ""
    parts = (error.get("description"), error.get("error"))
    return ": ".join(str(part) for part in parts if part and part != "Batch job submission failed")


def _is_denial(answer: Answer) -> bool:
    errors = (each for each in answer.body.get("errors", ()) if isinstance(each, dict))
    if answer.body:
        return any(_NOT_AUTHENTICATED in (each.get("error_number"), each.get("error_code")) for each in errors)
    return answer.status in _DENIALS
