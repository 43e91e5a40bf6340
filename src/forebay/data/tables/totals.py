"""Refuse a spreadsheet's row of totals, which would be learned as if it were a sample.

A word such as "Total" may be a value, and a number may be a sum by chance, so both are required.
Without the word, the last row must be the exact sum of many, and larger than them all.
"""

import re
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay.data.tables.chunk import Chunk
from forebay.errors import DataError

_SUM = re.compile(r"\b((sub|grand)?total(s|e|es)?|sum(me|ma)?|gesamt\w*|totaal)\b|^all$|合计|合計")
_MEAN = re.compile(r"^\W*(average|mean|avg)\W*$")
# A spreadsheet adds up the numbers that it holds, and saves them rounded.
_ROUNDING = 0.005
_LONGEST_CAPTION, _FEWEST_ROWS_UNNAMED = 40, 5


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A row that may hold totals, with its short text cells and its numbers."""

    where: str
    captions: list[str]
    values: Array

    @classmethod
    def of(cls, chunk: Chunk, values: Array, row: int, kept: Array) -> "_Candidate":
        captions = [cell.casefold() for cell in chunk.row(row) if len(cell) <= _LONGEST_CAPTION]
        return cls(chunk.describe_row(row), captions, values[:, row] * kept[row])

    def says(self, word: re.Pattern[str], compared: "_Candidate") -> bool:
        """Whether a cell matches `word`. A cell that `compared` has too is an ordinary value."""
        return any(word.search(cell) for cell in self.captions if cell not in compared.captions)

    def error(self, what: str) -> DataError:
        return DataError(
            f"{self.where} holds the {what} of other rows, and is not a sample.\nDelete the row. "
            "If it is a sample, make it the second row."
        )


class Totals:
    """Checks each file's rows for a row of totals. Call `finish` after the last chunk."""

    def __init__(self) -> None:
        self._source = ""
        self._ends: list[_Candidate] = []

    def add(self, chunk: Chunk, columns: list[Array], kept: Array) -> None:
        """Check a chunk. Rows that are not `kept` are not samples, but a total may include them."""
        if not columns or not len(chunk):
            return
        values = np.nan_to_num(columns, posinf=0, neginf=0)
        if chunk.source != self._source:
            self.finish()
            self._source, self._ends = chunk.source, [_Candidate.of(chunk, values, 0, kept)]
            self._rows, self._sums = 0, np.zeros(len(values))
            self._terms, self._largest = np.zeros(len(values)), np.zeros(len(values))
        above = self._sums[:, None] + values.cumsum(1) - values
        terms = self._terms[:, None] + (values != 0).cumsum(1) - 1
        for row in np.flatnonzero(_mostly(_near(values, above) & (terms > 1), values)).tolist():
            # Where signs differ, a running sum passes any value sooner or later.
            largest = np.maximum(self._largest, np.abs(values[:, :row]).max(1, initial=0))
            stands_out = (np.abs(values[:, row]) > largest) & _near(values[:, row], above[:, row])
            if not (kept[row] and stands_out.any()):
                continue
            if (candidate := _Candidate.of(chunk, values, row, kept)).says(_SUM, self._ends[0]):
                raise candidate.error("totals")
        self._rows, self._sums = self._rows + len(chunk), self._sums + values.sum(1)
        self._terms = terms[:, -1] + 1
        before_last = np.abs(values[:, :-1]).max(1, initial=0)
        self._before_last = np.maximum(self._largest, before_last)
        self._largest = np.maximum(self._before_last, np.abs(values[:, -1]))
        self._ends[1:] = [_Candidate.of(chunk, values, len(chunk) - 1, kept)]

    def finish(self) -> None:
        if not self._ends or self._rows < 3:
            return
        for row, opposite in (self._ends, self._ends[::-1]):
            values, rest = row.values, self._sums - row.values
            is_sum = _near(values, rest) & (self._terms > 2)
            if row.says(_SUM, opposite) and _mostly(is_sum, values):
                raise row.error("totals")
            is_mean = _near(values, rest / (self._rows - 1)) & (np.abs(values) < self._largest)
            if len(values) > 1 and is_mean.all() and row.says(_MEAN, opposite):
                raise row.error("averages")
            exact = _near(values, rest, 1e-9) & (np.abs(values) > self._before_last)
            if _mostly(exact & (self._terms > _FEWEST_ROWS_UNNAMED), values):
                raise row.error("totals")


def _near(values: Array, expected: Array, share: float = _ROUNDING) -> Array:
    return (values != 0) & (np.abs(values - expected) <= share * np.abs(values))  # type: ignore[no-any-return]


def _mostly(agrees: Array, values: Array) -> Array:
    """Whether at least half the nonzero cells agree. A totals row may also hold a ratio or year."""
    return agrees.any(0) & (2 * agrees.sum(0) >= (values != 0).sum(0))  # type: ignore[no-any-return]
