"""Infer what the user has not given: column types, vocabularies, ranges and features.

All rows are read, in memory that does not grow with them, and nothing depends on the chunks' size.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._system.terminal import Progress, count, some
from forebay.data.tables import cells
from forebay.data.tables.categories import is_yes_or_no
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.column_types import TypeCounts
from forebay.data.tables.encoder import checked_numbers, read_days
from forebay.data.tables.heading import column_key
from forebay.data.tables.schema import (
    NEEDS,
    OF_DATES,
    OF_NAMES,
    Features,
    Given,
    TableSpec,
    check_columns,
    check_spec,
)
from forebay.data.tables.statistics import DateStatistics, NameStatistics, NumberStatistics
from forebay.data.tables.table import Table
from forebay.errors import DataError, UsageError

_SAMPLED_VALUES, _SAMPLED_ROWS = 1 << 18, 1 << 15
_ROWS_A_PIECE, _MOST_PIECES, _WIDTH = 200, 128, 2048
_KEY = re.compile(r"id|key|index|row( ?(id|number))?|unnamed: 0|.* id|.*[a-z]Id")
# These mean no label in most tables, and are the name of a class in some.
_DOUBTFUL_LABELS, _LEAST_CLASS_SHARE = ("NA", "nan", "null", "NULL"), 0.1

Statistics = NameStatistics | NumberStatistics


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
    rows = _LabelledRows(table, names, column, label_map, given.metadata.get(column, {}))
    schema, orders = _types(rows, names, column, given)
    wanted = names
    if given.features:
        check_columns(schema, given.features)
        need_metadata = (f.column for f in given.features.inputs if f.type in NEEDS)
        wanted = list(dict.fromkeys([*need_metadata, column]))
        wanted = [name for name in wanted if not _is_given(given, schema, name, column)]
    survey = _survey(rows, schema, wanted, orders, label_map)
    left_out = rows.left_out + len(table.skipped.found)
    features = given.features or _features(survey, column, index, left_out)
    embedded = {feature.column for feature in features.inputs if feature.type == "embedding"}
    worded = {feature.column for feature in features.inputs if feature.type == "tokens"}
    worded -= {feature.column for feature in features.inputs if feature.type in NEEDS}
    metadata = {
        name: facts.metadata(name, name == column, name in embedded) | given.metadata.get(name, {})
        for name, facts in survey.items()
        if name not in worded
    }
    metadata = given.metadata | metadata
    for name, order in orders.items():
        metadata[name] = metadata.get(name, {}) | {"order": order}
    if not features.inputs:
        raise DataError(f"{table.name} has no column to learn from, besides {column}.")
    used = {column, *(feature.column for feature in features.inputs)}
    spec = TableSpec(schema, {name: metadata[name] for name in metadata if name in used}, features)
    if "entries" not in rows.target_metadata:
        rows.check_left_out(spec.classes)
    if len(spec.classes) < 2 and "entries" in spec.metadata[column]:
        raise DataError(f"The target {column} needs two classes, and has {spec.classes}.")
    return check_spec(spec)


def _is_given(given: Given, schema: dict[str, str], name: str, target: str) -> bool:
    facts = given.metadata.get(name, {})
    if schema[name] == "discrete" or (name == target and "entries" in facts):
        return "entries" in facts
    return facts.keys() >= ({"mean", "std"} if name == target else {"min", "max"})


def _find_target(table: Table, names: list[str], target: str) -> str:
    for matches in (
        [name for name in names if name == target],
        [name for name in names if column_key(name) == column_key(target)],
        names[int(target) - 1 : int(target)] if target.isdecimal() else [],
    ):
        if len(matches) == 1:
            return matches[0]
    if len(names) == 1:
        raise DataError(f"{table.name} has one column. Separate its cells by , ; | or tabs.")
    raise UsageError(
        f"{table.name} has no column {target!r}. It has {some(names, shown=20)}.\n"
        f"Give one of these, or a number from 1 to {len(names)}."
    )


@dataclass
class _LabelledRows:
    """The rows of a table that have a label. Unlabelled rows do not affect inference."""

    table: Table
    names: list[str]
    target: str
    label_map: Mapping[str, str]
    target_metadata: dict[str, Any]
    left_out: int = 0
    total: int = 0
    doubtful: Counter[str] = field(default_factory=Counter)
    """The number of rows that were left out for each label that could be a class."""
    first_doubtful: dict[str, str] = field(default_factory=dict)

    def chunks(self, wanted: list[str], *, numeric: bool = False) -> Iterator[Chunk]:
        no_label = cells.no_labels(self.label_map) - set(self.target_metadata.get("entries", ()))
        self.total, self.left_out, self.doubtful = 0, 0, Counter()
        for chunk in self.table.chunks(self.names, list(dict.fromkeys([*wanted, self.target]))):
            if numeric:
                kept = ~np.isnan(chunk.numbers(self.target))
            else:
                kept = cells.is_none_of(chunk.columns[self.target], no_label, self.label_map)
                self._count_doubtful(chunk.only(~kept))
            self.total += len(chunk)
            self.left_out += int((~kept).sum())
            if kept.any():
                yield chunk.only(kept)
        if self.total == self.left_out:
            raise DataError(f"{self.table.name} has no row with a {self.target}.")

    def _count_doubtful(self, chunk: Chunk) -> None:
        labels, codes = cells.as_names(chunk.columns[self.target])
        for at, label in enumerate(labels):
            if label in _DOUBTFUL_LABELS and label not in self.label_map:
                rows = np.flatnonzero(codes == at)
                self.doubtful[label] += len(rows)
                self.first_doubtful.setdefault(label, chunk.cell(self.target, int(rows[0])))

    def check_left_out(self, classes: list[str]) -> None:
        """Refuse a label such as NA where it is common, or where the classes are such codes."""
        if is_yes_or_no(classes) or not any(map(str.isalpha, "".join(classes))):
            return
        has_codes = any(re.fullmatch("[A-Z]{2,5}", name) for name in classes)
        for label, rows in self.doubtful.items():
            if (label == "NA" and has_codes) or rows >= max(_LEAST_CLASS_SHARE * self.total, 2):
                raise DataError(
                    f"{self.first_doubtful[label]} may be a class or mean no label, and is in "
                    f"{count(rows, 'row')}.\nPass --label-map {label}={label} to keep it as a "
                    f"class, or --label-map {label}= to leave the rows out (label_map= in Python)."
                )


def _types(
    rows: _LabelledRows, names: list[str], target: str, given: Given
) -> tuple[dict[str, str], dict[str, str]]:
    """Each column's type, and the order of day and month where that matters."""
    declared = dict(given.schema or {})
    if given.features and not declared:
        inputs = given.features.inputs
        declared = {name: "discrete" for name in names if name != target}
        declared |= {f.column: "numeric" for f in inputs if f.type not in OF_NAMES}
        declared |= {f.column: "date" for f in inputs if f.type in OF_DATES}
    orders = {name: facts["order"] for name, facts in given.metadata.items() if "order" in facts}
    unsure = [n for n in names if n not in declared or (declared[n] == "date" and n not in orders)]
    counts = {name: TypeCounts() for name in unsure}
    with Progress("Reading types", None, "rows", shown=bool(counts)) as progress:
        for chunk in rows.chunks(unsure) if counts else ():
            for name, counter in counts.items():
                counter.add(chunk, name)
            progress.advance(len(chunk))
    skips = rows.table.skipped.is_allowed
    schema = {
        name: declared.get(name) or counts[name].type(name == target, skips, orders.get(name))
        for name in names
    }
    seen = {n: order for n in unsure if schema[n] == "date" and (order := counts[n].dates.order)}
    return schema, seen | orders


