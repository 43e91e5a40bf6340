"""Decide what the user has not: the columns' types, vocabularies and ranges, and the features.

All rows are read, in memory that does not grow with them, and nothing depends on the chunks' size.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay._system.terminal import Progress, count, some, warn
from forebay.data.tables import cells
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.encoder import checked_numbers, not_a_number, read_labels
from forebay.data.tables.heading import column_key
from forebay.data.tables.schema import (
    Feature,
    Features,
    Given,
    TableSpec,
    check_columns,
    check_spec,
)
from forebay.data.tables.table import Table
from forebay.errors import DataError, UsageError

_MOST_DISTINCT = 20_000
_MOST_ENTRIES = 500
_MOST_WHOLE_CLASSES = 30
# From here on, float64 cannot tell one whole number from the next.
_LONG, _SAMPLED_LONG = 2**53, 2000
# A hundred times the precision of float32.
_LEAST_SPREAD = 1e-5
_SAMPLED_VALUES, _SAMPLED_ROWS = 1 << 18, 1 << 15
_ROWS_A_PIECE, _QUANTILE_PIECES, _MOST_PIECES, _WIDTH = 200, 16, 128, 2048
_KEY = re.compile(r"id|key|index|row( ?(id|number))?|unnamed: 0|.* id|.*[a-z]Id")


def infer(
    table: Table, given: Given, target: str | None, label_map: Mapping[str, str]
) -> TableSpec:
    if given.features is None and target is None:
        raise UsageError("Name the column to predict, with target= or in a features file.")
    if given.features:
        known = [*(feature.column for feature in given.features.inputs), given.features.target]
    else:
        known = [str(target)]
    names, index = (list(given.schema), []) if given.schema else table.names(known)
    column = _find_target(table, names, target) if target else known[-1]
    if given.features and given.features.target != column:
        raise UsageError(f"The target is {given.features.target} in the features, not {target}.")
    rows = _Labelled(table, names, column, label_map, given.metadata.get(column, {}))
    schema = given.schema or _types(rows, names, column, given.features)
    wanted = names
    if given.features:
        check_columns(schema, given.features)
        needy = (f.column for f in given.features.inputs if f.type in ("one-hot", "scale"))
        wanted = list(dict.fromkeys([*needy, column]))
    wanted = [n for n in wanted if not (given.features and _is_told(given, schema, n, column))]
    survey = _survey(rows, schema, wanted, column, label_map)
    metadata = {
        name: facts.metadata(name, name == column) | given.metadata.get(name, {})
        for name, facts in survey.items()
    }
    metadata = given.metadata | metadata
    features = given.features or _features(survey, column, index, rows.left_out)
    if not features.inputs:
        raise DataError(f"{table.name} has no column to learn from, besides {column}.")
    used = {column, *(feature.column for feature in features.inputs)}
    spec = TableSpec(schema, {name: metadata[name] for name in metadata if name in used}, features)
    if len(spec.classes) < 2 and "entries" in spec.metadata[column]:
        raise DataError(f"The target {column} needs two classes, and has {spec.classes}.")
    return check_spec(spec)


def _is_told(given: Given, schema: dict[str, str], name: str, target: str) -> bool:
    facts = given.metadata.get(name, {})
    if schema[name] == "discrete" or (name == target and "entries" in facts):
        return "entries" in facts
    return facts.keys() >= ({"mean", "std"} if name == target else {"min", "max"})


def _find_target(table: Table, names: list[str], target: str) -> str:
    for found in (
        [name for name in names if name == target],
        [name for name in names if column_key(name) == column_key(target)],
        names[int(target) - 1 : int(target)] if target.isdecimal() else [],
    ):
        if len(found) == 1:
            return found[0]
    if len(names) == 1:
        raise DataError(f"{table.name} has one column. Separate its cells by , ; | or tabs.")
    raise UsageError(
        f"{table.name} has no column {target!r}. It has {some(names, shown=20)}.\n"
        f"Give one of these, or a number from 1 to {len(names)}."
    )


@dataclass
class _Labelled:
    """The rows that have a label. The others are left out, and so shape nothing."""

    table: Table
    names: list[str]
    target: str
    label_map: Mapping[str, str]
    told: dict[str, Any]
    left_out: int = 0

    def chunks(self, wanted: list[str], *, numeric: bool = False) -> Iterator[Chunk]:
        no_label = cells.NO_LABEL.difference(self.told.get("entries", ()))
        rows = self.left_out = 0
        for chunk in self.table.chunks(self.names, list(dict.fromkeys([*wanted, self.target]))):
            if numeric:
                kept = ~np.isnan(chunk.numbers(self.target))
            else:
                kept = cells.is_none_of(chunk.columns[self.target], no_label, self.label_map)
            rows, self.left_out = rows + len(chunk), self.left_out + int((~kept).sum())
            if kept.any():
                yield chunk.only(kept)
        if rows == self.left_out:
            raise DataError(f"{self.table.name} has no row with a {self.target}.")


@dataclass
class _Tally:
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


def _types(rows: _Labelled, names: list[str], target: str, used: Features | None) -> dict[str, str]:
    told: dict[str, str] = {}
    if used:
        told = {name: "discrete" for name in names if name != target}
        told |= {f.column: "numeric" for f in used.inputs if f.type != "one-hot"}
    tallies = {name: _Tally() for name in names if name not in told}
    with Progress("Reading types", None, "rows") as progress:
        for chunk in rows.chunks(list(tallies)):
            for name, tally in tallies.items():
                tally.add(chunk, name)
            progress.advance(len(chunk))
    return {name: told.get(name) or tallies[name].type(name == target) for name in names}


class _Names:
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
        seen: dict[str, str] = {}
        for plain, (other, *_) in classes.items():
            if (usual := seen.setdefault(cells.likeness(plain), other)) != other:
                raise DataError(
                    f"The target {name} has both {usual!r} and {other!r}.\n"
                    "Spell each class one way, or join them with a label map."
                )
        return [sorted(group, key=lambda entry: (len(entry), entry)) for group in classes.values()]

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


class _Numbers:
    """The range of all values, and a sample of them: those of the rows with the lowest draws."""

    def __init__(self, size: int) -> None:
        self._size, self._least, self._most = size, np.inf, -np.inf
        self._values, self._draws = np.empty(0), np.empty(0, np.uint32)
        self._pending: list[tuple[Array, Array]] = []
        self._rows, self._missing, self._rising = 0, False, True

    def add(self, chunk: Chunk, name: str) -> None:
        values = checked_numbers(chunk, name)
        draws = (derive(0, self._rows + np.arange(len(values))) >> np.uint64(32)).astype(np.uint32)
        there = ~np.isnan(values)
        self._rows, self._missing = self._rows + len(values), self._missing or not there.all()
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
            and self._rows + left_out > 20
            and 0 <= self._most - self._least - (self._rows - 1) <= left_out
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


def _survey(
    rows: _Labelled,
    schema: dict[str, str],
    wanted: list[str],
    target: str,
    label_map: Mapping[str, str],
) -> dict[str, _Names | _Numbers]:
    numeric = sum(schema[name] == "numeric" for name in wanted)
    size = min(max(_SAMPLED_VALUES // max(numeric, 1), 256), _SAMPLED_ROWS)
    survey: dict[str, _Names | _Numbers] = {
        name: _Numbers(size)
        if schema[name] == "numeric"
        else _Names(label_map if name == target else {})
        for name in wanted
    }
    with Progress("Reading values", None, "rows") as progress:
        for chunk in rows.chunks(wanted, numeric=schema[target] == "numeric") if wanted else ():
            for name, facts in survey.items():
                facts.add(chunk, name)
            progress.advance(len(chunk))
    for facts in survey.values():
        if isinstance(facts, _Numbers):
            facts.settle()
    return survey


def _features(
    survey: dict[str, _Names | _Numbers], target: str, index: list[str], left_out: int
) -> Features:
    numeric = [facts for facts in survey.values() if isinstance(facts, _Numbers)]
    rows = max((facts._rows for facts in numeric), default=0)
    pieces = max(min(rows // _ROWS_A_PIECE, _WIDTH // max(len(numeric), 1), _MOST_PIECES), 1)
    inputs, keys, indices = [], [], []
    for name, facts in survey.items():
        if name == target:
            continue
        named_so = _KEY.fullmatch(column_key(name)) or _KEY.fullmatch(name)
        if (named_so and facts.is_unique()) or (
            isinstance(facts, _Numbers) and facts.counts_rows(left_out)
        ):
            keys.append(name)
        elif name in index and facts.features(name, pieces):
            indices.append(name)
        else:
            inputs += facts.features(name, pieces)
    return Features(inputs, target, next(iter(keys + indices), None))


def describe(spec: TableSpec) -> list[str]:
    """A line for each column, on what is made of it."""
    uses: dict[str, list[str]] = {name: [] for name in spec.schema}
    for feature in spec.features.inputs:
        uses[feature.column].append(f"{feature.type}, {spec.width(feature)} wide")
    classes = spec.classes
    uses[spec.features.target] = [
        f"the target, with {count(len(classes), 'class', 'classes')}: {some(classes, shown=6)}"
        if classes
        else "the target, for regression"
    ]
    if spec.features.key:
        uses[spec.features.key].append("the key of each prediction")
    room = min(max(map(len, uses)), 32)
    return [
        f"{name:<{room}}  {spec.schema[name]:<8}  "
        + ("; ".join(use) or "left out: it is empty, constant, an index or different in most rows")
        for name, use in uses.items()
    ]
