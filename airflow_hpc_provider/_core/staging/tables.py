"""Reads CSV. What could be read in two ways is refused, with the line and the remedy."""

import csv
import io
import itertools
import re
from dataclasses import dataclass, field

from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider._core.staging.text import Unusable

_SEPARATORS = (",", ";", "\t", "|")
_NUMERIC = re.compile(r"[-+.,\d][-+.,\deEdD]*")
_HEADER_FIRST = "if that is a title, remove it, and begin the file with the header"


@dataclass
class _Table:
    """The text as one separator splits it, up to its first fault."""

    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    fault: str | None = None

    @property
    def is_even(self) -> bool:
        return not self.fault and len({len(row) for row in self.rows}) == 1

    @property
    def holds_a_table(self) -> bool:
        """Two rows on end have the same several cells, as a header and its first row would."""
        return any(len(upper) == len(lower) > 1 for upper, lower in itertools.pairwise(self.rows))


def read(text: str) -> list[dict[str, str]]:
    """Rows by the header's names. Cells stay text, since ``1,234`` has no one meaning."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), budget.INLINE_EACH))
    if declared := re.match(r'sep=([^"\r\n])[\r\n]', text):
        text = text[declared.end() - 1 :]
    first = text.strip().partition("\n")[0].partition("\r")[0][:80]
    table = _split(text, declared[1]) if declared else _chosen(text, first)
    if table.fault:
        raise Unusable(table.fault)
    if not table.rows:
        return []
    # A separator at the end of each line makes a column with nothing in it.
    width = max(at for row in table.rows for at, cell in enumerate(row, 1) if cell)
    names, *rows = (row[:width] for row in table.rows)
    if not all(names[1:]) or len(set(names)) < len(names):
        raise Unusable(
            f"has empty or repeated column names in its first row, {first!r}; {_HEADER_FIRST}. Give each column a "
            "name of its own"
        )
    for line, row in zip(table.lines[1:], rows, strict=True):
        if len(row) != len(names):
            raise Unusable(
                f"has {len(row)} cells in line {line} but {len(names)} in its first row, {first!r}; {_HEADER_FIRST}. "
                "Quote cells that hold the separator, and leave out any footer"
            )
    return [dict(zip(names, row, strict=True)) for row in rows]


def _split(text: str, separator: str) -> _Table:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    table, line = _Table(), 1
    try:
        for row in reader:
            if any(cells := [cell.strip(" \t") for cell in row]):
                table.rows.append(cells)
                table.lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        table.fault = f"is not valid CSV from line {line} on: {error}; close each quote, and double those in a cell"
    return table


def _chosen(text: str, first: str) -> _Table:
    tables = {mark: _split(text, mark) for mark in _SEPARATORS}
    splitting = {mark: table for mark, table in tables.items() if table.rows and len(table.rows[0]) > 1}
    even = {mark: table for mark, table in splitting.items() if table.is_even}
    if len(even) > 1:
        raise Unusable(f"could be separated by {' or '.join(map(repr, even))}; quote the cells that hold one")
    if splitting:
        return next(iter((even or splitting).values()))
    remedy = 'If it has one column, quote its cells, or begin it with the line "sep=;"'
    for mark, table in tables.items():
        if table.holds_a_table or (table.rows[1:] and all(len(row) > 1 for row in table.rows[1:])):
            raise Unusable(
                f"has {mark!r} between cells, but not in its first row, {first!r}; {_HEADER_FIRST}. {remedy}"
            )
    if faulty := [table for table in tables.values() if table.fault]:
        return faulty[0]
    if _is_aligned(text):
        raise Unusable(
            f"seems to have spaces between its columns, from {first!r} on; separate them by commas or tabs, or leave "
            f"format unset. {remedy}"
        )
    return tables[","]


def _is_aligned(text: str) -> bool:
    """Every row has several words, or one has several numbers."""
    rows = [list(filter(None, row)) for row in _split(text, " ").rows]
    if len(rows) < 2:
        return False
    return all(len(row) > 1 for row in rows) or any(
        sum(map(bool, map(_NUMERIC.fullmatch, row))) > 1 for row in rows[1:]
    )
