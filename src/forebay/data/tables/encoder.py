"""Encode the chunks of a table as one number for each feature, and the targets."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import count, some, warn
from forebay.data.class_names import without_case
from forebay.data.tables import cells, dates, words
from forebay.data.tables.bad_rows import BadRowsError, refuse
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.label_map import unseen_labels
from forebay.data.tables.schema import OF_NAMES, ORDERS, Feature, TableSpec
from forebay.data.tables.table import Table
from forebay.data.tables.totals import Totals
from forebay.errors import DataError

_LARGEST = float(np.finfo(np.float32).max)
_SUMMED_COLUMNS = 8
_MOST_TYPOS_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Encoded:
    """The features of a chunk's rows, with either their targets or their keys."""

    x: Array
    y: Array | None
    keys: list[str] | None


def not_a_number(chunk: Chunk, name: str, row: int) -> DataError:
    if re.fullmatch(cells.AMBIGUOUS, chunk.text(name, row)):
        return DataError(
            f"{chunk.cell(name, row)} may have a decimal mark or a thousands separator.\n"
            "Save the table with commas between cells, decimal points and no thousands separators."
        )
    return DataError(
        f"{chunk.cell(name, row)} is not a number.\n"
        "Fix or empty the cell, or give a schema in which the column is discrete."
    )


def checked_numbers(chunk: Chunk, name: str) -> Array:
    values = chunk.numbers(name)
    refuse(np.abs(values) > _LARGEST, functools.partial(not_a_number, chunk, name))
    return values


def read_days(chunk: Chunk, name: str, order: str | None) -> tuple[Array, str | None]:
    """Return a column as days since 1970, and its date order: `order`, or else the one it shows."""
    days = dates.as_days(chunk.columns[name])
    differ = (days[0] != days[1]) & ~np.isnan(days[0])
    fitting = [option for at, option in enumerate(ORDERS) if np.isfinite(days[at, differ]).all()]
    if len(fitting) == 1 and order not in fitting:
        if order and np.isinf(days[ORDERS.index(order), differ]).mean() > _MOST_TYPOS_SHARE:
            row = int((differ & np.isinf(days[ORDERS.index(order)])).argmax())
            raise DataError(
                f"{chunk.cell(name, row)} is {fitting[0]}, and the other dates were {order}.\n"
                "Save the dates with the year first, as 2021-04-03."
            )
        order = order or fitting[0]
    if order is None and differ.any():
        raise DataError(
            f"{chunk.cell(name, int(differ.argmax()))} may have the day or the month first.\n"
            "Save the dates with the year first, as 2021-04-03."
        )
    return days[ORDERS.index(order) if order else 0], order


def _out_of_range(chunk: Chunk, feature: Feature, row: int) -> DataError:
    return DataError(
        f"{chunk.cell(feature.column, row)} is outside what the feature type {feature.type} can "
        "take.\nFix the cell, or use another type."
    )


def read_labels(chunk: Chunk, name: str, label_map: Mapping[str, str]) -> tuple[list[str], Array]:
    names, codes = cells.as_names(chunk.columns[name])
    return [label_map.get(label, label) for label in names], codes


def _value_of(label: str) -> str:
    """Normalize a numeric or boolean label, since programs spell those differently."""
    return label.lower() if label.lower() in ("true", "false") else cells.plain_number(label)


