"""Submits through the real iDDS and PanDA clients, in a child process that has one connection's environment."""

import asyncio
import contextlib
import importlib.util
import json
import os
import re
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from airflow_hpc_provider._core.model.answers import Rejected
from airflow_hpc_provider._core.schedulers.panda.credentials import Credentials
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.settings import Connection
from airflow_hpc_provider._core.transports.base import Channel
from airflow_hpc_provider._core.transports.exchanges import exchange
from airflow_hpc_provider._core.transports.local import process_channel
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage, OutcomeUnknown

_INHERITED = re.compile(r"PATH|LD_LIBRARY_PATH|LANG|SSL_CERT_(FILE|DIR)|(?i:(https|all|no)_proxy)")
_STARTING = 60
# The relay reports its own failure to reach iDDS, and iDDS its database's, in the shape of a refusal.
_PASSING = re.compile(
    r"connection|timed? ?out|unavailable|gateway|Response is None|deadlock|OperationalError|Duplicated object",
    re.IGNORECASE,
)


def require_libraries() -> None:
    """Finds them without loading them."""
    for name in ("idds", "pandaclient"):
        if importlib.util.find_spec(name) is None:
            raise _missing(f"No module named {name!r}")


def _missing(cause: str) -> InvalidStage:
    return InvalidStage(
        f"Submitting to PanDA needs the iDDS and PanDA clients ({cause}). Install them on every worker: "
        "pip install 'airflow-hpc-provider[panda]'"
    )


class Client:
    def __init__(self, server: Server, channel: Channel) -> None:
        self._server = server
        self._channel = channel
        self._allowance = _STARTING

    async def upload(self, path: Path) -> None:
        """The cache never overwrites a file, so another attempt needs another name."""
        try:
            code, said = await self._call("upload", path=str(path))
        except OutcomeUnknown as error:
            raise ClusterUnreachable(str(error)) from None
        if (code, said) == (0, "True"):
            return
        text = self._server.quoted(said)
        if code or "<" in text or _PASSING.search(text):
            raise ClusterUnreachable(f"The sandbox did not reach {self._server.title}: {text}")
        raise HpcError(f"{self._server.title} refused the sandbox: {text}")

    async def submit(self, what: str, **arguments: Any) -> int | Rejected:
        """A ``workflow`` or a ``work``: its id, or the refusal. Raises ``OutcomeUnknown`` for all else."""
        reply = await self._call(f"submit_{what}", **arguments)
        match reply:
            case [0, [True, int(made) | str(made)]] if str(made).isdecimal():
                return int(made)
            case [0, [True, [False | -1, said]] | [False, said]]:
                # The rest is a dump of the SQL statement, with the whole work in it.
                text = self._server.quoted(said)
                if not _PASSING.search(text):
                    return Rejected(f"{self._server.title} refused the {what}: {text}")
        raise OutcomeUnknown(f"{self._server.title} did not confirm a {what}: {self._server.quoted(reply[1])}")

    async def _call(self, name: str, **arguments: Any) -> Any:
        with exchange("idds client", {name: arguments}) as noted:
            noted.received = await self._ask_child(name, arguments)
        return noted.received

    async def _ask_child(self, name: str, arguments: dict[str, Any]) -> Any:
        limit, self._allowance = self._server.connection.extras.request_timeout + self._allowance, 0
        line = b""
        try:
            async with asyncio.timeout(limit):
                self._channel.stdin.write(f"{json.dumps([name, arguments])}\n".encode())
                await self._channel.stdin.drain()
                while not line.endswith(b"\n"):
                    if not (chunk := await self._channel.stdout.read(65536)):
                        raise BrokenPipeError
                    line += chunk
        except TimeoutError:
            raise OutcomeUnknown(f"{self._server.title} gave no reply within the request_timeout.") from None
        except OSError:
            said = self._server.quoted((await self._channel.stderr.read(65536))[-300:])
            raise OutcomeUnknown(f"The process that submits to {self._server.title} has died. {said}") from None
        answer = json.loads(line)
        if "missing" in answer:
            raise _missing(answer["missing"])
        if "crash" in answer:
            raise HpcError(f"The iDDS client failed: {self._server.quoted(answer['crash'])}")
        return answer["reply"]


@contextlib.asynccontextmanager
async def open_client(server: Server, cache: str) -> AsyncIterator[Client]:
    """An error that leaves the block kills the child, so that it sends nothing more."""
    credentials = await server.credentials()
    script = str(Path(__file__).with_name("child.py"))
    argv = [sys.executable, "-P", script, credentials.ca_file or "", credentials.ca_dir or ""]
    with tempfile.TemporaryDirectory(prefix="airflow-hpc-") as home:
        async with process_channel(argv, _environment(server.connection, credentials, home, cache)) as channel:
            yield Client(server, channel)
            channel.stdin.write_eof()


def _environment(connection: Connection, credentials: Credentials, home: str, cache: str) -> dict[str, str]:
    """iDDS copies some variables, ``OIDC_AUTH_ID_TOKEN`` among them, into each job's command line."""
    env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)} | {
        "HOME": home,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        # Each of these three defaults to a server at CERN.
        "PANDA_URL": connection.url,
        "PANDA_URL_SSL": connection.url,
        "PANDACACHE_URL": cache or connection.cache_url,
        # Without these two it would pick a cache host of its own, and run a shell to find authorities.
        "PANDA_BEHIND_REAL_LB": "true",
        "X509_CERT_DIR": home,
        "IDDS_CLIENT_MODE": "true",
    }
    if connection.extras.idds_url:
        env["IDDS_HOST"] = connection.extras.idds_url
    if credentials.token:
        vo = str(connection.extras.vo)
        return env | {"PANDA_AUTH": "oidc", "PANDA_AUTH_VO": vo, "PANDA_AUTH_ID_TOKEN": credentials.token}
    return env | {"X509_USER_PROXY": str(credentials.proxy)}
