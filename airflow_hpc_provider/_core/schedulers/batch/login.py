"""What a user has after logging in, read now and then, so that each command need not run the whole profile."""

import asyncio
import logging
import re
import time
from collections.abc import Collection, Iterator

from airflow_hpc_provider._core.model.specs import BASH_VARIABLES
from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings
from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.local import LocalTransport
from airflow_hpc_provider._core.transports.shell import quote

_KEEP_FOR = 900
_LONGEST_PROFILE = 60
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_FUNCTION = re.compile(r"BASH_FUNC_([\w.:-]+)(?:%%|\(\))", re.ASCII)

_logger = logging.getLogger(__name__)


class Login:
    def __init__(self, settings: BatchSettings, transport: Transport, programs: Collection[str]) -> None:
        self._settings = settings
        self._transport = transport
        self._programs = programs
        self._lock = asyncio.Lock()
        self._profile = ""
        self._expires = 0.0

    async def script(self) -> str:
        """Gives a bash the login's environment, and then runs the connection's ``login_setup``."""
        async with self._lock:
            if self._settings.login_shell and time.monotonic() >= self._expires:
                self._profile = await self._read() or self._profile
                self._expires = time.monotonic() + _KEEP_FOR
        # Whatever these lines print is kept out of the reply, and they cannot eat the script's input.
        lines = "\n".join(self._settings.login_setup)
        return self._profile + (f"eval {quote(lines)} </dev/null >&2\n" if lines else "")

    async def _read(self) -> str | None:
        local = isinstance(self._transport, LocalTransport)
        patience = min(_LONGEST_PROFILE, self._settings.command_timeout / 3)
        head = f"hpc_patience={patience:.1f} hpc_path={_SYSTEM_PATH if local else ''}\n"
        reply = await self._transport.run(head + remote_file("login.sh").decode())
        session, _, login = reply.out.decode(errors="surrogateescape").partition("\0\0")
        limits, _, variables = login.partition("\0")
        before, after = _variables(session), _variables(variables)
        if "PATH" not in after:
            _logger.warning(
                "The login profile on %s could not be read within %.0f s, so jobs may lack what it sets. Make it "
                "work without a terminal, or set login_shell to false and use login_setup in the connection.",
                self._transport.where,
                patience,
            )
            return None
        # A profile may reset the PATH, which must not lose a folder. Airflow's own, with its Python, stay first.
        path = after["PATH"].split(":")
        lost = [folder for folder in before.get("PATH", "").split(":") if folder and folder not in path]
        after["PATH"] = ":".join(lost + path if local else path + lost)
        lines = [f"umask {mask}" for mask in re.findall(r"^[0-7]+$", limits, re.MULTILINE)]
        lines += [f"ulimit -S -{limit}" for limit in re.findall(r"^[a-z] \w+$", limits, re.MULTILINE)]
        return "\n".join(["{", *lines, *self._changes(before, after), ":; } 2>/dev/null\n"])

    def _changes(self, before: dict[str, str], after: dict[str, str]) -> Iterator[str]:
        """Only what the profile changed, since the rest, such as an agent's socket, belongs to one session."""
        for name in sorted(before.keys() | after.keys()):
            value = after.get(name)
            if value == before.get(name) or name in BASH_VARIABLES or name in ("hpc_file", "hpc_dump"):
                continue
            if name.isascii() and name.isidentifier():
                yield f"unset {name}" if value is None else f"export {name}={quote(value)}"
            elif value and (function := _FUNCTION.fullmatch(name)) and (own := function[1]) not in self._programs:
                # A user's own cd or rm would also be called by our scripts.
                yield f"command -pv {own} >/dev/null || {{ eval {quote(f'{own} {value}')} && export -f {own}; }}"


def _variables(listing: str) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in listing.split("\0") if entry)