def _check_cells(numeric: list[str], dated: dict[str, str | None], chunk: Chunk) -> None:
    for name in numeric:
        checked_numbers(chunk, name)
    for name, order in dated.items():
        read_days(chunk, name, order)


def _survey(
    rows: _LabelledRows,
    schema: dict[str, str],
    wanted: list[str],
    orders: dict[str, str],
    label_map: Mapping[str, str],
) -> dict[str, Statistics]:
    numeric, target = [name for name in wanted if schema[name] == "numeric"], rows.target
    size = min(max(_SAMPLED_VALUES // max(len(numeric), 1), 256), _SAMPLED_ROWS)

    def statistics(name: str) -> Statistics:
        if schema[name] == "discrete":
            return NameStatistics(label_map if name == target else {})
        is_date = schema[name] == "date"
        return DateStatistics(size, orders.get(name)) if is_date else NumberStatistics(size)

    survey, skipped = {name: statistics(name) for name in wanted}, rows.table.skipped
    dated = {name: orders.get(name) for name in wanted if schema[name] == "date"}
    check = functools.partial(_check_cells, numeric, dated)
    with Progress("Reading values", None, "rows") as progress:
        for chunk in rows.chunks(wanted, numeric=schema[target] == "numeric") if wanted else ():
            if skipped.is_allowed:  # A skipped row must not affect the statistics.
                if not (sifted := skipped.sift(chunk, check)):
                    continue
                chunk, _ = sifted
            for name, facts in survey.items():
                facts.add(chunk, name)
            progress.advance(len(chunk))
    for facts in survey.values():
        facts.settle()
    return survey


def _features(
    survey: dict[str, Statistics], target: str, index: list[str], left_out: int
) -> Features:
    numeric = [facts for facts in survey.values() if isinstance(facts, NumberStatistics)]
    rows = max((facts.rows for facts in numeric), default=0)
    pieces = max(min(rows // _ROWS_A_PIECE, _WIDTH // max(len(numeric), 1), _MOST_PIECES), 1)
    inputs, keys, indices = [], [], []
    for name, facts in survey.items():
        if name == target:
            continue
        has_key_name = _KEY.fullmatch(column_key(name)) or _KEY.fullmatch(name)
        is_row_number = isinstance(facts, NumberStatistics) and facts.counts_rows(left_out)
        if (has_key_name and facts.is_unique()) or is_row_number:
            keys.append(name)
        elif name in index and facts.features(name, pieces):
            indices.append(name)
        else:
            inputs += facts.features(name, pieces)
    return Features(inputs, target, next(iter(keys + indices), None))


def describe(spec: TableSpec) -> list[str]:
    """Return a line for each column that says how it is used."""
    uses: dict[str, list[str]] = {name: [] for name in spec.schema}
    for feature in spec.features.inputs:
        if feature.type == "cycle":
            use = f"cycle of a {feature.period}"
        elif feature.type == "calendar":
            use = "calendar"
        elif rows := spec.embedded(feature):
            use = f"{feature.type}, {rows - 1:,} {'buckets' if feature.numbers else 'entries'}"
        else:
            use = f"{feature.type}, {spec.width(feature)} wide"
        uses[feature.column].append(use)
    classes = spec.classes
    uses[spec.features.target] = [
        f"the target, with {count(len(classes), 'class', 'classes')}: {some(classes, shown=6)}"
        if classes
        else "the target, for regression"
    ]
    if spec.features.key:
        uses[spec.features.key].append("the key of each prediction")
    room = min(max(map(len, uses)), 32)
    unused = "left out: it is empty, constant, an index or a code that differs in most rows"
    return [
        f"{name:<{room}}  {spec.schema[name]:<8}  {'; '.join(use) or unused}"
        for name, use in uses.items()
    ]
