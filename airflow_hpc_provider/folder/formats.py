"""Reads objectives and outputs, as programs really write them, into values that XCom can hold."""

import codecs
import csv
import io
import json
import math
import re
from datetime import date
from typing import Any

import yaml

from airflow_hpc_provider.models.specs import XCOM_RESERVED_KEYS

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
# How C, Fortran and R print what JSON has no word for.
_NON_FINITE = re.compile(r'"(?:\\.|[^"\\])*"|([-+]?)\b(nan|inf(?:inity)?)\b', re.IGNORECASE)
_DELIMITERS = (",", ";", "\t", "|")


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
        return storable({"json": _json, "yaml": yaml.safe_load, "csv": _csv}[format_](text))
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
    def spelled_for_python(match: re.Match[str]) -> str:
        if not match[2]:
            return match[0]
        return "NaN" if match[2].lower() == "nan" else f"{match[1].strip('+')}Infinity"

    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return json.loads(_NON_FINITE.sub(spelled_for_python, text))


def _csv(text: str) -> list[dict[str, str]]:
    """Rows by the header's names. Cells stay text, since ``1,234`` has no one meaning."""
    declared = re.match(r"sep=(.)\n", text)
    tables = {}
    for delimiter in [declared[1]] if declared else _DELIMITERS:
        lines = io.StringIO(text[declared.end() if declared else 0 :], newline="")
        tables[delimiter] = [row for row in csv.reader(lines, delimiter=delimiter) if "".join(row).strip()]
    splitting = {mark: rows for mark, rows in tables.items() if rows and len(rows[0]) > 1}
    even = {mark: rows for mark, rows in splitting.items() if len({len(row) for row in rows}) == 1}
    if len(even) > 1:
        raise Unusable(f"could be separated by {' or '.join(map(repr, even))}; quote the cells that hold one")
    header, *rows = next(iter((even or splitting or tables).values())) or [[]]
    names = [name.strip() for name in header]
    if len(set(names)) < len(names):
        raise Unusable(f"has a repeated column name in its header {names}; give each column its own")
    for number, row in enumerate(rows, 2):
        if len(row) != len(names):
            raise Unusable(
                f"has {len(row)} cells in row {number} but {len(names)} in its header; begin the file with "
                "the header, and quote cells that hold the separator"
            )
    return [dict(zip(names, row, strict=True)) for row in rows]
