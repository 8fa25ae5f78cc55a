"""Finds SSH certificates, and reads when they expire."""

import base64
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_CERTIFICATE = re.compile(r"[\w.-]+-cert-v01@openssh\.com AAAA[A-Za-z0-9+/]+=*")


class Certificate(NamedTuple):
    expiry: float
    text: str
    #: Where it is, for messages.
    place: str


def in_text(text: str, place: str) -> Iterator[Certificate]:
    # Every Airflow command loads this module for the connections' forms, and must not wait for cryptography.
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import SSHCertificate, load_ssh_public_identity

    for line in _CERTIFICATE.findall(text):
        with contextlib.suppress(ValueError, UnsupportedAlgorithm):
            if isinstance(found := load_ssh_public_identity(line.encode()), SSHCertificate):
                yield Certificate(float(found.valid_before), line, place)


def first_in(text: str) -> str | None:
    return next((each.text for each in in_text(text, "")), None)


def in_files(paths: Iterable[Path]) -> list[Certificate]:
    found: list[Certificate] = []
    for path in paths:
        with contextlib.suppress(OSError):
            found += in_text(path.read_text(errors="replace"), str(path))
    return found


async def in_agent() -> list[Certificate]:
    import asyncssh

    if os.environ.get("SSH_AUTH_SOCK"):
        with contextlib.suppress(OSError, ValueError, asyncssh.Error):
            async with asyncssh.connect_agent() as agent:
                keys = await agent.get_keys()
            lines = (f"{key.algorithm.decode()} {base64.b64encode(key.public_data).decode()}" for key in keys)
            return list(in_text("\n".join(lines), "the agent"))
    return []


def beside(keys: Iterable[str]) -> list[Path]:
    """Each key file, and the place where ssh looks for its certificate."""
    return [Path(key + ending).expanduser() for key in keys for ending in ("", "-cert.pub")]
