"""Runs scripts over one asyncssh connection, set up from the fields of an Airflow ``ssh`` connection."""

import asyncio
import contextlib
import copy
import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh import ConfigParseError
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from airflow_hpc_provider._core.model.faults import AccessDenied, LoginRejected, UnknownHost
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.transports.base import REMOTE_COMMAND, Channel, Transport
from airflow_hpc_provider._core.transports.credentials import Credentials
from airflow_hpc_provider._core.transports.settings import SESSIONS, Hop, SshSettings, hops
from airflow_hpc_provider._core.transports.user_config import UserConfig
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

# From Paramiko's names, which disabled_algorithms is written in.
_ALGORITHMS = {
    "ciphers": "encryption_algs",
    "macs": "mac_algs",
    "kex": "kex_algs",
    "keys": "server_host_key_algs",
    "pubkeys": "signature_algs",
}
_DENIAL_STANDS = 30
_MOST_HOPS = 10
# asyncssh would begin with ChaCha20, which costs it three times the CPU.
_FASTEST_FIRST = "^aes256-gcm@openssh.com,aes128-gcm@openssh.com"


class SshTransport(Transport):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._settings = endpoint.settings(SshSettings)
        super().__init__(str(endpoint.host), self._settings)
        self._last_hop = Hop(self.where, endpoint.port, endpoint.login)
        self._connection: asyncssh.SSHClientConnection | None = None
        self._logging_in = asyncio.Lock()
        self._credentials = Credentials(endpoint)
        self._denial: AccessDenied | None = None
        self._denied_until = 0.0
        self._sessions = asyncio.Semaphore(SESSIONS)
        # asyncssh would write ten lines a command into the task's log.
        if not logging.getLogger("asyncssh").level:
            logging.getLogger("asyncssh").setLevel(logging.WARNING)

    @contextlib.asynccontextmanager
    async def _channel(self) -> AsyncIterator[Channel]:
        async with self._sessions:
            process = await self._start(await self._connected())
            try:
                yield Channel(process.stdin, process.stdout, process.stderr)
            except (asyncssh.Error, ConnectionError, TimeoutError) as error:
                raise _lost(self.where, error) from error
            finally:
                process.close()

    def credentials_stamp(self) -> object:
        return self._credentials.stamp()

    async def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    async def _start(self, connection: asyncssh.SSHClientConnection) -> asyncssh.SSHClientProcess[bytes]:
        try:
            async with asyncio.timeout(self._settings.conn_timeout):
                while True:
                    try:
                        return await connection.create_process(REMOTE_COMMAND, encoding=None, request_pty=False)
                    except asyncssh.ChannelOpenError:
                        if connection.is_closed():
                            raise
                    # The site's MaxSessions is lower than ours, so this waits for one of them to end.
                    await asyncio.sleep(0.2)
        except (asyncssh.Error, OSError) as error:
            connection.abort()
            raise _lost(self.where, error) from error

    async def _connected(self) -> asyncssh.SSHClientConnection:
        async with self._logging_in:
            if self._connection is None or self._connection.is_closed():
                # Scripts that waited for one login share its rejection, since sites count failed logins.
                if self._denial and time.monotonic() < self._denied_until and self._denial.stands():
                    raise copy.copy(self._denial)
                if not self._credentials.names_a_key:
                    with _explained(self.where, self._endpoint.conn_id, jump=False):
                        self._credentials.also_in((await asyncio.to_thread(UserConfig, self._last_hop)).key_files())
                try:
                    self._connection = await self._credentials.log_in(self._log_in)
                except AccessDenied as error:
                    self._denial, self._denied_until = error, time.monotonic() + _DENIAL_STANDS
                    raise
            return self._connection

    async def _log_in(self) -> asyncssh.SSHClientConnection:
        with _explained(self.where, self._endpoint.conn_id, jump=False):
            *jumps, last = await asyncio.to_thread(self._route)
        with contextlib.ExitStack() as on_failure:
            tunnel = None
            for hop, settings in jumps:
                tunnel = await self._reach(hop, settings, tunnel, jump=True)
                on_failure.callback(tunnel.abort)
            connection = await self._reach(*last, tunnel, jump=False)
            on_failure.pop_all()
        return connection

    def _route(self) -> list[tuple[Hop, SshSettings]]:
        """The connection's keys and host checks are not for the jump hosts that only the config names."""
        settings, last = self._credentials.settings, self._last_hop
        route = [(hop, settings) for hop in (*hops(settings.jump_host), last)]
        plain = SshSettings(**settings.model_dump(include={"passphrase", "conn_timeout", "keepalive_interval"}))
        while earlier := UserConfig(route[0][0]).jump_hosts():
            route[:0] = ((hop, plain) for hop in earlier)
            if len(route) > _MOST_HOPS:
                raise ConfigParseError(f"the ProxyJump of {earlier[0].host} leads back to itself")
        return route

    async def _reach(
        self, hop: Hop, settings: SshSettings, tunnel: asyncssh.SSHClientConnection | None, *, jump: bool
    ) -> asyncssh.SSHClientConnection:
        # When many log in at once, sshd drops some of the handshakes (MaxStartups).
        attempts = AsyncRetrying(
            retry=retry_if_exception_type((asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError)),
            wait=wait_random_exponential(0.2, max=5),
            stop=stop_after_attempt(6),
            reraise=True,
        )
        with _explained(hop.host, self._endpoint.conn_id, jump=jump):
            options = await asyncio.to_thread(self._options, hop, settings, jump=jump)
            async for attempt in attempts:
                with attempt:
                    connection = await asyncssh.connect(hop.host, tunnel=tunnel or (), **options)
        if tunnel:
            # So that closing the last connection closes the whole chain.
            connection.set_tunnel(tunnel)
        return connection

    def _options(self, hop: Hop, settings: SshSettings, *, jump: bool) -> dict[str, Any]:
        """What the connection leaves unset is left to ``~/.ssh/config``. A jump host never gets the password."""
        config, password = UserConfig(hop), (self._endpoint.password or "").strip()
        # For the SSH provider, the password also unlocks a key file.
        passphrase = settings.passphrase or password or None
        given: dict[str, Any] = {
            "port": hop.port,
            "username": hop.login,
            "passphrase": settings.passphrase,
            "connect_timeout": settings.conn_timeout,
            "keepalive_interval": settings.keepalive_interval,
            **{
                option: "-" + ",".join(settings.disabled_algorithms[kind])
                for kind, option in _ALGORITHMS.items()
                if settings.disabled_algorithms.get(kind)
            },
        }
        options = config.options(settings.passphrase) | {key: value for key, value in given.items() if value}
        if not settings.compress:
            # On a fast link, compressing takes longer than sending.
            options["compression_algs"] = ["none", "zlib@openssh.com"]
        if settings.ciphers:
            barred = settings.disabled_algorithms.get("ciphers", ())
            options["encryption_algs"] = ",".join(each for each in settings.ciphers if each not in barred)
        elif "encryption_algs" not in options and not config.names_ciphers:
            options["encryption_algs"] = _FASTEST_FIRST
        if password and not jump:
            options.update(password=password, client_factory=lambda: _Prompted(password))

        keys: list[Any] = []
        if settings.private_key:
            keys = [asyncssh.import_private_key(settings.private_key, passphrase)]
        elif settings.key_file:
            keys = [*asyncssh.load_keypairs(str(Path(settings.key_file).expanduser()), passphrase)]
        if settings.certificate:
            keys = [*asyncssh.load_keypairs([(keys[-1], asyncssh.import_certificate(settings.certificate))])]
        if keys and jump:
            # The jump host may have a key of its own, in the config or under a usual name.
            keys += config.keys(settings.passphrase) or asyncssh.SSHClientConnectionOptions().client_keys or ()
        if keys or not (settings.look_for_keys or jump):
            options["client_keys"] = keys or None

        if settings.host_key and not jump:
            options["known_hosts"] = ([asyncssh.import_public_key(settings.host_key)], [], [])
        elif settings.trusts_any_host:
            options["known_hosts"] = None
        elif settings.known_hosts:
            options["known_hosts"] = str(Path(settings.known_hosts).expanduser())
        return options


