"""Runs the command that renews a credential, once for all of this machine's processes that need it."""

import math
import os
import time
from collections.abc import Awaitable, Callable

from pydantic import BaseModel, Field, ValidationError

from airflow_hpc_provider._core.model.faults import AccessDenied, CredentialExpired
from airflow_hpc_provider._core.transports.local import run_program
from airflow_hpc_provider._core.transports.locks import digest, one_of, private_folder, write_whole
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: The expiry of a credential that is not there.
MISSING = 0.0

_AHEAD = 300
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 600
_NOT_FOUND = (126, 127)

#: From what the command last printed, when the credential expires. None if a part that it usually has is not there.
Expiry = Callable[[str | None], Awaitable[float | None]]


class LastRun(BaseModel):
    ended_at: float = 0
    succeeded_at: float = 0
    #: Of the credential that it left.
    expiry: float | None = MISSING
    #: The credential, if a run has printed one.
    printed: str | None = Field(None, repr=False)
    failures: int = 0
    problem: str | None = None
    not_found: bool = False

    model_config = {"ser_json_inf_nan": "constants"}

    def outage(self, what: str) -> ClusterUnreachable:
        """A command that cannot be started is a mistake in the connection. Any other failure may pass."""
        return (AccessDenied if self.not_found else CredentialExpired)(f"{what} {self.problem or ''}".strip())


class Renewal:
    """
    :param name: what messages call the command.
    :param scope: tells this credential from others that the same command renews.
    :param pick: finds the credential in the command's output. Nothing else of that is kept, or ever shown.
    """

    def __init__(self, command: str, name: str, scope: str, timeout: float, pick: Callable[[str], str | None]) -> None:
        self._command, self._name, self._timeout, self._pick = command, name, timeout, pick
        self._file_name = f"{digest(f'{scope}{chr(0)}{command}')}.renewal"

    async def ensure(self, expiry: Expiry, *, rejected: LastRun | None = None) -> LastRun:
        """Run the command if the credential is missing or about to expire, or was ``rejected`` after that run."""

        async def is_due(last: LastRun) -> bool:
            now, expires = time.time(), await expiry(last.printed)
            rested = now >= last.ended_at + min(_FIRST_PAUSE * 2 ** min(last.failures, 10), _LONGEST_PAUSE)
            if last.failures and not rested:
                return False
            if rejected:
                return rested and last.succeeded_at == rejected.succeeded_at
            if expires is None:
                return last.expiry is not None or bool(last.failures)
            # One that lasts only minutes is always about to expire, so it is used for half of its life.
            half = (last.ended_at + expires) / 2 if expires == last.expiry else -math.inf
            return now >= max(expires - _AHEAD, half)

        if not await is_due(last := self._last()):
            return last
        file = private_folder() / self._file_name
        async with one_of(1, file):
            if await is_due(last := self._last()):
                last = await self._run(last, expiry)
                write_whole(file, last.model_dump_json())
        return last

    def _last(self) -> LastRun:
        try:
            return LastRun.model_validate_json((private_folder() / self._file_name).read_bytes())
        except (FileNotFoundError, ValidationError):
            return LastRun()

    async def _run(self, last: LastRun, expiry: Expiry) -> LastRun:
        # Not on the command line, where every user of this machine could read it.
        env = {**os.environ, "hpc_renew": self._command}
        try:
            code, said = await run_program(["bash", "-c", 'eval "$hpc_renew"'], env, self._timeout, errors=False)
            problem = f"exited with code {code}" if code else None
        except TimeoutError:
            code, said, problem = None, "", f"had not ended after {self._timeout:g} s"
        printed = (None if problem else self._pick(said)) or last.printed
        expires, now = await expiry(printed), time.time()
        if not problem and (expires is None or expires > now):
            return LastRun(ended_at=now, succeeded_at=now, expiry=expires, printed=printed)
        return LastRun(
            ended_at=now,
            succeeded_at=last.succeeded_at,
            expiry=expires,
            printed=printed,
            failures=last.failures + 1,
            problem=f"Its {self._name} {problem or 'gave no valid one'}; run that as Airflow's user to see why.",
            not_found=code in _NOT_FOUND,
        )


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
