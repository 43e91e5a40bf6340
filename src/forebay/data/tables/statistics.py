"""Collect the statistics of one column, chunk by chunk, and choose its features from them."""

import difflib
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay._system.terminal import some, warn
from forebay.data.class_names import Spellings
from forebay.data.tables import cells, dates
from forebay.data.tables.categories import category_key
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
        self._has_codes, self._groups = False, list[list[str]]()

    def add(self, chunk: Chunk, name: str) -> None:
        names, codes = read_labels(chunk, name, self._label_map)
        for entry, rows in zip(names, np.bincount(codes).tolist(), strict=True):
            has_room = len(self.counts) < _MOST_DISTINCT and self._letters < _MOST_LETTERS
            if entry in self.counts or has_room:
                self._letters += 0 if entry in self.counts else len(entry)
                self.counts[entry] += rows
            else:
                self._has_more = True

    def settle(self) -> None:
        """Group the spellings of each value. Groups and spellings are ordered commonest first."""
        # Among codes such as 038.9, the cells 250.0 and 250.00 are two values.
        self._has_codes = any(re.match(cells.PADDED_DECIMAL, entry) for entry in self.counts)
        counts, groups = Counter[str](), dict[str, list[str]]()
        for entry, rows in self.counts.items():
            counts[entry if self._has_codes else cells.name_of(entry)] += rows
        for entry in sorted(filter(None, counts), key=lambda entry: (-counts[entry], entry)):
            groups.setdefault(category_key(entry), []).append(entry)
        self.counts, self._groups = counts, list(groups.values())

    def _classes(self, name: str) -> list[list[str]]:
        """The spellings of each class. Only a number has several, and the plainest is first."""
        classes: dict[str, list[str]] = {}
        no_labels = cells.no_labels(self._label_map)
        for entry in itertools.chain(*self._groups):
            if entry not in no_labels:
                plain = entry if self._has_codes else cells.plain_number(entry)
                classes.setdefault(plain, []).append(entry)
        self._check_typos(name, {plain: group[0] for plain, group in classes.items()})
        return [sorted(group, key=lambda entry: (len(entry), entry)) for group in classes.values()]

    def _check_lone_classes(self, name: str, classes: list[list[str]]) -> None:
        """Refuse a class of one row that is a common class mistyped or cut short."""
        lone = [group[0] for group in classes if self._rows(group) == 1]
        lone = [label for label in lone if self._label_map.get(label) != label]
        if not lone or self.counts.total() <= 500 * len(classes):
            return
        common = [group[0] for group in classes if self._rows(group) > 1]
        for label in (label for label in lone if not re.search(r"\d", label)):
            longer = [other for other in common if other.startswith(label)]
            for usual in longer or difflib.get_close_matches(label, common, 1, 0.8):
                raise DataError(
                    f"Just one row has the {name} {label!r}, which may be a slip for {usual!r}.\n"
                    f"Fix the cell. If it is a class, pass --label-map "
                    f"{shlex.quote(f'{label}={label}')} (label_map= in Python)."
                )
        warn(
            f"Just one row has the {name} {some(list(map(repr, lone)))}, which is kept as a class."
        )

    def _check_typos(self, name: str, classes: dict[str, str]) -> None:
        """Refuse two spellings of one class, unless the label map maps one to itself."""
        spellings = Spellings()
        for plain, label in classes.items():
            if self._label_map.get(label) == label:
                continue
            if (first := spellings.add(plain)) != plain:
                raise DataError(
                    f"The target {name} has both {classes[first]!r} and {label!r}.\n"
                    "Spell each class one way, or join them with a label map. To keep both, pass "
                    f"--label-map {f'{label}={label}'!r} (label_map= in Python)."
                )

    def metadata(self, name: str, is_target: bool, is_embedded: bool) -> dict[str, Any]:
        groups = self._groups
        if is_embedded:  # Rare values are left out, so they train the entry for unknown values.
            return {"entries": [group[0] for group in self._repeated()]}
        if is_target:
            if self._has_more:
                raise DataError(f"The target {name} has over {_MOST_DISTINCT:,} different values.")
            groups = self._classes(name)
            self._check_lone_classes(name, groups)
        entries = [group[0] for group in groups[: None if is_target else MOST_ONE_HOT]]
        return {"entries": sorted(entries, key=_natural)}

    def _rows(self, spellings: list[str]) -> int:
        return sum(self.counts[spelling] for spelling in spellings)

    def _repeated(self) -> list[list[str]]:
        return [group for group in self._groups if self._rows(group) >= _LEAST_EMBEDDED_ROWS]

    def is_unique(self) -> bool:
        """Whether most values occur only once, as names and free text do."""
        return len(self._groups) > max(20, (self.counts.total() - self.counts[""]) / 2)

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
        distinct = len(self._groups)
        if distinct + bool(self.counts[""]) <= 1:
            return []
        if self._has_more and not self.is_unique():
            return [Feature("tokens", name, [1, _MOST_BUCKETS]), *self._tokens(name)]
        if self.is_unique() or distinct > _MOST_ONE_HOT:
            rows = self.counts.total() - self.counts[""]
            repeats = sum(map(self._rows, self._repeated())) > rows / 10
            return ([Feature("embedding", name)] if repeats else []) + self._tokens(name)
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
        self._add(days)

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
