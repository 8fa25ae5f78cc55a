"""Runs scripts through the system's ``ssh``, as sessions of one login that all processes share.

That login is the user's own ControlMaster while one is open, and otherwise a master of ours.
"""

import contextlib
import math
import os
import re
import shutil
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from airflow_hpc_provider._core.model.faults import AccessDenied, LoginRejected, UnknownHost
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.transports import certificates
from airflow_hpc_provider._core.transports.base import REMOTE_COMMAND, Channel, Transport
from airflow_hpc_provider._core.transports.credentials import Credentials
from airflow_hpc_provider._core.transports.local import clean_environment, process_channel, run_program
from airflow_hpc_provider._core.transports.locks import digest, one_of, private_folder, write_whole
from airflow_hpc_provider._core.transports.settings import SESSIONS, SshSettings
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage

# How ssh finds credentials.
_CREDENTIALS = ("SSH_AUTH_SOCK", "KRB5CCNAME", "KRB5_CONFIG", "KRB5_CLIENT_KTNAME", "XDG_RUNTIME_DIR")
# What a config written for interactive use may switch on.
_UNATTENDED = ("-T", "-x", "-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no")
_IDLE_SECONDS = 300


class OpenSshTransport(Transport):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._settings = settings = endpoint.settings(SshSettings)
        super().__init__(str(endpoint.host), settings)
        self._name = f"connection {endpoint.conn_id!r}"
        if endpoint.password or settings.private_key or settings.passphrase:
            raise InvalidStage(
                f"The openssh transport cannot use the password, private_key or passphrase of {self._name}. Remove "
                "it and use key_file, an agent or an open ControlMaster; or set transport to ssh."
            )
        self._env = clean_environment() | {key: os.environ[key] for key in _CREDENTIALS if key in os.environ}
        self._sockets: tuple[str | None, str] | None = None
        self._proxied = False
        self._credentials = Credentials(endpoint)

    def credentials_stamp(self) -> object:
        return self._credentials.stamp()

    @contextlib.asynccontextmanager
    async def _channel(self) -> AsyncIterator[Channel]:
        socket = await self._master()
        async with one_of(SESSIONS, private_folder() / f"{digest(socket)}.session"):
            # Without a way out of its own, ssh cannot answer a refused session with a second login.
            argv = self._command(_control(socket), "-oControlMaster=no", "-oProxyCommand=false", *_UNATTENDED)
            async with process_channel([*argv, REMOTE_COMMAND], self._env) as channel:
                yield channel

    def _cut_short(self, errors: str) -> ClusterUnreachable:
        if "Session open refused" in errors:
            return ClusterUnreachable(f"{self.where} allows no more sessions on this login for now (MaxSessions).")
        return super()._cut_short(errors)

    async def _master(self) -> str:
        """The socket of an open login."""
        users, ours = self._sockets = self._sockets or await self._find_sockets()
        for socket in filter(None, (users, ours)):
            if await self._is_open(socket):
                return socket
        async with one_of(1, Path(f"{ours}.login")):
            if not await self._is_open(ours):
                await self._credentials.log_in(lambda: self._log_in(ours))
        return ours

    async def _find_sockets(self) -> tuple[str | None, str]:
        if not shutil.which("ssh", path=self._env.get("PATH")):
            raise InvalidStage(f"The openssh transport of {self._name} needs ssh on the PATH. Install OpenSSH.")
        code, said = await self._ssh(self._command("-G", *self._login_options()))
        if code:
            raise InvalidStage(f"ssh cannot use {self._name}: {_one_line(said)}. Check it, and ~/.ssh/config.")
        self._proxied = bool(re.search(r"^proxy(jump|command) ", said, re.MULTILINE))
        keys, own = (re.findall(rf"(?m)^{kind}file (.+?)\r?$", said) for kind in ("identity", "certificate"))
        self._credentials.also_in([*certificates.beside(keys), *(Path(each).expanduser() for each in own)])  # noqa: ASYNC240
        users = re.search(r"^controlpath (.+)$", said, re.MULTILINE)
        # Named after all that decides the login, so that one connection never rides on another's credentials.
        return users and users[1], str(private_folder() / digest(said))

    async def _is_open(self, socket: str) -> bool:
        if not os.path.exists(socket):  # noqa: ASYNC240, PTH110 - a look at one local name
            return False
        code, _ = await self._ssh(["ssh", "-F", os.devnull, _control(socket), "-O", "check", "master"])
        return code == 0

    async def _log_in(self, socket: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(socket)  # noqa: PTH108
        master = ("-f", "-N", "-oControlMaster=yes", _control(socket), f"-oControlPersist={_IDLE_SECONDS}")
        # Unless it is verbose, a master throws away what a jump host says.
        verbose = ("-v",) if self._proxied else ()
        code, said = await self._ssh(self._command(*master, *verbose, *_UNATTENDED, *self._login_options()))
        if code:
            raise self._refusal(re.sub(r"^(debug\d|OpenSSH_).*", "", said, flags=re.MULTILINE))

    def _refusal(self, said: str) -> HpcError:
        text = _one_line(said)
        if re.search("Host key verification failed|no matching .* found", said):
            return AccessDenied(
                f"The host key of {self.where}, or of a jump host, is unknown or has changed: {text}. Check it with "
                f"the site, then set host_key in {self._name} or add it to known_hosts."
            )
        if re.search(r"Permission denied \(|Too many authentication failures", said):
            return LoginRejected(
                f"{self.where}, or a jump host, rejected the login: {text}. Check the login and the key of "
                f"{self._name}. Where a second factor is asked for, open a ControlMaster by hand: ssh -fN {self.where}"
            )
        if "Could not resolve hostname" in said and "Temporary failure" not in said:
            return UnknownHost(f"A host name of {self._name} does not resolve: {text}.")
        return ClusterUnreachable(f"No SSH connection to {self.where}: {text}.")

    def _command(self, *options: str) -> list[str]:
        port, login = self._endpoint.port, self._endpoint.login
        whom = [*(("-p", str(port)) if port else ()), *(("-l", login) if login else ())]
        return ["ssh", "-F", _stored("\n".join(self._config())), *whom, *options, "--", self.where]

    def _config(self) -> Iterator[str]:
        """What holds for jump hosts too. They do not inherit options, but they do inherit this file."""
        settings = self._settings
        yield "BatchMode yes"
        yield "LogLevel INFO"
        yield f"ConnectTimeout {math.ceil(settings.conn_timeout)}"
        yield f"ServerAliveInterval {math.ceil(settings.keepalive_interval)}"
        if settings.key_file:
            yield f"IdentityFile {_file(settings.key_file)}"
        if certificate := self._credentials.settings.certificate:
            yield f"CertificateFile {_stored(certificate)}"
        if settings.trusts_any_host:
            yield "StrictHostKeyChecking no"
            yield f"UserKnownHostsFile {os.devnull}"
        elif settings.known_hosts:
            yield f"UserKnownHostsFile {_file(settings.known_hosts)}"
        yield f"Include {_quoted(Path(self._env['HOME'], '.ssh', 'config'))}"
        yield "Include /etc/ssh/ssh_config"

    def _login_options(self) -> Iterator[str]:
        settings = self._settings
        if settings.jump_host:
            yield f"-oProxyJump={settings.jump_host}"
        if settings.key_file:
            yield "-oIdentitiesOnly=yes"
        if settings.host_key:
            yield f"-oUserKnownHostsFile={_stored(f'* {settings.host_key}')}"
            yield from (f"-oGlobalKnownHostsFile={os.devnull}", "-oStrictHostKeyChecking=yes", "-oUpdateHostKeys=no")

    async def _ssh(self, argv: list[str]) -> tuple[int, str]:
        try:
            # ConnectTimeout does not cover authentication, and is for each hop.
            return await run_program(argv, self._env, 3 * self._settings.conn_timeout)
        except TimeoutError:
            raise ClusterUnreachable(f"No SSH connection to {self.where}: timed out.") from None


def _stored(text: str) -> str:
    """The path of a private file that holds ``text``."""
    path = private_folder() / f"{digest(text)}.txt"
    if not path.exists():
        write_whole(path, f"{text}\n")
    return str(path)


def _quoted(path: Path | str) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _file(path: str) -> str:
    return _quoted(Path(path).expanduser().absolute()).replace("%", "%%")


def _control(socket: str) -> str:
    return f"-oControlPath={_file(socket)}"


def _one_line(text: str) -> str:
    return " ".join(text.replace("@@", "").split())[-400:].rstrip(".")
