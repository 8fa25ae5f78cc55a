"""What a connection says about reaching a host, under the names that Airflow's ``ssh`` connections use."""

import base64
import contextlib
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from airflow_hpc_provider._core.model.field_types import Line, Lines, Seconds, Text, as_seconds
from airflow_hpc_provider._core.model.site import FromJson, FromListing, Settings, shown
from airflow_hpc_provider._core.transports import certificates

# sshd allows ten sessions a login, but frees them late: wider than this, some are refused.
SESSIONS = 5

# Strict, because ssh puts a jump host into a shell command.
_HOP = re.compile(r"(?:(\w[\w.@+-]*)@)?(?:(\w[\w.-]*)|\[([0-9A-Fa-f:.]+)\])(?::(\d{1,5}))?")


class Hop(NamedTuple):
    host: str
    port: int | None
    login: str | None


def hops(jump_host: str | None) -> list[Hop]:
    found = []
    for text in jump_host.split(",") if jump_host else ():
        match = _HOP.fullmatch(text)
        if not match:
            raise ValueError("write each jump host as [user@]host[:port], with commas between them")
        found.append(Hop(match[2] or match[3], int(match[4]) if match[4] else None, match[1]))
    return found


def _jumps(text: str) -> str:
    text = ",".join(part.strip() for part in text.split(","))
    hops(text)
    return text


def _host_key(text: str) -> str:
    """``type key``, from that, from a line of known_hosts, or from a bare key."""
    # Every Airflow command loads this module for the connections' forms, and must not wait for asyncssh.
    import asyncssh

    if found := re.search(r"(?<!\S)AAAA\S+", text):
        with contextlib.suppress(ValueError):
            # A key begins with the length and the name of its type.
            data = base64.b64decode(found[0], validate=True)
            key = f"{data[4 : 4 + data[3]].decode()} {found[0]}"
            asyncssh.import_public_key(key)
            return key
    raise ValueError('is not a public key; give one as ssh-keyscan prints it, such as "ssh-ed25519 AAAAC3..."')


def _certificate(text: str) -> str:
    if found := certificates.first_in(" ".join(text.split())):
        return found
    raise ValueError('is not an SSH certificate; give the text of a -cert.pub file, such as "ssh-ed25519-cert-v01@..."')


class TransportSettings(Settings):
    transport: Literal["ssh", "openssh", "local"] | None = shown(
        None, "Transport", "ssh, openssh or local. Default: ssh, or local with no host"
    )
    login_setup: Annotated[Lines, FromListing] = shown(
        (), "Login setup", "Shell lines to run before each command", format="multiline"
    )
    command_timeout: Seconds = shown(300, "Command timeout", "How long a command may stay silent")


class SshSettings(TransportSettings):
    key_file: Line | None = shown(None, "Key file", "The path of a private key, on every worker and triggerer")
    private_key: str | None = Field(None, repr=False)
    passphrase: str | None = shown(
        None,
        "Key passphrase",
        "For an encrypted key",
        format="password",
        names=["passphrase", "private_key_passphrase"],
    )
    certificate: Annotated[str, AfterValidator(_certificate)] | None = shown(
        None, "Certificate", "The text of the key's SSH certificate. Default: the key file's -cert.pub"
    )
    renew_command: Text | None = shown(
        None, "Renew command", "Runs on Airflow's side when the key or certificate is missing or about to expire"
    )
    #: The SSH provider's limit on a whole command, which ours do not have.
    cmd_timeout: Any = None
    look_for_keys: bool = True
    host_key: Annotated[str, AfterValidator(_host_key)] | None = shown(
        None, "Host key", "The login node's public key. Default: look in ~/.ssh/known_hosts"
    )
    known_hosts: Line | None = shown(None, "Known hosts", "Another file than ~/.ssh/known_hosts, also for jump hosts")
    no_host_key_check: bool = Field(
        False, validation_alias=AliasChoices("no_host_key_check", "ignore_hostkey_verification")
    )
    allow_host_key_change: bool = False
    compress: bool = False
    ciphers: Annotated[list[Line], FromJson] = Field(default_factory=list)
    disabled_algorithms: Annotated[dict[str, list[Line]], FromJson] = Field(default_factory=dict)
    conn_timeout: Seconds = shown(
        30, "Login timeout", "How long a login may take", names=["conn_timeout", "timeout"], name="conn_timeout"
    )
    keepalive_interval: Annotated[float, Field(ge=0), BeforeValidator(as_seconds)] = shown(
        15, "Keepalive interval", "The time between signs of life; 0 sends none"
    )
    jump_host: Annotated[str, AfterValidator(_jumps)] | None = shown(None, "Jump host", "[user@]host[:port]")

    @model_validator(mode="after")
    def _certificate_has_a_key(self) -> Self:
        if self.certificate and not (self.private_key or self.key_file):
            raise ValueError("certificate needs its key; set private_key or key_file too")
        return self

    @property
    def trusts_any_host(self) -> bool:
        """``host_key``, where it is set, still holds for the login node."""
        return self.no_host_key_check or self.allow_host_key_change or str(self.known_hosts or "").lower() == "none"
