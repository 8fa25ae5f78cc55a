"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence

from airflow_hpc_provider._airflow.cli.display import printable

# Text that no spreadsheet takes for a formula, a number, a date or a truth value.
_PLAIN = re.compile(
    r"(?!(?:true|false)$|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d\s,./-]*$)[^\W\d]|[/{\[]|$"
    r"|\d{4}-\d\d-\d\dT[\d:.]+\+00:00$",
    re.IGNORECASE,
)


def lines(head: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    text = io.StringIO()
    # Quoted, since some spreadsheets also split at a semicolon.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, row) for row in itertools.chain([head], rows))
    return iter(text.getvalue().split("\n")[:-1])


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return text if _PLAIN.match(text) else f"'{text}"
