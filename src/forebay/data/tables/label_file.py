"""Read a CSV of keys and labels, in the forms in which people save one.

The source's keys are known, so they show which separator and which column are meant. Rows that
name no sample, such as a title, a header or a video that is not there, are ignored.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from forebay._system.terminal import some
from forebay._system.text import read_whole
from forebay.data.class_names import Spellings
from forebay.data.inference import TARGET_NAMES
from forebay.data.tables.rows import SEPARATORS, Row, split_rows
from forebay.errors import DataError

KEY_HEADINGS = ("key", "id", "video", "image", "file", "filename", "name", "path")
MOST_LIST_BYTES = 4_000_000_000


Find = Callable[[str], int | None]


@dataclass(frozen=True)
class KeyedRows:
    """The rows of a label file or a list file, and where their keys are."""

    rows: list[Row]
    separator: str
    key_column: int
    named: dict[int, list[str]]
    """The rows that name a sample, by line."""

    @property
    def above(self) -> list[Row]:
        """The rows before the first sample, such as titles and a header."""
        first = min(self.named)
        return list(itertools.takewhile(lambda row: row[0] < first, self.rows))


def read_label_file(path: Path, find: Find, spellings: Spellings) -> dict[int, int | str]:
    """Return the labels by sample number. `find` gives the sample that a cell names, if any."""
    table = keyed_rows(path, read_whole(path, MOST_LIST_BYTES), find)
    named, key_column = table.named, table.key_column
    column = _label_column(path, [cells for _, cells in table.above], named, key_column)
    labels: dict[int, int | str] = {}
    for line, cells in named.items():
        key, cell = cells[key_column], cells[column] if column < len(cells) else ""
        if not cell:
            raise DataError(f"{path}, line {line}: {key} has no label.\nGive one, or -1 for none.")
        label = spellings.label(cell, f"{path}, line {line}")
        if labels.setdefault(find(key) or 0, label) != label:
            raise DataError(
                f"{path}, line {line}: {key} had another label before.\nKeep one of them."
            )
    return labels


def keyed_rows(path: Path, text: str, find: Find) -> KeyedRows:
    """Split a file at the separator that names most samples, and find the column of keys."""
    readings = []
    # Of separators that name equally many samples, the most usual comes first and wins.
    for separator in dict.fromkeys(f",;{SEPARATORS} "):
        rows = list(split_rows(text, separator))
        pairs = {(at, find(cell)) for _, row in rows if len(row) > 1 for at, cell in enumerate(row)}
        readings.append(
            (Counter(at for at, sample in pairs if sample is not None), rows, separator)
        )
    counts, rows, separator = max(readings, key=lambda reading: max(reading[0].values(), default=0))
    if not counts:
        raise DataError(
            f"No row of {path} has both a sample's key and a label.\n"
            "Each row needs a path relative to the source, a separator and a class."
        )
    # Where keys are numbers, a column of labels or of row numbers names samples too.
    named = [cells for _, cells in rows if any(find(cell) is not None for cell in cells)]
    above = itertools.takewhile(lambda cells: cells is not named[0], (cells for _, cells in rows))
    headings = {at: cell.lower() for cells in above for at, cell in enumerate(cells)}
    headed = [at for at in counts if headings.get(at) in KEY_HEADINGS]
    not_targets = [at for at in counts if headings.get(at) not in TARGET_NAMES]
    columns = headed or not_targets or list(counts)
    best = [at for at in columns if counts[at] == max(counts[column] for column in columns)]
    if len(best) > 1:
        raise DataError(
            f"In {path}, columns {some(sorted(at + 1 for at in best))} could each be the keys.\n"
            'Head the right one "key".'
        )
    at = best[0]
    keyed = {line: cells for line, cells in rows if len(cells) > at and find(cells[at]) is not None}
    return KeyedRows(rows, separator, at, keyed)


def _label_column(path: Path, above: list[list[str]], rows: dict[int, list[str]], keys: int) -> int:
    filled = {at for cells in rows.values() for at, cell in enumerate(cells) if cell and at != keys}
    if len(filled) <= 1:
        return min(filled, default=keys + 1)
    header = next((cells for cells in reversed(above) if any(cells)), [])
    headed = [
        at for at in sorted(filled) if at < len(header) and header[at].lower() in TARGET_NAMES
    ]
    if len(headed) == 1 and max(filled) < len(header):
        return headed[0]
    line = max(rows, key=lambda line: len(rows[line]))
    raise DataError(
        f"{path}, line {line}: it is not clear which of {some(rows[line], shown=5)} is the label.\n"
        'Keep two columns, or head one of them "label".'
    )
