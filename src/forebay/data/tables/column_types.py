"""Decide whether a column holds numbers, dates or categories, one chunk at a time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc

from forebay._system.arrays import Array
from forebay.data.tables import cells, dates
from forebay.data.tables.amounts import MOST_CATEGORIES, WordCounts, is_varied
from forebay.data.tables.bad_rows import OR_SKIP
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.encoder import OR_DISCRETE, not_a_number, unknown_order
from forebay.data.tables.schema import ORDERS
from forebay.errors import DataError

# From here on, float64 cannot tell one whole number from the next.
_LONG, _SAMPLED_LONG = 2**53, 2000
_FIRST_DIGITS, _LAST_DIGITS = 19_000_101, 20_991_231
_TRIED_CELLS, _LEAST_DATES = 200, 0.9
_LEAST_DATES_AMONG_WORDS = 0.1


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
    word_counts: WordCounts = field(default_factory=WordCounts)
    has_padded_decimals: bool = False
    decimals: set[int] = field(default_factory=set)
    """The numbers of digits after the point that the cells have."""

    def add(self, chunk: Chunk, name: str) -> None:
        values = chunk.numbers(name)
        finite, words = values[np.isfinite(values)], np.isinf(values)
        self.numbers, self.words = self.numbers + len(finite), self.words + int(words.sum())
        if (tried := words | ((values >= _FIRST_DIGITS) & (values <= _LAST_DIGITS))).any():
            self.dates.add(chunk.only(tried), name)
        if words.any():
            self.first_word = self.first_word or not_a_number(chunk, name, int(words.argmax()))
            self.word_counts.add(chunk, name, words)
        if len(self.values) <= MOST_CATEGORIES:
            self.values.update(np.unique(finite)[: MOST_CATEGORIES + 1].tolist())
        if len(finite) and not cells.is_typed(chunk.columns[name]):
            self.codes = self.codes or cells.has_codes(chunk.columns[name])
            self._add_decimals(cells.as_text(chunk.columns[name].filter(np.isfinite(values))))
        long = np.flatnonzero(np.isfinite(values) & (np.abs(values) >= _LONG))
        if len(long := long[: _SAMPLED_LONG - len(self.long)]):
            self.long += cells.as_text(chunk.columns[name].take(long)).to_pylist()

    def _add_decimals(self, text: Any) -> None:
        self.has_padded_decimals |= cells.any_is(text, cells.PADDED_DECIMAL)
        if len(self.decimals) < 2:
            point = pc.find_substring(text, ".").to_numpy()
            digits = np.where(point < 0, 0, pc.binary_length(text).to_numpy() - point - 1)
            self.decimals.update(np.unique(digits).tolist())

    def _has_long_codes(self) -> bool:
        digits = {cell for cell in self.long if cell.removeprefix("-").isdecimal()}
        return len(set(map(float, digits))) < len(digits)

    def _has_dates(self, order: str | None) -> bool:
        """Whether the column holds dates, perhaps with cells that are to be refused among them."""
        found, filled = int(self.dates.by_order.max()), self.numbers + self.words
        if self.dates.is_ruled_out or found < max(_LEAST_DATES_AMONG_WORDS * filled, 1):
            return False
        with_digits = self.words - self.word_counts.placeholders
        # Bare digits, as in 20210403, count only if every number is a date.
        if found < (_LEAST_DATES * with_digits if with_digits >= found / 2 else self.numbers):
            return False
        if self.dates.ambiguous and not (order or self.dates.order):
            raise unknown_order(self.dates.ambiguous)
        return True

    def _refuse_units(self, integers: bool) -> None:
        words = self.word_counts
        integers = integers and not any(
            "." in cell or "," in cell for cell in words.distinct_amounts
        )
        distinct = len(self.values) + len(words.distinct_amounts)
        if is_varied(distinct, self.numbers + words.amounts, integers):
            raise DataError(
                f"{words.first_amount} is an amount with a unit or a sign that cannot be read.\n"
                f"Write the column as plain numbers in one unit, such as -12.5. {OR_DISCRETE}"
            )

    def type(self, is_target: bool, skips: bool, order: str | None) -> str:
        if not is_target and self._has_dates(order):
            return "date"
        has_few = len(self.values) <= MOST_CATEGORIES
        integers = all(value.is_integer() for value in self.values)
        varied = is_varied(len(self.values), self.numbers, integers)
        # Amounts that are padded to a fixed width all have the same number of decimals.
        if self.has_padded_decimals and (len(self.decimals) > 1 or not varied):
            return "discrete"
        if integers and (self.codes or self._has_long_codes()):
            return "discrete"
        are_classes = is_target and integers and has_few
        if self.first_word is None:
            return "discrete" if are_classes else "numeric"
        if "decimal mark" in str(self.first_word) and not are_classes:
            raise self.first_word
        # A few words among numbers are more likely an error than a sign of categories.
        if not are_classes and self.numbers >= self.words * (20 if has_few and integers else 4):
            if skips:
                return "numeric"
            raise DataError(f"{self.first_word} {OR_SKIP}")
        words = self.word_counts
        if words.has_units(self.numbers, self.words):
            self._refuse_units(integers)
        is_numeric = varied and (
            words.has_few_words or (not integers and self.numbers > self.words)
        )
        if not are_classes and self.numbers and (is_numeric or words.are_failed_sums):
            raise self.first_word
        return "discrete"
