"""The types of the values that users write, in a job, a policy or a connection, each with its check."""

import codecs
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from airflow_hpc_provider._core.model.units import parse_duration, parse_memory

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def _text(value: str) -> str:
    if "\0" in value:
        raise ValueError("holds a NUL character, which no shell can carry; remove it")
    return value


def one_line(value: str) -> str:
    if _CONTROL.search(value):
        raise ValueError(f"{value!r} holds a newline or another control character; remove it")
    if not value.strip():
        raise ValueError("is empty; give it a value or leave it unset")
    return value


def inner_path(value: str) -> str:
    path = PurePosixPath(value)
    if path.is_absolute() or ".." in path.parts or value.startswith("~/"):
        raise ValueError(
            f"{value!r} is outside the job's working folder; give a relative path, and set working_dir "
            "to work elsewhere"
        )
    return str(path)


def _encoding(name: str) -> str:
    try:
        b"a".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError(
            f'{name!r} is not an encoding; give its name in Python, such as "gbk" or "shift_jis"'
        ) from None
    return codecs.lookup(name).name


def path_text(value: object) -> object:
    # An ObjectStoragePath is not always os.PathLike, but its text is its URL.
    return str(value) if isinstance(value, os.PathLike) or hasattr(value, "protocol") else value


def as_seconds(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return parse_duration(value) if isinstance(value, str) and re.search("[a-zA-Z:]", value) else value


def as_list(value: object) -> object:
    """Let one item stand for a list of one."""
    return [value] if isinstance(path_text(value), str | Mapping) else value


Text = Annotated[str, AfterValidator(_text)]
Line = Annotated[str, AfterValidator(one_line)]
Encoding = Annotated[Line, AfterValidator(_encoding)]
Location = Annotated[Line, BeforeValidator(path_text)]
InnerPath = Annotated[Location, AfterValidator(inner_path)]
Memory = Annotated[int, BeforeValidator(parse_memory)]
Walltime = Annotated[int, BeforeValidator(parse_duration)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(as_seconds)]
Lines = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
