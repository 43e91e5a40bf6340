"""What a text table's first lines show: its separator, a title, a header, its decimal marks."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from forebay.data.tables.cells import as_numbers, decimal_mark, name_of
from forebay.errors import DataError

# Of two that both fit, the earlier is the less likely to stand inside a cell.
_SEPARATORS = "\t;|,"
_ROWS, _MOST_TITLE_ROWS = 300, 30

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Heading:
    separator: str
    width: int
    header: list[str] | None
    first_line: int
    """Where the data starts."""
    titles: list[Row]
    filled: int
    """The columns up to the last that holds anything."""
    marks: list[str | None]
    """Each column's decimal mark. `None` is probably a point, and "?" may be either."""


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name_of(name).casefold())


def read_heading(text: str, name: str, known: Sequence[str]) -> Heading:
    """`known` are names that a header would have."""
    separator, width, rows = _split(text, name)
    start = _named_row(rows, width, known)
    has_header = start is not None
    if start is None:
        start = _first_full_row(rows, width)
        has_header = _is_header(
            rows[start][1], [r for _, r in rows[start + 1 :] if len(r) == width]
        )
    body = rows[start + has_header :]
    if not body:
        raise DataError(f"{name} has a header and no rows.")
    columns = list(zip(*(cells for _, cells in body if len(cells) == width), strict=True))
    overall = decimal_mark([cell for column in columns for cell in column])
    default = {",": ".", ";": "?"}.get(separator)
    return Heading(
        separator,
        width,
        rows[start][1] if has_header else None,
        body[0][0],
        rows[:start],
        max((at + 1 for at, column in enumerate(columns) if any(column)), default=0),
        [decimal_mark(list(column)) or overall or default for column in columns] or [None] * width,
    )


def _split(text: str, name: str) -> tuple[str, int, list[Row]]:
    """The separator under which most rows have the same number of cells."""
    readings = []
    for separator in _SEPARATORS:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        rows, line = [], 1
        with contextlib.suppress(csv.Error):  # A very long cell ends the sample.
            for cells in itertools.islice(reader, _ROWS):
                if any(cells := [cell.strip() for cell in cells]):
                    rows.append((line, cells))
                line = reader.line_num + 1
        widths = Counter(len(cells) for _, cells in reversed(rows))
        for width, agreeing in widths.most_common(1):
            readings.append(((width > 1) * agreeing, separator, width, rows))
    if not readings:
        raise DataError(f"{name} is empty.")
    return max(readings, key=lambda reading: reading[0])[1:]


def _named_row(rows: list[Row], width: int, known: Sequence[str]) -> int | None:
    wanted = {column_key(name) for name in known if not name.isdecimal()}
    for at, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        found = len(wanted & set(map(column_key, cells)))
        if len(cells) == width and not _is_sparse(cells) and 2 * found >= max(len(wanted), 1):
            return at
    return None


def _is_sparse(cells: list[str]) -> bool:
    """A spreadsheet pads a title with empty cells."""
    return len(cells) > 2 and not any(cells[1:])


def _first_full_row(rows: list[Row], width: int) -> int:
    """A row that lacks only a few cells is data, to be refused later, and not a title."""
    for at, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        is_comment = cells[0].startswith("#") and len(cells) != width
        if (len(cells) == width or len(cells) > 2) and not (_is_sparse(cells) or is_comment):
            return at
    return 0


def _is_header(first: list[str], others: list[list[str]]) -> bool:
    if not others or len(first) != len(others[0]):
        return False
    if len(first) > 2 and first in (
        [str(n + start) for n in range(len(first))] for start in (0, 1)
    ):
        return True
    words = numbers = repeated = 0
    for cell, column in zip(first, zip(*others, strict=True), strict=True):
        values = as_numbers(pa.array([cell, *column]), decimal_mark(list(column)))
        if np.isfinite(values[1:]).any() and not np.isinf(values[1:]).any():
            words += bool(np.isinf(values[0]))
            numbers += bool(np.isfinite(values[0]))
        else:
            repeated += bool(cell) and cell in column
    if words or numbers:
        return bool(words) and not repeated
    few_values = any(4 * len(set(column)) < len(column) for column in zip(*others, strict=True))
    return few_values and not repeated
