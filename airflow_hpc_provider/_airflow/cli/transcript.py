"""Saves a check's exchanges with a cluster, with secrets removed, for a bug report."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from airflow_hpc_provider._airflow.cli.target import WrongArgument
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.transports.exchanges import Exchange
from airflow_hpc_provider._core.transports.shell import quote

_HIDDEN = "***"
_LONGEST_TEXT = 20_000
# A shorter value is no secret, and hiding it everywhere would garble the rest.
_SHORTEST_SECRET = 4
_SECRET = r"token|secret|passw|passphrase|credential|signature|(?:access|app|api|private)[_-]?key(?!_id)"
_SECRET_FIELD = re.compile(_SECRET, re.IGNORECASE)
# What users write for their own shells and jobs.
_USERS_TEXT = ("login_setup", "setup", "env", "params", "inputs", "init_env", "post_script", "header", "environment")
_PATTERNS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        # A login's whole environment, as it is read and as it is set again.
        (r"(^|\x00)([^\s=\x00]+)=[^\x00]*(?=\x00)", rf"\1\2={_HIDDEN}"),
        (r"(\bexport \w+=|\beval )\$'(?:[^'\\]|\\.)*'", rf"\1{_HIDDEN}"),
        (r"(\bexport \w+=)[\w@%+=:,./-]+", rf"\1{_HIDDEN}"),
        (rf"""((?:{_SECRET})\w{{0,30}}\\*["']?\s*[=:]\s*\\*["']?)[^\s"'\\&,]{{8,}}""", rf"\1{_HIDDEN}"),
        (r"(https?://)[^/\s@]+@", rf"\1{_HIDDEN}@"),
        (r"""(https?://[^\s?"']+\?)[^\s"']+""", rf"\1{_HIDDEN}"),
        (r"\beyJ[\w-]+\.[\w-]+\.[\w-]+", _HIDDEN),
        # Archives and packed contexts, in which a secret could not be seen.
        (r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{200,}", _HIDDEN),
        (r"(?<![A-Za-z0-9+/])(?-i:eJ[wxyz]|H4sI)[A-Za-z0-9+/]{8,}", _HIDDEN),
    )
]


@contextlib.contextmanager
def opened(path: str) -> Iterator[IO[str]]:
    """Before the checks, so that a bad path costs no job."""
    try:
        descriptor = os.open(Path(path).expanduser(), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    except OSError as error:
        raise WrongArgument(f"--save cannot write its file: {error}. Give another path.") from None
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        yield file


def save(
    file: IO[str], report: Mapping[str, Any], exchanges: Sequence[Exchange], endpoint: Endpoint, job_defaults: object
) -> None:
    secrets = {*_texts(endpoint.password), *_secrets_in(endpoint.extra), *_secrets_in(job_defaults)}
    secrets |= {line.strip() for secret in secrets for line in secret.splitlines()}
    # The value alone, since the shell may give it back.
    secrets |= {value for secret in secrets for value in re.findall(r"""=["']?([^\s"';]+)""", secret)}
    secrets |= {quote(secret).removeprefix("$'").removesuffix("'") for secret in secrets}
    known = sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)
    content = {"version": metadata.version("airflow-hpc-provider"), **report, "exchanges": list(exchanges)}
    json.dump(_cleaned(content, known), file, indent=1)


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        # A connection's form gives a mapping as text.
        value = _parsed(value)
    for key, item in value.items() if isinstance(value, Mapping) else ():
        yield from _texts(item) if key in _USERS_TEXT or _SECRET_FIELD.search(key) else _secrets_in(item)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)


def _parsed(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    return text


def _cleaned(value: object, secrets: Sequence[str]) -> object:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, bytes | bytearray):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        value = _parsed(value)
    if isinstance(value, Mapping):
        return {
            str(key): _HIDDEN
            if item and (key == "environment" or _SECRET_FIELD.search(str(key)))
            else _cleaned(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_cleaned(item, secrets) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    for secret in secrets:
        text = text.replace(secret, _HIDDEN)
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
