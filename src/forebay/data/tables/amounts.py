"""Tell amounts that cannot be read, such as 12.50 kg, from categories and codes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc

from forebay._system.arrays import Array
from forebay.data.tables import cells
from forebay.data.tables.chunk import Chunk

MOST_CATEGORIES = 30
"""A column with more different numbers than this holds amounts."""

_FEW_WORDS = 10
_CURRENCY = (
    r"[A-Z]{0,2}\p{Sc}|Rs\.?|Rp\.?|RM|kr\.?|Fr\.|USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|NZD|SEK|"
    "NOK|DKK|PLN|CZK|HUF|RUB|TRY|BRL|MXN|ZAR|KRW|HKD|SGD|AED|SAR|IDR|THB|PHP|MYR|NGN|KES|ILS"
)
_SIGN = r"[-+\x{2010}-\x{2015}\x{2212}]"
_AMOUNT = (
    rf"^(?:[<>=~≈≤≥±'(]+|ca\.|approx\.?|about)?\pZ?{_SIGN}?(?:{_CURRENCY})?\pZ?{_SIGN}?"
    r"\d+(?:[.,'\pZ]\d+)*"
    r"(?P<unit>\pZ?(?:(?:sq|cu|fl|per|square)\.? )?[^\d\pZ]{0,12}|\pZ?[ck]?m[23]|\pZ\pL+ ago)$"
)
# Ranks, seats, codes, file names, versions and telephone numbers also start with digits.
_NO_AMOUNT = r"^(\d+(st|nd|rd|th|[A-Za-z]|[A-Z]+)|.*\d[-._@#:]\pL.*|\+?[\d.,'\pZ]+)$"
_SURE_AMOUNT = r"^(\d+([kKMLlghms]|[KMGT]B|KG|KM|CM|USD|EUR)|\d\d?(,\d\d)+,\d{3}(\.\d+)?)$"
_FAILED_SUMS = frozenset({"inf", "-inf", "+inf", "infinity", "-infinity", "#div/0!", "#value!"})


def _keep_some(kept: set[str], values: Any) -> None:
    """Add enough values to tell whether there are many."""
    if len(kept) <= MOST_CATEGORIES:
        kept.update(pc.unique(values)[: MOST_CATEGORIES + 1].to_pylist())


def is_varied(distinct: int, rows: int, integers: bool) -> bool:
    """Whether numbers differ as amounts do. The numbers of categories repeat."""
    return distinct > MOST_CATEGORIES or (
        distinct >= (8 if integers else 3) and 2 * distinct > rows
    )


@dataclass
class WordCounts:
    """Sorts the cells that are not numbers into amounts with a unit, and other words."""

    amounts: int = 0
    first_amount: str = ""
    distinct_amounts: set[str] = field(default_factory=set)
    units: set[str] = field(default_factory=set)
    without_digits: int = 0
    plain_words: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)

    def add(self, chunk: Chunk, name: str, is_word: Array) -> None:
        rows = np.flatnonzero(is_word)
        text = cells.as_text(chunk.columns[name].take(rows))
        units = pc.struct_field(pc.extract_regex(text, _AMOUNT), "unit")
        is_code = pc.and_not(
            pc.match_substring_regex(text, _NO_AMOUNT), pc.match_substring_regex(text, _SURE_AMOUNT)
        )
        is_amount = pc.and_not(units.is_valid(), is_code)
        if len(amounts := text.filter(is_amount)):
            first = int(rows[pc.index(is_amount, True).as_py()])
            self.first_amount = self.first_amount or chunk.cell(name, first)
            self.amounts += len(amounts)
            _keep_some(self.distinct_amounts, amounts)
            _keep_some(self.units, units.filter(is_amount))
        others = pc.utf8_lower(text.filter(pc.invert(is_amount)))
        plain = others.filter(pc.invert(pc.match_substring_regex(others, r"\d")))
        self.without_digits += len(plain)
        _keep_some(self.others, others)
        _keep_some(self.plain_words, plain)

    @property
    def placeholders(self) -> int:
        """The number of cells that hold one of a few words, such as "unknown"."""
        return self.without_digits if len(self.plain_words) <= _FEW_WORDS else 0

    def has_units(self, numbers: int, words: int) -> bool:
        """Whether amounts in a few units fill the column, apart from placeholders and slips."""
        least = 0.2 if self.has_few_words else 0.9
        is_common = self.amounts + numbers >= least * (numbers + words)
        return bool(self.amounts) and len(self.units) <= _FEW_WORDS and is_common

    @property
    def has_few_words(self) -> bool:
        return max(len(self.others), len(self.units)) <= _FEW_WORDS

    @property
    def are_failed_sums(self) -> bool:
        return bool(self.others) and self.others <= _FAILED_SUMS