class _Prompted(asyncssh.SSHClient):
    """Gives the password, once, to a server that asks by keyboard-interactive, in whatever language."""

    def __init__(self, password: str) -> None:
        self._answers = [password]
        self._tried = False

    def kbdint_auth_requested(self) -> str | None:
        tried, self._tried = self._tried, True
        return None if tried else ""

    def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        return [self._answers.pop() for _ in prompts] if len(prompts) <= len(self._answers) else None


def _lost(host: str, error: Exception) -> ClusterUnreachable:
    return ClusterUnreachable(f"No SSH connection to {host}: {str(error) or 'timed out'}.")


@contextlib.contextmanager
def _explained(host: str, conn_id: str | None, *, jump: bool) -> Iterator[None]:
    name = f"connection {conn_id!r}"
    who = f"the jump host {host}" if jump else host
    try:
        yield
    except asyncssh.PermissionDenied as error:
        remedy = "the jump host's user and the key" if jump else "the login and the key or password"
        raise LoginRejected(
            f"{who} rejected the login ({error.reason}). Check {remedy} of {name}. Where a second factor "
            "is asked for, use the openssh transport."
        ) from None
    except asyncssh.HostKeyNotVerifiable:
        remedy = "add it to known_hosts" if jump else f"set host_key in {name} or add it to known_hosts"
        raise AccessDenied(
            f"The host key of {who} is unknown or has changed. Check it with the site, then {remedy}."
        ) from None
    except asyncssh.KeyExchangeFailed as error:
        raise AccessDenied(
            f"No host key or algorithm of {who} is accepted ({error.reason}). Check host_key in {name}."
        ) from None
    except ConfigParseError as error:
        raise InvalidStage(
            f"The SSH config cannot be used for {name}: {error}. Change that, or set transport to openssh."
        ) from None
    except (ValueError, FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InvalidStage(
            f"A key or known_hosts file of {name} cannot be used: {error}. Check key_file, "
            "private_key, certificate and private_key_passphrase."
        ) from None
    except socket.gaierror as error:
        kind = ClusterUnreachable if error.errno == socket.EAI_AGAIN else UnknownHost
        raise kind(f"The host name {host!r} of {name} does not resolve: {error}.") from None
    except (asyncssh.Error, OSError) as error:
        raise _lost(who, error) from error
