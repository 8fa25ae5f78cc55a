"""Finds the row of a CSV file that names its columns, below any title and comments."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.staging.text import Unusable

HEADER_FIRST = 'if that is a title, begin it with "# " or remove it'

_NUMBER = re.compile(r"[-+]?[.,]?\d[.,\d]*+(?:[ed][-+]?\d++)?|[-+]?(?:nan|inf)", re.IGNORECASE)
_TIGHT = re.compile(r"#[^#\s]")
_MISSING = ("", "-", "na", "n/a", "null", "none")
# So many rows tell what a column holds.
_SAMPLE = 20


class Row(NamedTuple):
    cells: list[str]
    line: int
    #: As it was written.
    text: str

    def __str__(self) -> str:
        return f"line {self.line}, {self.text[:80]!r}"

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1]), 0)

    @property
    def is_comment(self) -> bool:
        # A column may be named "#".
        return self.text.startswith("#") and not (self.cells[0] == "#" and self.width > 1)

    @property
    def is_quoted(self) -> bool:
        return self.text.startswith('"')


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def from_header_on(rows: Sequence[Row], separator: str) -> list[Row]:
    """Raises ``Unusable`` if the header is in doubt. One whose first name is quoted is taken at its word."""
    # Above several columns, a row of one cell is a title.
    widest_title = 1 if any(row.width > 1 and not row.is_comment for row in rows) else 0
    above = 0
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        if row.width > widest_title and not row.is_comment:
            break
        # Such as "#id,name" above "#1,x": a table whose first cells all begin so.
        is_alike = following and len(row.cells) == len(following.cells) and (row.width > 1 or rows[-1].is_comment)
        if following and is_alike and _TIGHT.match(row.text) and _TIGHT.match(following.text):
            return list(rows[above:])
        above += 1
    filled = [at for at in range(above) if rows[at].width]
    if filled and _is_header_in_a_comment(last := rows[filled[-1]], rows[above:]):
        names = [re.sub(r"^#+\s+", "", last.cells[0]), *last.cells[1:]]
        return [last._replace(cells=names), *rows[filled[-1] + 1 :]]
    header, *below = rows[above:]
    if not header.is_quoted:
        if all(map(is_number, header.cells[: header.width])):
            raise Unusable(
                f"has only numbers in {header}, where the columns' names belong; add a header, or quote the names"
            )
        _refuse_a_title(header, below, separator)
    if titles := [rows[at] for at in filled if not rows[at].is_comment]:
        _require_a_title(titles[-1], header, below, separator)
    return [header, *below]


def _is_header_in_a_comment(row: Row, below: Sequence[Row]) -> bool:
    """As NumPy writes it."""
    if not below:
        return True
    if not row.is_comment or len(row.cells) != len(below[0].cells) or (row.width < 2 <= below[0].width):
        return False
    if row.cells[0] == "#":
        return False
    if _names_numbers(below[0], below[1:]) and not any(map(is_number, below[0].cells)):
        return False
    if any(map(is_number, below[0].cells)) or not re.match(r"#+\s", row.text):
        return True
    if row.width == 1 and len(row.text.split()) > 2:
        return False
    raise Unusable(f'has a comment or a header in {row}; remove the comment, or the "#" before the header')


def _names_numbers(row: Row, below: Sequence[Row]) -> bool:
    """It has a word above a column of numbers."""
    for at, name in enumerate(row.cells):
        column = [cell for each in below[:_SAMPLE] for cell in each.cells[at : at + 1] if cell.lower() not in _MISSING]
        if _is_word(name) and column and all(map(is_number, column)):
            return True
    return False


def _is_word(cell: str) -> bool:
    return cell.lower() not in _MISSING and not is_number(cell)


def _refuse_a_title(header: Row, below: Sequence[Row], separator: str) -> None:
    """A title can have as many cells as the header below it. Any one sign of that is common in real tables."""
    if len(below) < 2 or not all(map(_is_word, names := below[0].cells[: below[0].width])) or not names:
        return
    gap = f"{separator} " if header.width > 1 else " "
    signs = (
        gap in header.text and gap not in below[0].text,
        any(is_number(word) for cell in header.cells if " " in cell for word in cell.split()),
        _names_numbers(below[0], below[1:]),
    )
    if sum(signs) > 1 and len(set(names)) == len(names):
        raise Unusable(
            f"has a title or a header in {header}, above {below[0]}; {HEADER_FIRST}. If it is the header, "
            "quote its names"
        )


def _require_a_title(title: Row, header: Row, below: Sequence[Row], separator: str) -> None:
    """It could be the header of one column whose cells hold the separator, or of a table with another separator."""
    set_apart = len(title.cells) > 1 or header.line > title.line + 1 or _names_numbers(header, below)
    could_be_text = separator in ";|" or f"{separator} " in header.text
    shared = any(mark in title.text and mark in header.text for mark in ",;\t|" if mark != separator)
    is_data = any(map(is_number, [title.cells[0], *header.cells])) and not header.is_quoted
    if not below or shared or is_data or (could_be_text and not set_apart):
        raise Unusable(
            f"has {separator!r} between names in {header}, but one name in {title}; {HEADER_FIRST}. If the file has "
            "one column, quote its cells"
        )
