"""Runs scripts over one asyncssh connection, set up from the fields of an Airflow ``ssh`` connection.

The SSH provider's own async hook is not used: it looks the connection up again at each login, which the
watcher's shared task must not do, and it has no time limit on connecting.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import asyncssh
from pydantic import AliasChoices, Field
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage
from airflow_hpc_provider.models.faults import AccessDenied, UnknownHost
from airflow_hpc_provider.models.site import Endpoint
from airflow_hpc_provider.models.specs import Seconds
from airflow_hpc_provider.transports.base import REMOTE_COMMAND, Channel, Transport, TransportSettings

# sshd allows ten sessions a connection, but frees them late: wider than this, some are refused.
_CHANNELS = 5


class SshSettings(TransportSettings):
    key_file: str | None = None
    private_key: str | None = Field(None, repr=False)
    passphrase: str | None = Field(
        None, repr=False, validation_alias=AliasChoices("passphrase", "private_key_passphrase")
    )
    host_key: str | None = None
    known_hosts: str | None = None
    no_host_key_check: bool = False
    conn_timeout: Seconds = Field(30, validation_alias=AliasChoices("conn_timeout", "timeout"))
    keepalive_interval: float = 15
    proxy_jump: str | None = None


class SshTransport(Transport):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._settings = endpoint.settings(SshSettings)
        super().__init__(str(endpoint.host), self._settings)
        self._connection: asyncssh.SSHClientConnection | None = None
        self._logging_in = asyncio.Lock()
        self._channels = asyncio.Semaphore(_CHANNELS)
        # asyncssh would write ten lines a command into the task's log.
        if not logging.getLogger("asyncssh").level:
            logging.getLogger("asyncssh").setLevel(logging.WARNING)

    @contextlib.asynccontextmanager
    async def _channel(self) -> AsyncIterator[Channel]:
        async with self._channels:
            connection = await self._connected()
            try:
                async with asyncio.timeout(self._settings.conn_timeout):
                    process = await connection.create_process(REMOTE_COMMAND, encoding=None, request_pty=False)
            except (asyncssh.Error, OSError) as error:
                connection.abort()
                raise self._lost(error) from error
            try:
                yield Channel(process.stdin, process.stdout, process.stderr)
            except asyncssh.Error as error:
                raise self._lost(error) from error
            except (ConnectionError, TimeoutError) as error:
                raise self._lost(error) from error
            finally:
                process.close()

    async def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _lost(self, error: Exception) -> ClusterUnreachable:
        return ClusterUnreachable(f"No SSH connection to {self.where}: {str(error) or 'timed out'}.")

    async def _connected(self) -> asyncssh.SSHClientConnection:
        async with self._logging_in:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self._log_in()
            return self._connection

    async def _log_in(self) -> asyncssh.SSHClientConnection:
        name = f"connection {self._endpoint.conn_id!r}"
        # When many log in at once, sshd drops some of the handshakes (MaxStartups).
        connect = AsyncRetrying(
            retry=retry_if_exception_type((asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError)),
            wait=wait_random_exponential(0.2, max=5),
            stop=stop_after_attempt(6),
            reraise=True,
        ).wraps(self._handshake)
        try:
            return await connect(await asyncio.to_thread(self._options))
        except asyncssh.PermissionDenied as error:
            raise AccessDenied(
                f"{self.where} rejected the login ({error.reason}). Check the login and the key or password of {name}."
            ) from None
        except asyncssh.HostKeyNotVerifiable:
            raise AccessDenied(
                f"The host key of {self.where} is unknown or has changed. Check it with the site, then set "
                f"host_key in {name} or add it to known_hosts."
            ) from None
        except asyncssh.KeyExchangeFailed as error:
            raise AccessDenied(
                f"{self.where} has no host key or algorithm that we accept ({error.reason}). Check host_key in {name}."
            ) from None
        except (ValueError, FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise InvalidStage(
                f"A key, known_hosts file or SSH config of {name} cannot be used: {error}. Check key_file, "
                "private_key, private_key_passphrase and host_key."
            ) from None
        except socket.gaierror as error:
            kind = ClusterUnreachable if error.errno == socket.EAI_AGAIN else UnknownHost
            raise kind(f"The host name {self.where!r} of {name} does not resolve: {error}.") from None
        except (asyncssh.Error, OSError) as error:
            raise self._lost(error) from error

    async def _handshake(self, options: dict[str, Any]) -> asyncssh.SSHClientConnection:
        return await asyncssh.connect(self.where, **options)

    def _options(self) -> dict[str, Any]:
        """What the connection leaves unset is left to ``~/.ssh/config``."""
        settings = self._settings
        given: dict[str, Any] = {
            "port": self._endpoint.port,
            "username": self._endpoint.login,
            "password": self._endpoint.password,
            "passphrase": settings.passphrase,
            "tunnel": settings.proxy_jump,
            "connect_timeout": settings.conn_timeout,
            "keepalive_interval": settings.keepalive_interval,
        }
        options = {key: value for key, value in given.items() if value}
        if settings.private_key:
            options["client_keys"] = [asyncssh.import_private_key(settings.private_key, settings.passphrase)]
        elif settings.key_file:
            options["client_keys"] = [str(Path(settings.key_file).expanduser())]
        if settings.host_key:
            # As in the SSH provider, a key with no type in front is RSA.
            key = settings.host_key.strip()
            options["known_hosts"] = (
                [asyncssh.import_public_key(key if " " in key else f"ssh-rsa {key}")],
                [],
                [],
            )
        elif settings.no_host_key_check or str(settings.known_hosts or "").lower() == "none":
            options["known_hosts"] = None
        elif settings.known_hosts:
            options["known_hosts"] = str(Path(settings.known_hosts).expanduser())
        return options
