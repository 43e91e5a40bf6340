"""Decide whether a column holds numbers, dates or categories, one chunk at a time."""

from dataclasses import dataclass, field

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import warn
from forebay.data.tables import cells, dates
from forebay.data.tables.bad_rows import OR_SKIP
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.encoder import not_a_number
from forebay.data.tables.schema import ORDERS
from forebay.errors import DataError

_MOST_INTEGER_CLASSES = 30
# From here on, float64 cannot tell one whole number from the next.
_LONG, _SAMPLED_LONG = 2**53, 2000
_FIRST_DIGITS, _LAST_DIGITS = 19_000_101, 20_991_231
_TRIED_CELLS, _LEAST_DATES = 200, 0.9


@dataclass
class DateCounts:
    """Counts the cells of a column that parse as dates, day first and month first."""

    filled: int = 0
    by_order: Array = field(default_factory=lambda: np.zeros(len(ORDERS), np.int64))
    ambiguous: str = ""
    """The first cell whose meaning depends on the order."""
    is_ruled_out: bool = False

    def add(self, chunk: Chunk, name: str) -> None:
        if self.is_ruled_out:
            return
        days = dates.as_days(chunk.columns[name])
        filled = np.flatnonzero(~np.isnan(days[0]))
        if self.filled < _TRIED_CELLS <= self.filled + len(filled):
            tried = days[:, filled[: _TRIED_CELLS - self.filled]]
            self.is_ruled_out = not (self.by_order.any() or np.isfinite(tried).any())
        self.filled += len(filled)
        self.by_order += np.isfinite(days).sum(axis=1)
        if not self.ambiguous and len(differ := filled[days[0, filled] != days[1, filled]]):
            self.ambiguous = chunk.cell(name, int(differ[0]))

    @property
    def order(self) -> str | None:
        return None if self.by_order[0] == self.by_order[1] else ORDERS[self.by_order.argmax()]


@dataclass
class TypeCounts:
    """Counts the numbers, words and dates in a column, to decide its type."""

    numbers: int = 0
    words: int = 0
    codes: bool = False
    first_word: DataError | None = None
    values: set[float] = field(default_factory=set)
    long: list[str] = field(default_factory=list)
    dates: DateCounts = field(default_factory=DateCounts)

    def add(self, chunk: Chunk, name: str) -> None:
        values = chunk.numbers(name)
        finite, words = values[np.isfinite(values)], np.isinf(values)
        self.numbers, self.words = self.numbers + len(finite), self.words + int(words.sum())
        if (tried := words | ((values >= _FIRST_DIGITS) & (values <= _LAST_DIGITS))).any():
            self.dates.add(chunk.only(tried), name)
        if words.any() and not self.first_word:
            self.first_word = not_a_number(chunk, name, int(words.argmax()))
        if len(self.values) <= _MOST_INTEGER_CLASSES:
            self.values.update(np.unique(finite)[: _MOST_INTEGER_CLASSES + 1].tolist())
        if len(finite) and not self.codes:
            self.codes = cells.has_codes(chunk.columns[name])
        long = np.flatnonzero(np.isfinite(values) & (np.abs(values) >= _LONG))
        if len(long := long[: _SAMPLED_LONG - len(self.long)]):
            self.long += cells.as_text(chunk.columns[name].take(long)).to_pylist()

    def _has_long_codes(self) -> bool:
        digits = {cell for cell in self.long if cell.removeprefix("-").isdecimal()}
        return len(set(map(float, digits))) < len(digits)

    def _has_dates(self, order: str | None) -> bool:
        """A column of bare digits, as in 20210403, counts only if every cell is a date."""
        least = (_LEAST_DATES if self.words > self.numbers else 1) * (self.numbers + self.words)
        if self.dates.is_ruled_out or self.dates.by_order.max() < max(least, 1):
            return False
        if self.dates.ambiguous and not (order or self.dates.order):
            warn(
                f"{self.dates.ambiguous} may have the day or the month first, so the column is not "
                "taken for dates. Save them with the year first, as 2021-04-03."
            )
            return False
        return True

    def type(self, is_target: bool, skips: bool, order: str | None) -> str:
        if not is_target and self._has_dates(order):
            return "date"
        has_few = len(self.values) <= _MOST_INTEGER_CLASSES
        integers = all(value.is_integer() for value in self.values)
        if integers and (self.codes or self._has_long_codes() or (is_target and has_few)):
            return "discrete"
        if self.first_word is None:
            return "numeric"
        # A few words among numbers are more likely an error than a sign of categories.
        is_mostly_numeric = self.numbers >= self.words * (20 if has_few and integers else 4)
        if "decimal mark" in str(self.first_word):
            raise self.first_word
        if is_mostly_numeric and not skips:
            raise DataError(f"{self.first_word} {OR_SKIP}")
        return "numeric" if is_mostly_numeric else "discrete"
