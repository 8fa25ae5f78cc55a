"""A real OpenSSH server on loopback, for the current user."""

import contextlib
import os
import pwd
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped,unused-ignore]

from airflow_hpc_provider.testing._daemon import LOOPBACK, Daemon, Throwaway, find_programs, reserve_port

PROGRAMS = {"sshd": "openssh-server", "ssh-keygen": "openssh-client"}


class Sshd(Throwaway):
    """A context manager: an sshd with its own keys, port and ``HOME``, and OpenSSH's default limits.

    Once entered it has ``folder``, ``home``, ``host``, ``port``, ``login``, ``key_file``, ``host_key``
    and ``known_hosts`` (a file, for the ``ssh`` command). Leaving kills all that its sessions started.

    :param path: folders to put first on a session's ``PATH``.
    :param env: more variables for sessions.
    :param config: ``sshd_config`` lines, which override ours; no ``Match`` blocks.
    :param sftp: whether SFTP is offered.
    :param shell: a shell such as ``tcsh``, to read each command as if it were the login shell.
    :param parent: where to make ``folder``.
    """

    host = LOOPBACK

    def __init__(
        self,
        *,
        path: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
        config: Sequence[str] = (),
        sftp: bool = True,
        shell: str | None = None,
        parent: Path | None = None,
    ) -> None:
        self._path = path
        self._env = env or {}
        self._config = config
        self._sftp = sftp
        self._shell = shell
        self._parent = parent
        self._listeners: list[Daemon] = []

    def _open(self) -> None:
        self._programs = find_programs(PROGRAMS)
        self.login = pwd.getpwuid(os.getuid()).pw_name
        temporary = tempfile.TemporaryDirectory(prefix="sshd-", dir=self._parent)
        self.folder = Path(self._stack.enter_context(temporary))
        self.port = reserve_port(self._stack)
        self._make_home()
        self._make_keys()
        (self.folder / "sshd_config").write_text("\n".join(self._configuration()) + "\n")
        self.start()

    def connection(self, conn_type: str = "ssh", **extras: Any) -> dict[str, Any]:
        """An Airflow connection to this server, ready for ``json.dumps``."""
        return {
            "conn_type": conn_type,
            "host": self.host,
            "port": self.port,
            "login": self.login,
            "extra": {"key_file": str(self.key_file), "host_key": self.host_key, **extras},
        }

    def start(self) -> None:
        """Listen, always on the same port. Does nothing if already listening."""
        if self._listeners and self._listeners[-1].is_alive():
            return
        if os.getuid() == 0:
            # Root's sshd insists on this folder, which only the system's own service would make.
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        before = self.log().count("Server listening")
        argv = [self._programs["sshd"], "-D", "-e", "-f", str(self.folder / "sshd_config")]
        listener = Daemon(argv, env={}, log=self.folder / "sshd.log")
        self._stack.callback(listener.close)
        self._listeners.append(listener)
        listener.wait_until(lambda: self.log().count("Server listening") > before)

    def stop(self, *, drop_sessions: bool = True) -> None:
        """Refuse new connections until ``start()``."""
        self._listeners[-1].terminate()
        if drop_sessions:
            self.drop_sessions()

    def drop_sessions(self) -> None:
        """Break every open connection. The commands that they started run on."""
        for listener in self._listeners:
            for process in listener.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.pid != listener.pid and process.name().startswith("sshd"):
                        process.kill()

    def log(self) -> str:
        file = self.folder / "sshd.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def logins(self) -> int:
        """How many logins have succeeded so far."""
        return self.log().count("Accepted ")

    def _make_home(self) -> None:
        self.home = self.folder / "home"
        self.home.mkdir()
        # sshd starts a session in the account's real home, whatever HOME says.
        for name in (".bashrc", ".zshenv"):
            (self.home / name).write_text('[ "$PWD" != "$ACCOUNT_HOME" ] || cd\n')
        # Debian's /etc/profile resets the PATH, which a site would then set again.
        (self.home / ".profile").write_text("PATH=${SITE_PATH:-$PATH}\n")

    def _make_keys(self) -> None:
        self.key_file = self.folder / "user_key"
        for key in (self.key_file, self.folder / "host_key"):
            options = ["-q", "-t", "ed25519", "-N", "", "-C", ""]
            subprocess.run([self._programs["ssh-keygen"], *options, "-f", key], check=True)
        self.host_key = (self.folder / "host_key.pub").read_text().strip()
        self.known_hosts = self.folder / "known_hosts"
        # Any port, so that it also holds through a proxy.
        self.known_hosts.write_text(f"[{self.host}]:* {self.host_key}\n")

    def _configuration(self) -> list[str]:
        # The last folder supplies python3 where the system has none.
        path = [*self._path, "/usr/local/bin", "/usr/bin", "/bin", Path(sys.base_prefix, "bin")]
        env = {
            "HOME": str(self.home),
            "ACCOUNT_HOME": pwd.getpwuid(os.getuid()).pw_dir,
            "PATH": ":".join(dict.fromkeys(map(str, path))),
            "SHELL": find_programs({self._shell: self._shell})[self._shell] if self._shell else "/bin/bash",
            **self._env,
        }
        env["SITE_PATH"] = env["PATH"]
        lines = [
            *self._config,  # the first value of a keyword wins
            f"ListenAddress {self.host}:{self.port}",
            f"HostKey {_quote(self.folder / 'host_key')}",
            f"AuthorizedKeysFile {_quote(self.folder / 'user_key.pub')}",
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "PermitUserRC no",
            "SetEnv " + " ".join(_quote(f"{name}={value}") for name, value in env.items()),
        ]
        if self._sftp:
            lines.append(f"Subsystem sftp internal-sftp -d {self.home}")
        if self._shell:
            lines.append(f'ForceCommand exec {env["SHELL"]} -c "$SSH_ORIGINAL_COMMAND"')
        return lines


def _quote(value: str | Path) -> str:
    return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
