"""Finding, starting and ending the servers that a throwaway cluster or Airflow is made of."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil  # type: ignore[import-untyped,unused-ignore]

LOOPBACK = "127.0.0.1"
START_TIMEOUT = 180


class Throwaway(ABC):
    """A context manager that undoes all that is on ``_stack``, also if it fails to open."""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._stack:
            self._open()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    @abstractmethod
    def _open(self) -> None: ...


def find_programs(packages: Mapping[str, str], prefix: Path | None = None) -> dict[str, str]:
    """Map each program in ``{program: Debian package}`` to its path, or say what to install."""
    # The sbin folders are not on an ordinary user's PATH.
    search = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin", "/sbin"])
    search = f"{prefix}/bin{os.pathsep}{prefix}/sbin" if prefix else search
    found = {name: path for name in packages if (path := shutil.which(name, path=search))}
    if missing := [name for name in packages if name not in found]:
        install = " ".join(sorted({packages[name] for name in missing}))
        remedy = (
            f"Is {prefix} the right folder?" if prefix else f"On Debian or Ubuntu, run: sudo apt-get install {install}"
        )
        raise FileNotFoundError(f"Cannot find {', '.join(missing)}. {remedy}")
    return found


def reserve_port(stack: contextlib.ExitStack) -> int:
    """Pick a free loopback port, which nobody else is given until ``stack`` closes."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    port: int = holder.getsockname()[1]
    # Only Linux lets a server listen on a port that an idle socket is bound to.
    if sys.platform != "linux":
        holder.close()
    return port


def is_listening(port: int, host: str = LOOPBACK) -> bool:
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex((host, port)) == 0


class Daemon:
    """A running server. Nothing that it starts outlives ``close()``, or this process."""

    def __init__(self, argv: Sequence[str | Path], *, env: Mapping[str, str], log: Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("_keeper.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=log.parent,
                text=True,
                start_new_session=True,
            )
        assert self._keeper.stdin
        assert self._keeper.stdout
        order = {"argv": [str(word) for word in argv], "env": dict(env)}
        print(json.dumps(order), file=self._keeper.stdin, flush=True)
        reply = self._keeper.stdout.readline()
        if not reply:
            self.close()
            raise self._failure("could not be started")
        self.pid = int(reply)

    def is_alive(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).ppid() == self._keeper.pid)
        except psutil.NoSuchProcess:
            return False

    def check(self) -> None:
        """Raise, with the end of its log, if the server has exited."""
        if not self.is_alive():
            raise self._failure("has exited")

    def wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {START_TIMEOUT} s")
            time.sleep(0.05)

    def processes(self) -> list[psutil.Process]:
        """The server and everything it has started, detached or not."""
        if self._keeper.poll() is not None:
            return []
        return list(psutil.Process(self._keeper.pid).children(recursive=True))

    def terminate(self) -> None:
        """Ask the server alone to exit, and wait until it has."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.is_alive():
                server = psutil.Process(self.pid)
                server.terminate()
                server.wait(START_TIMEOUT)

    def close(self) -> None:
        """Kill the server and everything it has started."""
        if self._keeper.returncode is None:
            # A line, because a forked copy of this process would keep the pipe from closing.
            self._keeper.communicate("\n")

    def _failure(self, what: str) -> RuntimeError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-30:])
        return RuntimeError(f"{self.log.stem} {what}. Its log ends:\n{tail}")
