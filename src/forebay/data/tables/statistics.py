"""Collect the statistics of one column, chunk by chunk, and choose its features from them."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay._system.terminal import some, warn
from forebay.data.class_names import Spellings, class_key, without_case
from forebay.data.tables import cells, dates
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.encoder import checked_numbers, read_days, read_labels
from forebay.data.tables.schema import MOST_ONE_HOT, Feature
from forebay.data.tables.words import words_of
from forebay.errors import DataError

_MOST_DISTINCT, _MOST_LETTERS = 20_000, 4_000_000
_MOST_ONE_HOT, _LEAST_EMBEDDED_ROWS = 100, 3
_MOST_TOKENS, _LEAST_WORD_ROWS = 32, 5
_FEWEST_BUCKETS, _MOST_BUCKETS = 1 << 8, 1 << 16
# A hundred times the precision of float32.
_LEAST_SPREAD = 1e-5
# With fewer rows, a network would learn each day's noise.
_CALENDAR_DAYS, _CALENDAR_ROWS = 3 * 365, 10 * 365


class NameStatistics:
    """Counts the rows of each value of a discrete column, up to a limit on distinct values."""

    def __init__(self, label_map: Mapping[str, str]) -> None:
        self.counts: Counter[str] = Counter()
        self._label_map, self._has_more, self._letters = label_map, False, 0

    def add(self, chunk: Chunk, name: str) -> None:
        names, codes = read_labels(chunk, name, self._label_map)
        for entry, rows in zip(names, np.bincount(codes).tolist(), strict=True):
            has_room = len(self.counts) < _MOST_DISTINCT and self._letters < _MOST_LETTERS
            if entry in self.counts or has_room:
                self._letters += 0 if entry in self.counts else len(entry)
                self.counts[entry] += rows
            else:
                self._has_more = True

    def _spellings(self) -> list[list[str]]:
        """Group the spellings of each value. Groups and spellings are ordered commonest first."""
        counts, groups = self.counts, dict[str, list[str]]()
        for entry in sorted(filter(None, counts), key=lambda entry: (-counts[entry], entry)):
            groups.setdefault(without_case(entry), []).append(entry)
        return list(groups.values())

    def _classes(self, name: str) -> list[list[str]]:
        """The spellings of each class. Only a number has several, and the plainest is first."""
        classes: dict[str, list[str]] = {}
        for entry in itertools.chain(*self._spellings()):
            if entry not in cells.NO_LABEL:
                classes.setdefault(cells.plain_number(entry), []).append(entry)
        self._check_typos(name, {plain: group[0] for plain, group in classes.items()})
        return [sorted(group, key=lambda entry: (len(entry), entry)) for group in classes.values()]

    def _check_typos(self, name: str, classes: dict[str, str]) -> None:
        """Refuse two spellings of one class, unless the label map maps one to itself."""
        spellings = Spellings()
        for plain, label in classes.items():
            if self._label_map.get(label) == label:
                continue
            if (first := spellings.add(plain, f"The target {name}")) != plain:
                raise DataError(
                    f"The target {name} has both {classes[first]!r} and {label!r}.\n"
                    "Spell each class one way, or join them with a label map. To keep both, pass "
                    f"--label-map {f'{label}={label}'!r} (label_map= in Python)."
                )

    def metadata(self, name: str, is_target: bool, is_embedded: bool) -> dict[str, Any]:
        groups = self._spellings()
        if is_embedded:  # Rare values are left out, so they train the entry for unknown values.
            return {"entries": [group[0] for group in self._repeated()]}
        if is_target:
            if self._has_more:
                raise DataError(f"The target {name} has over {_MOST_DISTINCT:,} different values.")
            groups = self._classes(name)
            lone = [repr(group[0]) for group in groups if self._rows(group) == 1]
            if lone and self.counts.total() > 500 * len(groups):
                warn(f"Just one row has the {name} {some(lone)}. Is it mistyped, or cut short?")
        entries = [group[0] for group in groups[: None if is_target else MOST_ONE_HOT]]
        return {"entries": sorted(entries, key=_natural)}

    def _rows(self, spellings: list[str]) -> int:
        return sum(self.counts[spelling] for spelling in spellings)

    def _repeated(self) -> list[list[str]]:
        return [group for group in self._spellings() if self._rows(group) >= _LEAST_EMBEDDED_ROWS]

    def is_unique(self) -> bool:
        """Whether most values occur only once, as names and free text do."""
        return len(self._spellings()) > max(20, (self.counts.total() - self.counts[""]) / 2)

    def _tokens(self, name: str) -> list[Feature]:
        """Return a tokens feature if words recur across values, as in text and not in codes."""
        texts = [words_of(entry) for entry in self.counts if entry]
        word_counts = Counter(itertools.chain(*texts))
        shared = [
            values
            for word, values in word_counts.items()
            if _LEAST_WORD_ROWS <= values < len(texts) and word.isalpha()
        ]
        count = min(int(np.quantile([1, *map(len, texts)], 0.95, method="higher")), _MOST_TOKENS)
        if count < 2 or sum(shared) < word_counts.total() / 10:
            return []
        buckets = min(max(1 << (2 * len(word_counts)).bit_length(), _FEWEST_BUCKETS), _MOST_BUCKETS)
        return [Feature("tokens", name, [count, buckets])]

    def features(self, name: str, pieces: int) -> list[Feature]:
        distinct = len(self._spellings())
        if distinct + bool(self.counts[""]) <= 1:
            return []
        if self._has_more and not self.is_unique():
            return [Feature("tokens", name, [1, _MOST_BUCKETS]), *self._tokens(name)]
        if self.is_unique() or distinct > _MOST_ONE_HOT:
            rows = self.counts.total() - self.counts[""]
            repeats = sum(map(self._rows, self._repeated())) > rows / 10
            return ([Feature("embedding", name)] if repeats else []) + self._tokens(name)
        seen: dict[str, str] = {}
        for entry, *_ in self._spellings()[:MOST_ONE_HOT]:
            if (usual := seen.setdefault(class_key(entry), entry)) != entry:
                warn(f"{name} has both {usual!r} and {entry!r}. If they are one, spell it one way.")
                break
        return [Feature("one-hot", name)]


def _natural(entry: str) -> tuple[bool, int, str]:
    is_integer = bool(re.fullmatch(r"-?\d{1,18}", entry))
    return not is_integer, int(entry) if is_integer else 0, entry.casefold()


class NumberStatistics:
    """The range of a numeric column, and a random sample: the rows with the lowest draws."""

    _most_quantiles = 48

    def __init__(self, size: int) -> None:
        self._size, self._least, self._most = size, np.inf, -np.inf
        self._values, self._draws = np.empty(0), np.empty(0, np.uint32)
        self._pending: list[tuple[Array, Array]] = []
        self.rows, self._missing, self._rising = 0, False, True

    def add(self, chunk: Chunk, name: str) -> None:
        self._add(checked_numbers(chunk, name))

    def _add(self, values: Array) -> None:
        draws = (derive(0, self.rows + np.arange(len(values))) >> np.uint64(32)).astype(np.uint32)
        kept = ~np.isnan(values)
        self.rows, self._missing = self.rows + len(values), self._missing or not kept.all()
        self._rising &= bool((np.diff(values, prepend=self._most) > 0).all())
        self._least = values[kept].min(initial=self._least)
        self._most = values[kept].max(initial=self._most)
        if len(self._draws) == self._size:
            kept &= draws < self._draws[-1]
        self._pending.append((values[kept], draws[kept]))
        if len(self._pending) > 32 or sum(len(part) for part, _ in self._pending) > self._size // 4:
            self.settle()

    def settle(self) -> None:
        values, draws = map(
            np.concatenate, zip((self._values, self._draws), *self._pending, strict=True)
        )
        lowest = np.argsort(draws, kind="stable")[: self._size]
        self._values, self._draws, self._pending = values[lowest], draws[lowest], []

    def metadata(self, name: str, is_target: bool, is_embedded: bool) -> dict[str, Any]:
        if not len(self._values):
            return {"min": 0.0, "max": 0.0}
        facts = self._least, self._most, self._values.mean(), self._values.std()
        if is_target and 0 < facts[3] < abs(facts[2]) * _LEAST_SPREAD:
            raise DataError(
                f"The target {name} varies by about {facts[3]:.3g} around {facts[2]:.10g}, which "
                "float32 is too coarse for.\nSubtract a constant from it."
            )
        return dict(zip(("min", "max", "mean", "std"), map(float, facts), strict=True))

    def is_unique(self) -> bool:
        return self._rising or len(np.unique(self._values)) == len(self._values)

    def counts_rows(self, left_out: int) -> bool:
        return (
            self._rising
            and 0 <= self._least <= 1 + left_out
            and self.rows + left_out > 20
            and 0 <= self._most - self._least - (self.rows - 1) <= left_out
            and bool((self._values % 1 == 0).all())
        )

    def features(self, name: str, pieces: int) -> list[Feature]:
        indicator = [Feature("missing", name)] if self._missing and len(self._values) else []
        if not self._least < self._most:
            return indicator
        inner: Array = np.unique(self._values)
        if len(inner) > pieces + 1:
            shares = np.linspace(0, 1, min(pieces, self._most_quantiles) + 1)[1:-1]
            inner = np.quantile(self._values, shares, method="lower")
        boundaries = np.unique([self._least, *inner, self._most])
        return [Feature("piecewise", name, boundaries.tolist()), *indicator]


class DateStatistics(NumberStatistics):
    """The statistics of a date column, whose values are treated as numbers of days."""

    _most_quantiles = 64

    def __init__(self, size: int, order: str | None) -> None:
        super().__init__(size)
        self._order = order

    def add(self, chunk: Chunk, name: str) -> None:
        days, self._order = read_days(chunk, name, self._order)
        self._add(np.where(np.isinf(days), np.nan, days))

    def is_unique(self) -> bool:
        return False

    def counts_rows(self, left_out: int) -> bool:
        return False

    def features(self, name: str, pieces: int) -> list[Feature]:
        """Add a cycle for each period that the dates span and take several positions in."""
        span, lengths = self._most - self._least, {"year": 300, "month": 60, "week": 7, "day": 1}
        cycles = [
            Feature("cycle", name, period=period)
            for period, length in lengths.items()
            if span >= length and len(np.unique(dates.phase(self._values, period).round(2))) > 1
        ]
        is_long = span >= _CALENDAR_DAYS and self.rows >= _CALENDAR_ROWS
        if is_long and any(cycle.period == "month" for cycle in cycles):
            cycles.append(Feature("calendar", name))
        return super().features(name, pieces) + cycles
