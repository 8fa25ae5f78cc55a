"""Keeps an SSH login's key and certificate fresh, and tells an expired one from a wrong one."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from airflow_hpc_provider._core.model.faults import CredentialExpired, LoginRejected
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.transports import certificates
from airflow_hpc_provider._core.transports.certificates import Certificate
from airflow_hpc_provider._core.transports.locks import digest, one_of, private_folder
from airflow_hpc_provider._core.transports.renewal import MISSING, LastRun, Renewal, moment
from airflow_hpc_provider._core.transports.settings import SshSettings
from airflow_hpc_provider.exceptions import ClusterUnreachable

# The key may be good without its certificate, so one that has expired is tried, but only this often on a machine.
_REFUSAL_STANDS = 600
_AGENT_TIMEOUT = 10

_Login = TypeVar("_Login")


class _Held(NamedTuple):
    #: The one that lasts longest.
    certificate: Certificate | None
    run: LastRun
    files: object

    @property
    def has_expired(self) -> bool:
        return self.certificate is not None and self.certificate.expiry <= time.time()


class Credentials:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._given = given = endpoint.settings(SshSettings)
        #: The connection's, with the newest key and certificate.
        self.settings = given
        self._files = certificates.beside([given.key_file] if given.key_file and not given.private_key else [])
        self._renewal = None
        if given.renew_command:
            scope = given.private_key or given.key_file or f"{endpoint.login}@{endpoint.host}"
            self._renewal = Renewal(
                given.renew_command, "renew_command", scope, given.command_timeout, certificates.first_in
            )

    @property
    def names_a_key(self) -> bool:
        return bool(self._given.key_file or self._given.private_key)

    def also_in(self, files: Sequence[Path]) -> None:
        """Where the SSH config has keys and certificates, for a connection that names none."""
        if not self.names_a_key and not self._endpoint.password:
            self._files = list(files)

    def stamp(self) -> object:
        """Changes when a key file or certificate does."""
        return self.settings.certificate, self._file_stamps()

    def _file_stamps(self) -> object:
        found = []
        for path in self._files:
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((str(path), status.st_ino, status.st_size, status.st_ctime_ns))
        return found

    async def log_in(self, attempt: Callable[[], Awaitable[_Login]]) -> _Login:
        """``attempt`` logs in with ``settings``."""
        held = await self._hold()
        try:
            return await self._try(attempt, held)
        except (LoginRejected, CredentialExpired):
            if self._renewal is None or held.has_expired:
                raise
            # It may have been revoked, or be of a kind whose expiry we cannot see.
            renewed = await self._hold(rejected=held.run)
            if renewed.run.succeeded_at == held.run.succeeded_at:
                if not renewed.run.problem:
                    raise
                if not self._was_refused(renewed):
                    self._refusal(renewed).touch()
                raise self._outage(renewed) from None
        return await self._try(attempt, renewed)

    async def _try(self, attempt: Callable[[], Awaitable[_Login]], held: _Held) -> _Login:
        if self._renewal and self._lacks_key():
            raise self._outage(held)
        in_doubt = held.has_expired or held.run.problem
        async with one_of(1, self._refusal(held)) if in_doubt else contextlib.nullcontext():
            if in_doubt and self._was_refused(held):
                raise self._outage(held)
            try:
                return await attempt()
            except LoginRejected as error:
                # It may have expired during the login.
                if not (held.has_expired or held.run.problem):
                    error.stands = lambda: self._file_stamps() == held.files
                    raise
                self._refusal(held).touch()
                raise self._outage(held) from None

    async def _hold(self, rejected: LastRun | None = None) -> _Held:
        stored = certificates.in_text(self._given.certificate or "", "")
        if any(each.expiry <= time.time() for each in stored):
            latest = (await self._endpoint.latest()).settings(SshSettings)
            self._given = self._given.model_copy(update=latest.model_dump(include={"private_key", "certificate"}))
        run = await self._renewal.ensure(self._expiry, rejected=rejected) if self._renewal else LastRun()
        files, best = self._file_stamps(), await self._best(run.printed)
        is_text = best and best.text in (self._given.certificate, run.printed)
        self.settings = self._given.model_copy(update={"certificate": best.text if best and is_text else None})
        return _Held(best, run, files)

    async def _best(self, printed: str | None) -> Certificate | None:
        found = await asyncio.to_thread(certificates.in_files, self._files)
        if self.names_a_key:
            found += certificates.in_text(self._given.certificate or "", "the extra certificate")
            found += certificates.in_text(printed or "", "the output of renew_command")
        elif not self._endpoint.password:
            with contextlib.suppress(TimeoutError):
                found += await asyncio.wait_for(certificates.in_agent(), _AGENT_TIMEOUT)
        return max(found, default=None)

    async def _expiry(self, printed: str | None) -> float | None:
        if self._lacks_key():
            return MISSING
        best = await self._best(printed)
        return best.expiry if best else None if self.names_a_key else math.inf

    def _lacks_key(self) -> bool:
        return self.names_a_key and bool(self._files) and not self._files[0].exists()

    def _refusal(self, held: _Held) -> Path:
        where = self._endpoint.host, self._endpoint.port, self._endpoint.login, self._given.private_key
        return (
            private_folder() / f"{digest(repr((where, held.certificate, held.files, held.run.succeeded_at)))}.refused"
        )

    def _was_refused(self, held: _Held) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return time.time() < self._refusal(held).stat().st_mtime + _REFUSAL_STANDS
        return False

    def _outage(self, held: _Held) -> ClusterUnreachable:
        name, certificate = f"connection {self._endpoint.conn_id!r}", held.certificate
        if self._lacks_key():
            return held.run.outage(f"The key file of {name}, {self._files[0]}, is missing.")
        if certificate and held.has_expired:
            remedy = "" if self._renewal else " Renew it, or set the connection's renew_command."
            when = moment(certificate.expiry)
            return held.run.outage(f"The SSH certificate of {name}, in {certificate.place}, expired at {when}.{remedy}")
        return held.run.outage(f"{self._endpoint.host} rejected the credentials of {name}, which may have expired.")
