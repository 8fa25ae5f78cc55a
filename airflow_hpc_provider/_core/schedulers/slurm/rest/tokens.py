"""The token that slurmrestd takes: the connection's password, or what its ``token_command`` prints."""

import base64
import contextlib
import json
import math
import re
import time
from typing import Any, NamedTuple

from airflow_hpc_provider._core.model.faults import CredentialExpired
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.settings import SlurmSettings
from airflow_hpc_provider._core.transports.renewal import MISSING, LastRun, Renewal, moment
from airflow_hpc_provider.exceptions import InvalidStage

_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)
# A site's proxy may take tokens of another kind.
_OPAQUE = re.compile(r"^\s*(?:SLURM_JWT=)?([\w.~+/=-]{16,})\s*\Z", re.ASCII | re.MULTILINE)


class Token(NamedTuple):
    text: str
    run: LastRun

    @property
    def expiry(self) -> float:
        return _expiry(self.text)

    @property
    def user(self) -> str | None:
        claims = _claims(self.text)
        return next((name for key in ("sun", "username") if isinstance(name := claims.get(key), str)), None)


class Tokens:
    def __init__(self, endpoint: Endpoint) -> None:
        settings, self._endpoint = endpoint.settings(SlurmSettings), endpoint
        self._name = f"connection {endpoint.conn_id!r}"
        self._renewal, self._given = None, _in_text(endpoint.password or "")
        if settings.token_command:
            scope = f"{endpoint.login}@{settings.rest_url}"
            self._renewal = Renewal(settings.token_command, "token_command", scope, settings.command_timeout, _in_text)
        elif not self._given:
            raise InvalidStage(
                f"Connection {endpoint.conn_id!r} has a rest_url but no token. Give one, as `scontrol token` prints "
                "it, as the password; or set token_command."
            )

    async def current(self) -> Token:
        """Never one that has expired."""
        if self._renewal:
            return self._valid(await self._renewal.ensure(_expiry_of_printed))
        if _expiry(self._given) <= time.time():
            self._given = _in_text((await self._endpoint.latest()).password or "") or self._given
        if (expiry := _expiry(self._given)) <= time.time():
            raise CredentialExpired(
                f"The Slurm token of {self._name} expired at {moment(expiry)}. Put a new one in its password, or "
                "set token_command."
            )
        return Token(str(self._given), LastRun())

    async def instead_of(self, rejected: Token) -> Token | None:
        """Another to try, if there is one."""
        if self._renewal is None or rejected.expiry <= time.time():
            other = await self.current()
        else:
            other = self._valid(await self._renewal.ensure(_expiry_of_printed, rejected=rejected.run))
            if other.run.problem:
                raise other.run.outage(f"The Slurm token of {self._name} was rejected, and may have expired.")
        return None if other.text == rejected.text else other

    def _valid(self, run: LastRun) -> Token:
        if run.printed is None:
            raise run.outage(f"There is no Slurm token for {self._name}.")
        if (expiry := _expiry(run.printed)) <= time.time():
            raise run.outage(f"The Slurm token of {self._name} expired at {moment(expiry)}.")
        return Token(run.printed, run)


def _in_text(text: str) -> str | None:
    if found := _JWT.search(text):
        return found[0]
    return found[1] if (found := _OPAQUE.search(text)) else None


def _claims(token: str) -> dict[str, Any]:
    """Unverified: they only tell us when to renew."""
    with contextlib.suppress(ValueError, IndexError):
        if isinstance(claims := json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")), dict):
            return claims
    return {}


def _expiry(token: str | None) -> float:
    if token is None:
        return MISSING
    return float(expiry) if isinstance(expiry := _claims(token).get("exp"), int | float) else math.inf


async def _expiry_of_printed(token: str | None) -> float:
    return _expiry(token)
