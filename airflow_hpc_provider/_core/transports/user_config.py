"""What ``~/.ssh/config`` says of one host. Like ``ssh``, and unlike asyncssh, it passes over unusable files."""

import contextlib
import getpass
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import asyncssh

from airflow_hpc_provider._core.transports import certificates
from airflow_hpc_provider._core.transports.settings import Hop, hops

_KNOWN_HOSTS = {
    "UserKnownHostsFile": ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"],
    "GlobalKnownHostsFile": ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"],
}


class UserConfig:
    """Reads files, so it blocks."""

    def __init__(self, hop: Hop) -> None:
        file = Path("~/.ssh/config").expanduser()
        self._read = asyncssh.SSHClientConnectionOptions(
            config=[file] if os.access(file, os.R_OK) else None,
            host=hop.host,
            port=hop.port or (),
            username=hop.login or (),
            client_keys=None,
            agent_identities=None,
        )
        self._alias = hop.host
        self._get: Callable[..., Any] = self._read.config.get
        #: asyncssh will read the file a second time, and may then find other values.
        self._provisional = self._read.config.has_match_final() or bool(self._get("CanonicalizeHostname"))

    @property
    def names_ciphers(self) -> bool:
        return self._provisional or bool(self._get("Ciphers"))

    def jump_hosts(self) -> list[Hop]:
        """Those that we cannot tell are left to asyncssh."""
        with contextlib.suppress(ValueError):
            return [] if self._provisional else hops(self._get("ProxyJump"))
        return []

    def keys(self, passphrase: str | None) -> list[str]:
        return _usable(self._get("IdentityFile", ()), lambda path: asyncssh.load_keypairs([path], passphrase))

    def key_files(self) -> list[Path]:
        """Where the keys and certificates may be that a login offers."""
        keys = self._get("IdentityFile") or [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")]
        return [*certificates.beside(keys), *(Path(each).expanduser() for each in self._get("CertificateFile", ()))]

    def options(self, passphrase: str | None) -> dict[str, Any]:
        """For ``asyncssh.connect``, in place of what it would take from the file."""
        if self._provisional:
            return {}
        options: dict[str, Any] = {
            "client_certs": _usable(self._get("CertificateFile", ()), asyncssh.load_certificates),
            # "UserKnownHostsFile none"
            "known_hosts": None if self._read.known_hosts is None else self._known_hosts(),
        }
        if named := self._get("IdentityFile"):
            options["client_keys"] = self.keys(passphrase)
        if named and self._get("IdentitiesOnly"):
            # An agent may hold a key of which only the public half is here.
            halves = [path + ending for path in named for ending in ("", ".pub")]
            options["agent_identities"] = _usable(halves, lambda path: Path(path).expanduser().read_bytes())
        return options

    def _known_hosts(self) -> asyncssh.SSHKnownHosts:
        read, known = self._read, asyncssh.SSHKnownHosts()
        tokens = {"%": "%", "d": Path.home(), "h": read.host, "n": self._alias, "p": read.port, "r": read.username}
        tokens |= {"i": os.getuid(), "k": read.host_key_alias or self._alias, "u": getpass.getuser()}
        for name in (name for option, usual in _KNOWN_HOSTS.items() for name in self._get(option, usual)):
            path = re.sub("%(.)", lambda token: str(tokens.get(token[1], token[0])), os.path.expandvars(name))
            with contextlib.suppress(OSError):
                _usable(Path(path).expanduser().read_text(errors="replace").splitlines(), known.load)
        return known


def _usable(items: Iterable[str], use: Callable[[str], object]) -> list[str]:
    found = []
    for item in items:
        with contextlib.suppress(OSError, ValueError):
            use(item)
            found.append(item)
    return found
