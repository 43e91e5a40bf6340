"""What is learned of one column as its chunks go by: its type, and its values or its range."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay._system.terminal import some, warn
from forebay.data.tables import cells
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.encoder import checked_numbers, not_a_number, read_labels
from forebay.data.tables.schema import (
    Feature,
)
from forebay.errors import DataError

_MOST_DISTINCT = 20_000
_MOST_ENTRIES = 500
_MOST_WHOLE_CLASSES = 30
# From here on, float64 cannot tell one whole number from the next.
_LONG, _SAMPLED_LONG = 2**53, 2000
# A hundred times the precision of float32.
_LEAST_SPREAD = 1e-5
_QUANTILE_PIECES = 16


@dataclass
class TypeTally:
    numbers: int = 0
    words: int = 0
    codes: bool = False
    first_word: DataError | None = None
    values: set[float] = field(default_factory=set)
    long: list[str] = field(default_factory=list)

    def add(self, chunk: Chunk, name: str) -> None:
        values = chunk.numbers(name)
        finite, words = values[np.isfinite(values)], np.isinf(values)
        self.numbers, self.words = self.numbers + len(finite), self.words + int(words.sum())
        if words.any() and not self.first_word:
            self.first_word = not_a_number(chunk, name, int(words.argmax()))
        if len(self.values) <= _MOST_WHOLE_CLASSES:
            self.values.update(np.unique(finite)[: _MOST_WHOLE_CLASSES + 1].tolist())
        if len(finite) and not self.codes:
            self.codes = cells.has_codes(chunk.columns[name])
        long = np.flatnonzero(np.isfinite(values) & (np.abs(values) >= _LONG))
        if len(long := long[: _SAMPLED_LONG - len(self.long)]):
            self.long += cells.as_text(chunk.columns[name].take(long)).to_pylist()

    def _has_long_codes(self) -> bool:
        digits = {cell for cell in self.long if cell.removeprefix("-").isdecimal()}
        return len(set(map(float, digits))) < len(digits)

    def type(self, is_target: bool) -> str:
        few = len(self.values) <= _MOST_WHOLE_CLASSES
        whole = all(value.is_integer() for value in self.values)
        if ((self.codes or self._has_long_codes()) and whole) or (is_target and few and whole):
            return "discrete"
        if self.first_word is None:
            return "numeric"
        # A few words among numbers are more likely a fault than a sign of categories.
        mostly = self.numbers >= self.words * (20 if few and whole else 4)
        if mostly or "decimal mark" in str(self.first_word):
            raise self.first_word
        return "discrete"


class NameStatistics:
    def __init__(self, label_map: Mapping[str, str]) -> None:
        self.counts: Counter[str] | None = Counter()
        self._label_map = label_map

    def add(self, chunk: Chunk, name: str) -> None:
        if self.counts is not None:
            names, places = read_labels(chunk, name, self._label_map)
            for entry, rows in zip(names, np.bincount(places).tolist(), strict=True):
                self.counts[entry] += rows
            if len(self.counts) > _MOST_DISTINCT:
                self.counts = None

    def _spellings(self) -> list[list[str]]:
        """The ways in which each value is spelled. The commonest come first, in both."""
        counts, groups = self.counts or Counter(), dict[str, list[str]]()
        for entry in sorted(filter(None, counts), key=lambda entry: (-counts[entry], entry)):
            groups.setdefault(cells.loosely(entry), []).append(entry)
        return list(groups.values())

    def _classes(self, name: str) -> list[list[str]]:
        """The spellings of each class. Only a number has several, and the plainest is first."""
        classes: dict[str, list[str]] = {}
        for entry in itertools.chain(*self._spellings()):
            if entry not in cells.NO_LABEL:
                classes.setdefault(cells.plain_number(entry), []).append(entry)
        self._check_slips(name, {plain: group[0] for plain, group in classes.items()})
        return [sorted(group, key=lambda entry: (len(entry), entry)) for group in classes.values()]

    def _check_slips(self, name: str, classes: dict[str, str]) -> None:
        """A class that the label map gives as itself is meant as it is spelled."""
        alike: dict[str, str] = {}
        near: dict[str, str] = {}
        doubt = ""
        for plain, other in classes.items():
            if self._label_map.get(other) == other:
                continue
            if (usual := alike.setdefault(cells.likeness(plain, marks=True), other)) != other:
                raise DataError(
                    f"The target {name} has both {usual!r} and {other!r}.\n"
                    "Spell each class one way, or join them with a label map. If they are two "
                    f"classes, map {other!r} to itself."
                )
            if (usual := near.setdefault(cells.likeness(plain), other)) != other:
                doubt = doubt or f"The target {name} has both {usual!r} and {other!r}"
        if doubt:
            warn(f"{doubt}, which are taken as two classes. If they are one, use a label map.")

    def metadata(self, name: str, is_target: bool) -> dict[str, Any]:
        groups = self._spellings()
        if is_target:
            if self.counts is None:
                raise DataError(f"The target {name} has over {_MOST_DISTINCT:,} different values.")
            groups = self._classes(name)
            lone = [
                repr(group[0]) for group in groups if sum(map(self.counts.__getitem__, group)) == 1
            ]
            if lone and self.counts.total() > 500 * len(groups):
                warn(f"Just one row has the {name} {some(lone)}. Is it mistyped, or cut short?")
        entries = [group[0] for group in groups[: None if is_target else _MOST_ENTRIES]]
        return {"entries": sorted(entries, key=_natural)}

    def is_unique(self) -> bool:
        """Whether most values stand just once, as names and free text do."""
        if self.counts is None:
            return True
        distinct = len(self._spellings())
        return distinct > max(20, (self.counts.total() - self.counts[""]) / 2)

    def features(self, name: str, pieces: int) -> list[Feature]:
        varies = len(self._spellings()) + bool(self.counts and self.counts[""]) > 1
        if not varies or self.is_unique():
            return []
        seen: dict[str, str] = {}
        for other, *_ in self._spellings()[:_MOST_ENTRIES]:
            if (usual := seen.setdefault(cells.likeness(other), other)) != other:
                warn(f"{name} has both {usual!r} and {other!r}. If they are one, spell it one way.")
                break
        return [Feature("one-hot", name)]


def _natural(entry: str) -> tuple[bool, int, str]:
    is_whole = bool(re.fullmatch(r"-?\d{1,18}", entry))
    return not is_whole, int(entry) if is_whole else 0, entry.casefold()


class NumberStatistics:
    """The range of all values, and a sample of them: those of the rows with the lowest draws."""

    def __init__(self, size: int) -> None:
        self._size, self._least, self._most = size, np.inf, -np.inf
        self._values, self._draws = np.empty(0), np.empty(0, np.uint32)
        self._pending: list[tuple[Array, Array]] = []
        self.rows, self._missing, self._rising = 0, False, True

    def add(self, chunk: Chunk, name: str) -> None:
        values = checked_numbers(chunk, name)
        draws = (derive(0, self.rows + np.arange(len(values))) >> np.uint64(32)).astype(np.uint32)
        there = ~np.isnan(values)
        self.rows, self._missing = self.rows + len(values), self._missing or not there.all()
        self._rising &= bool((np.diff(values, prepend=self._most) > 0).all())
        self._least = values[there].min(initial=self._least)
        self._most = values[there].max(initial=self._most)
        if len(self._draws) == self._size:
            there &= draws < self._draws[-1]
        self._pending.append((values[there], draws[there]))
        if len(self._pending) > 32 or sum(len(part) for part, _ in self._pending) > self._size // 4:
            self.settle()

    def settle(self) -> None:
        values, draws = map(
            np.concatenate, zip((self._values, self._draws), *self._pending, strict=True)
        )
        lowest = np.argsort(draws, kind="stable")[: self._size]
        self._values, self._draws, self._pending = values[lowest], draws[lowest], []

    def metadata(self, name: str, is_target: bool) -> dict[str, Any]:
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
        made = [Feature("missing", name)] if self._missing and len(self._values) else []
        if not self._least < self._most:
            return made
        inner: Array = np.unique(self._values)
        if len(inner) > pieces + 1:
            shares = np.linspace(0, 1, min(pieces, _QUANTILE_PIECES) + 1)[1:-1]
            inner = np.quantile(self._values, shares, method="lower")
        boundaries = np.unique([self._least, *inner, self._most])
        return [Feature("piecewise", name, boundaries.tolist()), *made]
