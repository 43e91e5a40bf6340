"""Detect a text table's separator, titles, header and decimal marks from its first lines."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from forebay._system.terminal import count, some
from forebay.data.tables.cells import as_numbers, decimal_mark, name_of
from forebay.data.tables.rows import SEPARATORS, Row, split_rows
from forebay.errors import DataError

MOST_COLUMNS = 100_000

_ROWS, _MOST_TITLE_ROWS = 300, 30


@dataclass(frozen=True)
class Heading:
    """The layout of a text table, as its first lines show it."""

    separator: str
    width: int
    header: list[str] | None
    first_line: int
    """Where the data starts."""
    titles: list[Row]
    filled: int
    """The number of columns, up to the last that is not empty."""
    marks: list[str | None]
    """Each column's decimal mark. `None` is probably a point, and "?" may be either."""
    guessed: frozenset[int]
    """The columns whose first rows show no decimal mark."""
    named: int
    """The number of columns that the header covers. Any after them must be empty."""
    below: int
    """Where the data starts, if rows of empty cells count."""


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name_of(name).casefold())


def column_names(header: list[str]) -> list[str]:
    return [name_of(name) or f"column{at + 1}" for at, name in enumerate(header)]


def by_name(
    source: str, header: list[str], wanted: list[str], optional: Sequence[str]
) -> dict[str, int]:
    names = column_names(header)
    index: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        index.setdefault(name, []).append(at)
        index.setdefault(f"\0{column_key(name)}", []).append(at)
    matches = {name: index.get(name) or index.get(f"\0{column_key(name)}") for name in wanted}
    if lacking := [name for name, at in matches.items() if not at and name not in optional]:
        raise DataError(
            f"{source} lacks the column {some(lacking)}. Its header has {some(names, shown=20)}.\n"
            "Name the columns as in training."
        )
    if twice := [name for name, at in matches.items() if at and len(at) > 1]:
        raise DataError(f"{source} has two columns named {twice[0]!r}. Rename one.")
    return {name: at[0] for name, at in matches.items() if at}


def check_width(name: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise DataError(
            f"{name} has more than the limit of {MOST_COLUMNS:,} columns.\n"
            "Save fewer columns, or pack the numbers as an array."
        )


def read_heading(text: str, name: str, known: Sequence[str]) -> Heading:
    """Detect the layout of a table's first lines. `known` are the expected column names."""
    separator, width, rows = _split(text, name)
    check_width(name, width)
    start, has_header = _start(rows, width, known)
    body = rows[start + has_header :]
    if not body:
        raise DataError(f"{name} has a header and no rows.")
    columns = list(zip(*(cells for _, cells in body if len(cells) == width), strict=True))
    filled = max((at + 1 for at, column in enumerate(columns) if any(column)), default=0)
    header, named = rows[start][1] if has_header else None, width
    if header and filled <= len(header) < width:  # Only the rows end in a separator.
        named = len(header)
    elif header and len(header) < width:
        _check_row_names(text, name, rows[start], body, width)
        header = ["", *header]
    overall = decimal_mark([cell for column in columns for cell in column])
    default = {",": ".", ";": "?"}.get(separator)
    shown = [decimal_mark(list(column)) for column in columns] or [None] * width
    below = rows[start][0] + "".join(header).count("\n") + 1 if header else 1
    below = below if header or not start else body[0][0]
    return Heading(
        separator,
        width,
        header and (header + [""] * width)[:width],
        below if width == 1 else body[0][0],
        rows[:start],
        filled,
        [mark or overall or default for mark in shown],
        frozenset(at for at, mark in enumerate(shown) if not mark),
        named,
        below,
    )


def _check_row_names(text: str, name: str, header: Row, body: list[Row], width: int) -> None:
    """R starts each row with its name in quotation marks, and gives that column no header."""
    lines = re.split(r"\r\n|\r|\n", text)
    quoted = all(lines[line - 1].startswith('"') for line, _ in body)
    distinct = len({cells[0] for _, cells in body}) == len(body)
    if not (quoted and distinct and len(header[1]) == width - 1):
        raise DataError(
            f"{name}, line {header[0]}: the header has {count(len(header[1]), 'cell')}, which is "
            f"fewer than the rows' {width}.\nAdd what it lacks. If the rows start with their "
            "names, start the header with a separator."
        )


def _split(text: str, name: str) -> tuple[str, int, list[Row]]:
    """Choose the separator that gives the most rows the same number of cells."""
    readings = []
    for separator in SEPARATORS:
        rows = list(itertools.islice(split_rows(text, separator), _ROWS))
        widths = Counter(len(cells) for _, cells in reversed(rows))
        for width, agreeing in widths.most_common(1):
            readings.append(((width > 1) * agreeing, separator, width, rows))
    if not readings:
        raise DataError(f"{name} is empty.")
    return max(readings, key=lambda reading: reading[0])[1:]


def _start(rows: list[Row], width: int, known: Sequence[str]) -> tuple[int, bool]:
    """The first row that is not a title, and whether it is a header."""
    named = _named_rows(rows, known)
    for at in named:
        if _fits(rows[at][1], width):
            return at, True
    start = _first_full_row(rows, width)
    body = [cells for _, cells in rows[start + 1 :] if len(cells) == width]
    first = rows[start][1]
    if _fits(first, width) and _is_header(first[:width], body):
        return start, True
    # A header with too few cells looks like a title, or like a row that is cut short.
    for at in (start, start - 1):
        if at < 0 or len(cells := rows[at][1]) >= width:
            continue
        below = [cells for _, cells in rows[at + 1 :] if len(cells) == width]
        if not below or (at == start and _is_header(below[0], below[1:]) and at not in named):
            continue
        ends = (slice(len(cells)), slice(-len(cells), None))
        worded = np.isinf(as_numbers(pa.array([cell or "unnamed" for cell in cells]), None)).all()
        fitting = (_is_header(cells, [row[end] for row in below]) for end in ends)
        if at in named or (len(cells) > 1 and worded and any(fitting)):
            return at, True
    return start, False


def _fits(cells: list[str], width: int) -> bool:
    """A header may end in a separator where the rows do not."""
    return len(cells) >= width and not any(cells[width:])


def _named_rows(rows: list[Row], known: Sequence[str]) -> list[int]:
    wanted = {column_key(name) for name in known if not name.isdecimal()}
    return [
        at
        for at, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS])
        if not _is_sparse(cells)
        and 2 * len(wanted & set(map(column_key, cells))) >= max(len(wanted), 1)
    ]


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


def _is_header(first: list[str], body: list[list[str]]) -> bool:
    if not body or len(first) != len(body[0]):
        return False
    counting = list(map(str, range(len(first) + 1)))
    if len(first) > 2 and first in (counting[:-1], counting[1:]):
        return True
    if len(first) > 3 and first == ["", *counting[:-2]]:
        return True
    words = numbers = repeated = 0
    unlike = [row for row in body if row != first] or body
    for cell, column in zip(first, zip(*unlike, strict=True), strict=True):
        values = as_numbers(pa.array([cell, *column]), decimal_mark(list(column)))
        if np.isfinite(values[1:]).any() and not np.isinf(values[1:]).any():
            words += bool(np.isinf(values[0]))
            numbers += bool(np.isfinite(values[0]))
        else:
            repeated += bool(cell) and cell in column
    if words or numbers:
        return bool(words) and not repeated
    few_values = any(4 * len(set(column)) < len(column) for column in zip(*body, strict=True))
    return few_values and not repeated and first not in body
