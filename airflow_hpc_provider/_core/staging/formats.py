"""Reads objectives and outputs, as programs really write them, into values that XCom can hold."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from datetime import date
from typing import Any, NamedTuple

import yaml

from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.specs import MAX_DEPTH, XCOM_RESERVED_KEYS
from airflow_hpc_provider._core.staging import tables, yaml_loader
from airflow_hpc_provider._core.staging.budget import TooLarge
from airflow_hpc_provider._core.staging.text import Unusable, as_text

_TOO_DEEP = f"is nested deeper than {MAX_DEPTH} levels; flatten it"
# PostgreSQL's JSONB can store neither.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Numbers as C, Fortran, R and bc print them: nan, -Inf, 1.5D-03, 2., +3 and .5. Strings, closed or not, are matched
# to be skipped. Nothing here may be tried twice, or the time would go with the square of the size.
_NUMBER = re.compile(
    r'"(?:\\.|[^"\\])*+"?|(?<![\w.])[-+]?(?:nan|inf(?:inity)?|(?:\d++\.?\d*+|\.\d++)(?:[ed][-+]?\d++)?)(?![\w.])',
    re.IGNORECASE | re.ASCII | re.DOTALL,
)


class Withheld(Exception):
    """A value holds a secret."""


class Parsed(NamedTuple):
    value: Any
    #: In bytes: of text as UTF-8, and of anything else as compact JSON.
    size: int


def parse(
    data: bytes, format_: str | None, limit: int, encoding: str | None = None, mask: Mask | None = None
) -> Parsed:
    """Raises ``Unusable``, ``Withheld``, or ``TooLarge`` beyond ``limit``, and nothing else whatever the data."""
    text = as_text(data, encoding)

    def stored(text: str) -> Any:
        return _storable(_read(text, format_, limit), limit)

    value = _discreetly(stored, text, mask)
    written = json.dumps(value, ensure_ascii=False, separators=(",", ":")) if format_ else text
    # Parsing can take a secret apart, as at a comma in CSV, and put one together, from escapes.
    if mask and (mask.is_in(text) or (format_ and mask.is_in(written))):
        raise Withheld
    if (size := len(written.encode())) > limit:
        raise TooLarge
    return Parsed(value, size)


def check(data: bytes, format_: str, limit: int, encoding: str | None, mask: Mask | None) -> None:
    """As ``parse``, for a file that stays out of XCom, and so may hold what XCom cannot."""
    _discreetly(lambda text: _read(text, format_, limit), as_text(data, encoding), mask)


def _discreetly(read: Callable[[str], Any], text: str, mask: Mask | None) -> Any:
    """An error quotes a piece of the text, in which a secret would no longer be recognised."""
    try:
        return read(text)
    except Unusable:
        if not mask or (hidden := mask.text(text)) == text:
            raise
    if hidden is not None:
        with contextlib.suppress(TooLarge):
            read(hidden)
    raise Unusable("cannot be parsed, at a place that holds a secret; leave that out, or quote it as the format asks")


def _read(text: str, format_: str | None, limit: int) -> Any:
    try:
        if format_ == "yaml":
            return yaml_loader.read(text, limit)
        return text if format_ is None else _json(text) if format_ == "json" else tables.read(text)
    except Unusable:
        raise
    except RecursionError:
        raise Unusable(_TOO_DEEP) from None
    except (ValueError, OverflowError, yaml.YAMLError) as error:
        said = " ".join(str(error).replace('in "<unicode string>", ', "in ").split())[:300]
        raise Unusable(f"is not valid {str(format_).upper()}: {said}") from None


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
