"""A CSV of keys and labels, as people save it.

The source's keys are known, so they show which separator and which column are meant. Rows that
name no sample, such as a title, a header or a video that is not there, are passed over.
"""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from forebay._system.terminal import some, warn
from forebay._system.text import read_whole
from forebay.errors import DataError

_SEPARATORS = ",;\t| "
_LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "y")
KEY_HEADINGS = ("key", "id", "video", "image", "file", "filename", "name", "path")
MOST_LIST_BYTES = 4_000_000_000
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_MARKUP = re.compile(r"</?[a-z]+>|&nbsp;|\*\*")
_BLANKS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-"})


def is_one_line(text: str) -> bool:
    return not _CONTROL.search(text)


def _likeness(name: str) -> str:
    """What is left of a name without the ways in which one class comes to be spelled twice."""
    seen = "".join(letter for letter in name.casefold() if unicodedata.category(letter) != "Cf")
    seen = _MARKUP.sub("", seen)
    seen = re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", seen).strip()
    # A lone mark at the end may be a prime or an inch, as in R' and 5".
    return (seen.strip(" '\"") if seen.startswith(("'", '"')) else seen).rstrip(" .,;") or name


def parse_label(text: str) -> int | str:
    """A class number, if the text is a whole number as any program writes one, or else a name."""
    whole, point, fraction = text.replace(",", ".").partition(".")
    digits = whole[1:] if whole[:1] in ("+", "-") else whole
    is_number = digits.isdecimal() and len(digits) < 20 and not (point and fraction.strip("0"))
    return int(whole) if is_number else text


class Spellings:
    """Reads one file's labels, and refuses a class that is spelled in two ways.

    `remedy` is what to do where they are two classes after all. Names are compared in Unicode's
    normal `form`, where NFKC also sees through full-width letters.
    """

    def __init__(self, remedy: str, form: Literal["NFC", "NFKC"] = "NFC") -> None:
        self._remedy, self._form = remedy, form
        self._names: set[str] = set()
        self._first: dict[str, str] = {}

    def label(self, cell: str, place: str) -> int | str:
        if not is_one_line(cell):
            raise DataError(
                f"{place}: the label {cell!r:.60} has a line break or a control "
                "character in it.\nRemove that, or close the quotation mark."
            )
        label = parse_label(unicodedata.normalize("NFC", cell))
        if isinstance(label, str) and label not in self._names:
            self._names.add(label)
            likeness = _likeness(unicodedata.normalize(self._form, label))
            if (earlier := self._first.setdefault(likeness, label)) != label:
                raise DataError(
                    f"{place}: the label {label!r} was {earlier!r} before.\n"
                    f"Spell each class one way. If they are two classes, {self._remedy}."
                )
            if label.lower() in _BLANKS:
                warn(f"{place}: {label!r} is taken as a class. For no label, write -1.")
        return label


def read_label_file(path: Path, find: Callable[[str], int | None]) -> dict[int, int | str]:
    """Labels by sample. `find` gives the sample that a cell names, if any."""
    text = read_whole(path, MOST_LIST_BYTES)
    rows, key_column = _best_reading(path, text, find)
    named = {
        line: cells
        for line, cells in rows
        if len(cells) > key_column and find(cells[key_column]) is not None
    }
    column = _label_column(
        path, [cells for line, cells in rows if line < min(named)], named, key_column
    )

    labels: dict[int, int | str] = {}
    spellings = Spellings("give labels as a mapping")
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


def _best_reading(
    path: Path, text: str, find: Callable[[str], int | None]
) -> tuple[list[tuple[int, list[str]]], int]:
    """The numbered rows under the separator that names most samples, and the column of keys."""
    readings = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
            pairs = {
                (at, find(cell))
                for _, cells in rows
                if len(cells) > 1
                for at, cell in enumerate(cells)
            }
            readings.append((Counter(at for at, sample in pairs if sample is not None), rows))
    counts, rows = max(
        readings, key=lambda r: max(r[0].values(), default=0), default=(Counter(), [])
    )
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
    columns = (
        headed or [at for at in counts if headings.get(at) not in _LABEL_HEADINGS] or list(counts)
    )
    best = [at for at in columns if counts[at] == max(counts[other] for other in columns)]
    if len(best) > 1:
        raise DataError(
            f"In {path}, columns {some(sorted(at + 1 for at in best))} could each be the keys.\n"
            'Head the right one "key".'
        )
    return rows, best[0]


def _label_column(path: Path, above: list[list[str]], rows: dict[int, list[str]], keys: int) -> int:
    others = {at for cells in rows.values() for at, cell in enumerate(cells) if cell and at != keys}
    if len(others) <= 1:
        return min(others, default=keys + 1)
    header = next((cells for cells in reversed(above) if any(cells)), [])
    headed = [
        at for at in sorted(others) if at < len(header) and header[at].lower() in _LABEL_HEADINGS
    ]
    if len(headed) == 1 and max(others) < len(header):
        return headed[0]
    line = max(rows, key=lambda line: len(rows[line]))
    raise DataError(
        f"{path}, line {line}: it is not clear which of {some(rows[line], shown=5)} is the label.\n"
        'Keep two columns, or head one of them "label".'
    )