class RowEncoder:
    """Turns a table's rows into the stored features that a `TableSpec` describes."""

    def __init__(self, spec: TableSpec, label_map: Mapping[str, str]) -> None:
        self._spec, self._label_map = spec, label_map
        self._classes = {cells.name_of(name): at for at, name in enumerate(spec.classes)}
        self._values = {_value_of(name): at for name, at in self._classes.items()}
        self._slots: dict[str, dict[str, int]] = {}
        inputs = spec.features.inputs
        for column in {f.column for f in inputs if f.type in ("one-hot", "embedding")}:
            entries = list(enumerate(map(cells.name_of, spec.metadata[column]["entries"])))
            self._slots[column] = {without_case(name): at for at, name in entries}
            self._slots[column] |= {name: at for at, name in entries}
        self._unknown: Counter[str] = Counter()
        self._orders = {name: facts.get("order") for name, facts in spec.metadata.items()}
        self._bad_dates: dict[str, tuple[int, str]] = {}
        """For a column of dates, how many cells are not dates, and the first such cell."""

    def encode(self, table: Table, *, labelled: bool) -> Iterator[Encoded]:
        """With `labelled`, rows come with their targets, and those that have none are left out."""
        features, rows, left_out, first = self._spec.features, 0, 0, ""
        self._skips = table.skipped.is_allowed
        used = [feature.column for feature in features.inputs]
        used += [features.target] if labelled else [features.key] if features.key else []
        optional = [] if labelled else [features.target, features.key or ""]
        types = self._spec.schema
        numeric = dict.fromkeys(f.column for f in features.inputs if types[f.column] == "numeric")
        summed = list(numeric)[-_SUMMED_COLUMNS:] + ([] if self._classes else [features.target])
        totals, spellings = Totals(), set[str]()
        for chunk in table.chunks(list(self._spec.schema), list(dict.fromkeys(used)), optional):
            encode_chunk = functools.partial(self._encoded, labelled=labelled)
            if not (sifted := table.skipped.sift(chunk, encode_chunk)):
                continue
            chunk, (encoded, kept) = sifted
            rows += len(chunk)
            if not kept.all():
                left_out += int((~kept).sum())
                first = first or chunk.cell(features.target, int(kept.argmin()))
                spellings.update(cells.as_names(chunk.only(~kept).columns[features.target])[0])
            if labelled:
                totals.add(chunk, [chunk.numbers(name) for name in summed], kept)
            if kept.any():
                yield encoded
        totals.finish()
        table.skipped.finish()
        for number, cell in self._bad_dates.values():
            warn(f"{cell} is no date. The {count(number, 'such cell')} there count as empty.")
        if left_out == rows:
            with_target = f" with a {features.target}" if labelled else ""
            raise DataError(f"{table.name} has no row{with_target}.")
        if left_out:
            warn(
                f"Left out {count(left_out, 'row')} with no label, of {rows:,}. The first: "
                f"{first}. They have {some(sorted(map(repr, spellings)), shown=12)}. If that is a "
                "class, rename it with a label map."
            )
        if foreign := [name for name, unknown in self._unknown.items() if unknown > 0.9 * rows]:
            warn(
                f"In {table.name}, nearly no value of {some(foreign)} is among the known entries. "
                "Check their spelling, and the order of the columns."
            )

    def _encoded(self, chunk: Chunk, *, labelled: bool) -> tuple[Encoded, Array]:
        """Return the encoded rows, and a mask of the rows that were kept."""
        if not labelled:
            keys = chunk.columns.get(self._spec.features.key or "")
            names = None if keys is None else cells.as_text(keys).to_pylist()
            return Encoded(self._inputs(chunk), None, names), np.ones(len(chunk), bool)
        y, kept = self._targets(chunk)
        try:
            return Encoded(self._inputs(chunk.only(kept)), y[kept], None), kept
        except BadRowsError as error:  # Its row numbers count only the kept rows.
            kept_index, is_bad, explain = np.cumsum(kept) - 1, kept.copy(), error.explain
            is_bad[kept] = error.rows
            error.rows, error.explain = is_bad, lambda row: explain(int(kept_index[row]))
            raise

    def _inputs(self, chunk: Chunk) -> Array:
        inputs = self._spec.features.inputs
        x = np.empty((len(chunk), sum(feature.stored_width for feature in inputs)), np.float32)
        column, values, at = None, np.empty(0), 0
        for feature in inputs if len(chunk) else ():
            out = x[:, at : (at := at + feature.stored_width)]
            if feature.type == "tokens":
                names, codes = cells.as_names(chunk.columns[feature.column])
                out[:] = words.hashed(names, *map(int, feature.numbers))[codes]
            elif feature.type in OF_NAMES:
                out[:, 0] = self._slot(chunk, feature)
            else:
                if feature.column != column:
                    column, values = feature.column, self._numbers(chunk, feature.column)
                if feature.type == "calendar":
                    out[:] = dates.calendar(values)
                    continue
                with np.errstate(all="ignore"):
                    out[:, 0] = self._transformed(feature, values)
                refuse(~np.isfinite(out[:, 0]), functools.partial(_out_of_range, chunk, feature))
        return x

    def _numbers(self, chunk: Chunk, name: str) -> Array:
        if self._spec.schema[name] != "date":
            return checked_numbers(chunk, name)
        days, self._orders[name] = read_days(chunk, name, self._orders.get(name))
        if (bad := np.isinf(days)).any():
            number, cell = self._bad_dates.get(name, (0, chunk.cell(name, int(bad.argmax()))))
            self._bad_dates[name] = number + int(bad.sum()), cell
        return np.where(bad, np.nan, days)

    def _slot(self, chunk: Chunk, feature: Feature) -> Array:
        slots = self._slots[feature.column]
        last = len(self._spec.metadata[feature.column]["entries"])
        names, codes = cells.as_names(chunk.columns[feature.column])
        ids = np.array([slots.get(name, slots.get(without_case(name), last)) for name in names])
        unknown = (ids == last) & np.array(list(map(bool, names)))
        if feature.type == "one-hot":  # For an embedding, mostly unknown values are normal.
            self._unknown[feature.column] += int(unknown[codes].sum())
        return ids[codes]

    def _transformed(self, feature: Feature, values: Array) -> Array:
        missing, numbers = np.isnan(values), feature.numbers
        if feature.type == "missing":
            return missing
        if feature.type == "piecewise":
            return np.where(missing, 0, np.interp(values, numbers, np.arange(len(numbers))))
        values = np.where(missing, 0, values)
        if feature.type == "cycle":
            return np.where(missing, -1, dates.phase(values, feature.period))
        if feature.type == "bucketize":
            return np.searchsorted(numbers, values, "right")
        if feature.type == "scale":
            least, most = (self._spec.metadata[feature.column][end] for end in ("min", "max"))
            share = (values - least) / ((most - least) or 1)
            return numbers[0] + share * (numbers[1] - numbers[0])  # type: ignore[no-any-return]
        return np.log1p(values) if feature.type == "log" else values

    def _targets(self, chunk: Chunk) -> tuple[Array, Array]:
        target = self._spec.features.target
        if not self._classes:
            values = checked_numbers(chunk, target)
            return values.astype(np.float32), ~np.isnan(values)
        names, codes = read_labels(chunk, target, self._label_map)
        lookups = (self._classes.get(n, self._values.get(_value_of(n), -1)) for n in names)
        numbers = np.fromiter(lookups, np.int64)
        unseen = [at for at in np.flatnonzero(numbers < 0) if names[at] not in cells.NO_LABEL]
        if unseen and not self._skips:
            location = chunk.describe_row(int(np.isin(codes, unseen).argmax()))
            raise unseen_labels(location, [names[at] for at in unseen], self._spec.classes)
        refuse(
            np.isin(codes, unseen),
            lambda row: unseen_labels(
                chunk.describe_row(row), [names[codes[row]]], self._spec.classes
            ),
        )
        return numbers[codes], numbers[codes] >= 0
