"""Reads CSV. What could be read in two ways is refused, with the line and the remedy.

The readers that guess a file's shape, such as DuckDB's and CleverCSV, drop or split rows without a word when they
guess wrong. So the standard library splits the text, and ``table_header`` says which row has the names.
"""

import csv
import io
import itertools
import re
from dataclasses import dataclass, field

from airflow_hpc_provider._core.staging import budget, table_header
from airflow_hpc_provider._core.staging.table_header import HEADER_FIRST, Row, is_number
from airflow_hpc_provider._core.staging.text import Unusable

_SEPARATORS = (",", ";", "\t", "|")
_NEVER = itertools.repeat("")


@dataclass
class _Table:
    """The text as one separator splits it, up to its first fault. The last row is not empty, nor is the first."""

    separator: str
    rows: list[Row] = field(default_factory=list)
    fault: str | None = None

    @property
    def first(self) -> Row | None:
        return next((row for row in self.rows if not row.is_comment), self.rows[-1] if self.rows else None)

    @property
    def holds_a_table(self) -> bool:
        """Two rows on end have the same several cells, as a header and its first row would."""
        rows = (row for row in self.rows if not row.is_comment)
        return any(len(upper.cells) == len(lower.cells) > 1 for upper, lower in itertools.pairwise(rows))

    def read(self) -> tuple[int, list[dict[str, str]]]:
        """The header's line, and the rows below it."""
        if self.fault:
            raise Unusable(self.fault)
        if not self.rows:
            return 0, []
        header, *rows = table_header.from_header_on(self.rows, self.separator)
        # A separator at the end of each line makes a column with nothing in it.
        width = max(row.width for row in (header, *rows))
        names = header.cells[:width]
        if not all(names[1:]) or len(set(names)) < len(names):
            raise Unusable(
                f"has empty or repeated column names in {header}; {HEADER_FIRST}. Give each column a name of its own"
            )
        for row in rows:
            if row.width and len(row.cells[:width]) != len(names):
                raise Unusable(
                    f"has {len(row.cells[:width])} cells in line {row.line} but {len(names)} in {header}; "
                    f"{HEADER_FIRST}. Quote cells that hold the separator, and leave out any footer"
                )
        missing = [""] * len(names)
        return header.line, [dict(zip(names, row.cells if row.width else missing, strict=False)) for row in rows]


def read(text: str) -> list[dict[str, str]]:
    """Rows by the header's names. Cells stay text, since ``1,234`` has no one meaning."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), budget.CHECKED_EACH))
    if declared := re.match(r'sep=([^"\r\n])[\r\n]', text):
        return _split(text[declared.end() - 1 :], declared[1]).read()[1]
    tables = [_split(text, mark) for mark in _SEPARATORS if mark in text]
    readings, faults = {}, list[tuple[bool, bool, int, Unusable]]()
    for table in tables:
        splits = len(table.first.cells) > 1 if table.first else bool(table.fault)
        if splits or table.holds_a_table:
            try:
                readings[table.separator] = table.read()
            except Unusable as fault:
                faults.append((not table.holds_a_table, not splits, len(faults), fault))
    if readings:
        return _chosen(readings)
    if faults:
        raise min(faults)[-1]
    return _one_column(text, tables)


def _chosen(readings: dict[str, tuple[int, list[dict[str, str]]]]) -> list[dict[str, str]]:
    highest = min(line for line, _ in readings.values())
    best = {mark: rows for mark, (line, rows) in readings.items() if line == highest}
    if len(best) > 1 and "\t" in best:
        # A cell seldom holds a tab, unless as padding after the real separator.
        tabbed = best.pop("\t")
        if not any(name.endswith(tuple(best)) for row in tabbed[:1] for name in row):
            return tabbed
    if len(best) > 1:
        raise Unusable(f"could be separated by {' or '.join(map(repr, best))}; quote the cells that hold one")
    return next(iter(best.values()))


def _one_column(text: str, others: list[_Table]) -> list[dict[str, str]]:
    remedy = 'If it has one column, quote its cells, or begin it with the line "sep=;"'
    table = _split(text, ",")
    for other in others:
        below = [row for row in other.rows if not row.is_comment][1:]
        if below and all(len(row.cells) > 1 for row in below):
            raise Unusable(f"has {other.separator!r} between cells, but not in {other.first}; {HEADER_FIRST}. {remedy}")
    if not table.fault and _is_aligned([row for row in table.rows if row.width and not row.is_comment]):
        raise Unusable(
            f"seems to have spaces between its columns, from {table.first} on; separate them by commas or tabs, or "
            f"leave format unset. {remedy}"
        )
    return table.read()[1]


def _is_aligned(rows: list[Row]) -> bool:
    """A row has several numbers; or all have as many words, with a number or a wide gap between them."""
    words = [[row.text] if row.is_quoted else row.text.split() for row in rows]
    if any(sum(map(is_number, each)) > 1 for each in words[1:]):
        return True
    if len(rows) < 2 or len(words[0]) < 2 or len(set(map(len, words))) > 1:
        return False
    return any(map(is_number, itertools.chain(*words[1:]))) or any("  " in row.text for row in rows)


def _split(text: str, separator: str) -> _Table:
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    mark = re.escape(separator)
    cell = re.compile(rf' *+("(?:[^"]|"")*+")?[^{mark}]*+{mark}?')
    table, padding = _Table(separator), " \t".replace(separator, "")
    while (start := reader.line_num) < len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:
            # A comment above the header may hold any quotes.
            if reader.line_num == start + 1 and lines[start][0] == "#" and all(row.is_comment for row in table.rows):
                continue
            table.fault = (
                f"is not valid CSV from line {start + 1} on: {error}; close each quote, and double those in a cell"
            )
            break
        written = "".join(lines[start : reader.line_num]).strip(f"{padding}\r\n")
        # The reader does not say which cells were quoted, and those keep their spaces.
        quoted = cell.findall(written) if '"' in written else ()
        cells = [each if was else each.strip(" \t") for each, was in zip(cells, itertools.chain(quoted, _NEVER))]  # noqa: B905
        if any(cells) or (written and table.rows):
            table.rows.append(Row(cells, start + 1, written))
    while table.rows and not table.rows[-1].width:
        table.rows.pop()
    return table
