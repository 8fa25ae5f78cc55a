"""Runs scripts on this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.transports.base import REMOTE_COMMAND, Channel, Transport
from airflow_hpc_provider._core.transports.settings import TransportSettings
from airflow_hpc_provider.exceptions import ClusterUnreachable

# What a fresh login would have. The rest of Airflow's environment holds its secrets.
_INHERITED = frozenset(
    {"HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "SLURM_CONF", "TMPDIR", "TZ", "USER"}
)
_MOST_OUTPUT = 1024**2


def clean_environment() -> dict[str, str]:
    return {"HOME": str(Path.home())} | {key: os.environ[key] for key in _INHERITED if key in os.environ}


@contextlib.asynccontextmanager
async def process_channel(argv: Sequence[str], env: Mapping[str, str]) -> AsyncIterator[Channel]:
    """Talk to a child process, and end its whole group if the exchange is broken off."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=env,
            cwd=env["HOME"] if os.access(env["HOME"], os.X_OK) else "/",
            start_new_session=True,
        )
    except OSError as error:
        raise ClusterUnreachable(f"Could not start {argv[0]}: {error}") from error
    assert process.stdin
    assert process.stdout
    assert process.stderr
    try:
        yield Channel(process.stdin, process.stdout, process.stderr)
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # The process does not count as ended while its pipes hold unread output.
        with contextlib.suppress(TimeoutError, OSError):
            await asyncio.wait_for(process.communicate(b""), 5)
        raise
    await process.wait()


async def run_program(
    argv: Sequence[str], env: Mapping[str, str], timeout: float, *, errors: bool = True
) -> tuple[int, str]:
    """Its exit code and its output, with or without its ``errors``. A ``TimeoutError`` ends its whole group."""
    # A file, because a child that goes into the background would keep a pipe open.
    with tempfile.TemporaryFile() as output:
        nothing = asyncio.subprocess.DEVNULL
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=nothing,
            stdout=output,
            stderr=output if errors else nothing,
            env=env,
            cwd="/",
            start_new_session=True,
        )
        try:
            code = await asyncio.wait_for(process.wait(), timeout)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return code, output.read(_MOST_OUTPUT).decode(errors="replace")


class LocalTransport(Transport):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(socket.gethostname(), endpoint.settings(TransportSettings))

    def _channel(self) -> contextlib.AbstractAsyncContextManager[Channel]:
        return process_channel(REMOTE_COMMAND.split(), clean_environment())
