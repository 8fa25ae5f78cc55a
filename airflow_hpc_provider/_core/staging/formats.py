"""Reads objectives and outputs, as programs really write them, into values that XCom can hold."""

import contextlib
import json
import math
import re
from collections import Counter
from datetime import date
from typing import Any, NamedTuple

import yaml

from airflow_hpc_provider._core.model.specs import MAX_DEPTH, XCOM_RESERVED_KEYS
from airflow_hpc_provider._core.staging import tables, yaml_loader
from airflow_hpc_provider._core.staging.budget import TooLarge
from airflow_hpc_provider._core.staging.text import NAME_THE_ENCODING, Unusable, as_text

_TOO_DEEP = f"is nested deeper than {MAX_DEPTH} levels; flatten it"
# PostgreSQL's JSONB can store neither.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Numbers as C, Fortran, R and bc print them: nan, -Inf, 1.5D-03, 2., +3 and .5. Strings, closed or not, are matched
# to be skipped. Nothing here may be tried twice, or the time would go with the square of the size.
_NUMBER = re.compile(
    r'"(?:\\.|[^"\\])*+"?|(?<![\w.])[-+]?(?:nan|inf(?:inity)?|(?:\d++\.?\d*+|\.\d++)(?:[ed][-+]?\d++)?)(?![\w.])',
    re.IGNORECASE | re.ASCII | re.DOTALL,
)


class Parsed(NamedTuple):
    value: Any
    #: In bytes: of text as UTF-8, and of anything else as compact JSON.
    size: int
    #: As ``Decoded.assumed``.
    assumed: bool


def parse(data: bytes, format_: str | None, limit: int, encoding: str | None = None) -> Parsed:
    """Raises ``Unusable``, or ``TooLarge`` for a value beyond ``limit``, and nothing else whatever the data."""
    text, assumed = as_text(data, encoding)
    try:
        if format_ == "yaml":
            value = yaml_loader.read(text, limit)
        else:
            value = text if format_ is None else _json(text) if format_ == "json" else tables.read(text)
    except Unusable:
        raise
    except RecursionError:
        raise Unusable(_TOO_DEEP) from None
    except (ValueError, OverflowError, yaml.YAMLError) as error:
        said = " ".join(str(error).replace('in "<unicode string>", ', "in ").split())[:300]
        doubt = f". It is not UTF-8, and was read as Windows-1252; {NAME_THE_ENCODING}" if assumed else ""
        raise Unusable(f"is not valid {str(format_).upper()}: {said}{doubt}") from None
    value = _storable(value, limit)
    size = len((json.dumps(value, ensure_ascii=False, separators=(",", ":")) if format_ else text).encode())
    if size > limit:
        raise TooLarge
    return Parsed(value, size, assumed)


def _storable(value: Any, room: int) -> Any:
    """A copy that XCom returns unchanged, with non-finite numbers as text."""

    def copy(item: Any, depth: int) -> Any:
        nonlocal room
        # An anchor in YAML, or a column's name in CSV, stands for its text as often as it is used.
        room -= len(item) or 1 if isinstance(item, str) else 1
        if room < 0:
            raise TooLarge
        if depth > MAX_DEPTH:
            raise Unusable(_TOO_DEEP)
        if isinstance(item, float) and not math.isfinite(item):
            return json.dumps(item)
        if isinstance(item, int) and not -(2**63) <= item < 2**64:
            raise Unusable("holds an integer beyond 64 bits, which XCom cannot carry; write it as text")
        if isinstance(item, str) and _UNSTORABLE.search(item):
            raise Unusable("holds a NUL or half a surrogate pair, which XCom cannot store; remove it")
        if isinstance(item, dict):
            if reserved := XCOM_RESERVED_KEYS.intersection(item):
                raise Unusable(f"has the key {min(reserved)!r}, which XCom keeps for itself; rename it")
            return _mapping([(_key(copy(key, depth)), copy(each, depth + 1)) for key, each in item.items()])
        if isinstance(item, list | tuple | set):
            return [copy(each, depth + 1) for each in item]
        if isinstance(item, bytes):
            raise Unusable("holds binary data; leave format unset to get the file's location")
        return item.isoformat() if isinstance(item, date) else item

    return copy(value, 0)


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise Unusable(f"has the key {key[:80]!r} twice in one mapping; write it once")
    return mapping


def _json(text: str) -> Any:
    def respelled(match: re.Match[str]) -> str:
        word = match[0]
        if word.startswith('"') or word.lstrip("+-").isdigit():
            return word.removeprefix("+")
        return json.dumps(float(word.lower().replace("d", "e")))

    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=_mapping)
    try:
        return json.loads(_NUMBER.sub(respelled, text), object_pairs_hook=_mapping)
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        near = line[max(error.colno - 30, 0) : error.colno + 30]
        raise ValueError(f"{error.msg} in line {error.lineno}, near {near!r}; write one JSON value") from None
