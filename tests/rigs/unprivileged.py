"""A login node for a scheduler that must neither run as root nor be reached from outside.

Its daemons and commands run in a network namespace that has only loopback, and as `nobody` if the tests run as root.
"""

import contextlib
import os
import pwd
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from airflow_hpc_provider.testing._daemon import Daemon
from airflow_hpc_provider.testing._sshd import Sshd
from tests.rigs.faults import Faults

AS_ROOT = os.getuid() == 0
USER = pwd.getpwnam("nobody") if AS_ROOT else pwd.getpwuid(os.getuid())

# Brings loopback up (SIOCSIFFLAGS), and gives the host a name that resolves to it everywhere.
_HOLD_NAMESPACE = """
import fcntl, signal, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
socket.sethostname("localhost")
print("namespace ready", flush=True)
signal.pause()
"""


def unpacked(name):
    """Where scripts/setup-NAME.sh has put it."""
    prefix = Path("/opt/airflow-hpc-tests", name) if AS_ROOT else Path(__file__).parents[2] / f".venv-{name}"
    assert (prefix / "installed").exists(), f"{name} is missing: run scripts/setup-{name}.sh"
    return prefix


@contextlib.contextmanager
def open_to_all():
    """What is made meanwhile can be written by the scheduler's user."""
    before = os.umask(0)
    try:
        yield
    finally:
        os.umask(before)


class UnprivilegedRig:
    """Subclasses name their `conn_type` and `commands`, and give `start`, `live_jobs` and `remove_jobs`."""

    conn_type: str
    #: Those that `faults` wraps.
    commands: tuple

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self.prefix = unpacked(self.conn_type)
            temporary = tempfile.TemporaryDirectory(prefix=f"{self.conn_type}-", ignore_cleanup_errors=True)
            self.folder = Path(self._stack.enter_context(temporary))
            os.chown(self.folder, USER.pw_uid, USER.pw_gid)
            self.env = {"PATH": f"{self.prefix}/bin:/usr/bin:/bin", "HOME": f"{self.folder}/home", "SHELL": "/bin/bash"}
            self._enter = self._make_namespace()
            self.run("mkdir", "home")
            with open_to_all():
                self.faults = Faults(
                    self.folder / "faults", {name: self.prefix / "bin" / name for name in self.commands}
                )
            self.start()
            session = self._command(["bash", "-c"], PATH=f"{self.faults.bin}:{self.env['PATH']}")
            self.sshd = Sshd(config=[f'ForceCommand cd /; exec {shlex.join(session)} "$SSH_ORIGINAL_COMMAND"'])
            self._stack.enter_context(self.sshd)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def connection(self, **extras):
        return self.sshd.connection(self.conn_type, **{"login_shell": False, **extras})

    def run(self, *argv, check=True, stdin=""):
        """What a real command prints, past the faults."""
        done = subprocess.run(self._command(argv), cwd=self.folder, input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), f"{argv}: {done.stdout}{done.stderr}"
        return done.stdout

    def daemon(self, name, *arguments, **env):
        daemon = Daemon(self._command([name, *arguments], **env), env=os.environ, log=self.folder / f"{name}.log")
        self._stack.callback(daemon.close)
        return daemon

    @contextlib.contextmanager
    def for_one_test(self):
        with open_to_all():
            yield self
        self.faults.reset()
        self.remove_jobs()

    def scratch(self):
        """A new folder, like `tmp_path`, that jobs can write to."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        folder.chmod(0o777)
        return folder

    def _command(self, argv, **env):
        return [
            *self._enter,
            "env",
            "-i",
            *(f"{key}={value}" for key, value in (self.env | env).items()),
            *map(str, argv),
        ]

    def _make_namespace(self):
        own = [] if AS_ROOT else ["--map-current-user", "--keep-caps"]
        argv = ["unshare", *own, "--net", "--uts", sys.executable, "-c", _HOLD_NAMESPACE]
        holder = Daemon(argv, env=os.environ, log=self.folder / "namespace.log")
        self._stack.callback(holder.close)
        holder.wait_until(lambda: "namespace ready\n" in holder.log.read_text())
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts"]
        if not AS_ROOT:
            return [*enter, "--user", "--preserve-credentials"]
        return [*enter, "setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"]
