"""Reads objectives and outputs, as programs really write them, into values that XCom can hold."""

import codecs
import contextlib
import csv
import io
import json
import math
import re
from datetime import date
from typing import Any

import yaml

from airflow_hpc_provider._core.model.specs import XCOM_RESERVED_KEYS

_MAX_DEPTH = 64
_MAX_VALUES = 1_000_000
_BOMS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# PostgreSQL's JSONB can store neither.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_NOT_WESTERN_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]|[\x80-\xff]{3}")
# Numbers as C, Fortran, R and bc print them: nan, -Inf, 1.5D-03, 2., +3 and .5. Strings are matched to be skipped.
_NUMBER = re.compile(
    r'"(?:\\.|[^"\\])*"|(?<![\w.])[-+]?(?:nan|inf(?:inity)?|(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?)(?![\w.])',
    re.IGNORECASE | re.ASCII,
)
_DELIMITERS = (",", ";", "\t", "|")


class _YamlLoader(yaml.SafeLoader):
    """Reads 1e-3 as the number that its writer meant. To YAML 1.1 it is text."""


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"), list("-+0123456789.")
)


class Unusable(ValueError):
    """The text completes a sentence that begins with the file's name."""


def as_text(data: bytes) -> str:
    encoding = next((name for mark, name in _BOMS if data.startswith(mark)), "utf-8")
    try:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            # Lone high bytes are the accents of a Western Windows program; runs of them could be anything.
            if _NOT_WESTERN_TEXT.search(data):
                raise
            text = data.decode("cp1252")
    except UnicodeDecodeError as error:
        raise Unusable(f"is not text in a known encoding (at byte {error.start}); write it as UTF-8") from None
    if "\0" in text:
        raise Unusable("holds NUL bytes; write it as UTF-8 text")
    return text.replace("\r\n", "\n")


def as_log(data: bytes) -> str:
    """Never fails, and may begin in the middle of a character."""
    data = data.lstrip(bytes(range(0x80, 0xC0)))
    try:
        return as_text(data)
    except Unusable:
        return data.decode(errors="replace").replace("\0", "\ufffd")


def parse(data: bytes, format_: str) -> Any:
    text = as_text(data)
    try:
        return storable({"json": _json, "yaml": _yaml, "csv": _csv}[format_](text))
    except Unusable:
        raise
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        raise Unusable(f"is not valid {format_.upper()}: {' '.join(str(error).split())[:300]}") from None


def storable(value: Any) -> Any:
    """A copy that XCom returns unchanged, with non-finite numbers as text."""
    seen = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal seen
        seen += 1
        # YAML's anchors can unfold a small file without end.
        if depth > _MAX_DEPTH or seen > _MAX_VALUES:
            raise Unusable(f"is nested deeper than {_MAX_DEPTH} levels, or has too many values; flatten it")
        if isinstance(item, float) and not math.isfinite(item):
            return json.dumps(item)
        if isinstance(item, int) and not -(2**63) <= item < 2**64:
            raise Unusable("holds an integer beyond 64 bits, which XCom cannot carry; write it as text")
        if isinstance(item, str) and _UNSTORABLE.search(item):
            raise Unusable("holds a NUL or half a surrogate pair, which XCom cannot store; remove it")
        if isinstance(item, dict):
            if reserved := XCOM_RESERVED_KEYS.intersection(item):
                raise Unusable(f"has the key {min(reserved)!r}, which XCom keeps for itself; rename it")
            return {_key(copy(key, depth)): copy(each, depth + 1) for key, each in item.items()}
        if isinstance(item, list | tuple | set):
            return [copy(each, depth + 1) for each in item]
        if isinstance(item, bytes):
            raise Unusable("holds binary data; leave format unset to get the file's location")
        return item.isoformat() if isinstance(item, date) else item

    return copy(value, 0)


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key)


def _json(text: str) -> Any:
    def respelled(match: re.Match[str]) -> str:
        word = match[0]
        if word.startswith('"') or word.lstrip("+-").isdigit():
            return word.removeprefix("+")
        return json.dumps(float(word.lower().replace("d", "e")))

    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text)
    try:
        return json.loads(_NUMBER.sub(respelled, text))
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        near = line[max(error.colno - 30, 0) : error.colno + 30]
        raise ValueError(f"{error.msg} in line {error.lineno}, near {near!r}; write one JSON value") from None


def _yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


def _csv(text: str) -> list[dict[str, str]]:
    """Rows by the header's names. Cells stay text, since ``1,234`` has no one meaning."""
    declared = re.match(r"sep=(.)\n", text)
    tables = {}
    for delimiter in [declared[1]] if declared else _DELIMITERS:
        lines = io.StringIO(text[declared.end() if declared else 0 :], newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        tables[delimiter] = [row for row in reader if "".join(row).strip()]
    splitting = {mark: rows for mark, rows in tables.items() if rows and len(rows[0]) > 1}
    even = {mark: rows for mark, rows in splitting.items() if len({len(row) for row in rows}) == 1}
    if len(even) > 1:
        raise Unusable(f"could be separated by {' or '.join(map(repr, even))}; quote the cells that hold one")
    header, *rows = next(iter((even or splitting or tables).values())) or [[]]
    names = [name.strip() for name in header]
    # A separator at the end of each line makes a column with nothing in it.
    while names and not names[-1] and not any("".join(row[len(names) - 1 :]).strip() for row in rows):
        names.pop()
    rows = [row if "".join(row[len(names) :]).strip() else row[: len(names)] for row in rows]
    if len(set(names)) < len(names):
        raise Unusable(
            f"has empty or repeated column names in its first row, {names}; begin the file with the header, "
            "and give each column a name of its own"
        )
    for number, row in enumerate(rows, 2):
        if len(row) != len(names):
            raise Unusable(
                f"has {len(row)} cells in row {number} but {len(names)} in its header; begin the file with "
                "the header, and quote cells that hold the separator"
            )
    return [dict(zip(names, row, strict=True)) for row in rows]
