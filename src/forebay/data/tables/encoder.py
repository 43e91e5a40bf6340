"""Encode the chunks of a table as one number for each feature, and the targets."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import count, some, warn
from forebay.data.tables import cells, dates, words
from forebay.data.tables.bad_rows import BadRowsError, refuse
from forebay.data.tables.categories import Categories
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.label_map import unseen_labels
from forebay.data.tables.schema import OF_NAMES, ORDERS, Feature, TableSpec
from forebay.data.tables.table import Table
from forebay.data.tables.totals import Totals
from forebay.errors import DataError

_LARGEST = float(np.finfo(np.float32).max)
_SUMMED_COLUMNS = 8
_MOST_TYPOS_SHARE = 0.05
OR_DISCRETE = "If the column holds categories, make it discrete in a file for --data-schema."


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
        f"{chunk.cell(name, row)} is not a number.\nFix or empty each such cell. {OR_DISCRETE}"
    )


def unknown_order(cell: str) -> DataError:
    return DataError(
        f"{cell} may have the day or the month first.\nSave the dates with the year first, as "
        '2021-04-03, or give the column {"order": "day-first"} or "month-first" in a file for '
        "--data-metadata."
    )


def _not_a_date(chunk: Chunk, name: str, row: int) -> DataError:
    return DataError(
        f"{chunk.cell(name, row)} is not a date.\nWrite it as 2021-04-03, or empty the cell. If a "
        "spreadsheet saved the dates as numbers, format the column as dates there."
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
        raise unknown_order(chunk.cell(name, int(differ.argmax())))
    chosen = days[ORDERS.index(order) if order else 0]
    refuse(np.isinf(chosen), functools.partial(_not_a_date, chunk, name))
    return chosen, order


def _out_of_range(chunk: Chunk, feature: Feature, row: int) -> DataError:
    return DataError(
        f"{chunk.cell(feature.column, row)} is outside what the feature type {feature.type} can "
        "take.\nFix the cell, or use another type."
    )


def read_labels(chunk: Chunk, name: str, label_map: Mapping[str, str]) -> tuple[list[str], Array]:
    spellings, codes = cells.as_spellings(chunk.columns[name])
    return [label_map.get(cells.name_of(label), label) for label in spellings], codes


def _value_of(label: str) -> str:
    """Normalize a numeric or boolean label, since programs spell those differently."""
    return label.lower() if label.lower() in ("true", "false") else cells.plain_number(label)


class RowEncoder:
    """Turns a table's rows into the stored features that a `TableSpec` describes."""

    def __init__(self, spec: TableSpec, label_map: Mapping[str, str]) -> None:
        self._spec, self._label_map = spec, label_map
        self._classes = {cells.name_of(name): at for at, name in enumerate(spec.classes)}
        self._values = {_value_of(name): at for name, at in self._classes.items()}
        self._classes |= {name: at for at, name in enumerate(spec.classes)}
        self._categories = {
            feature.column: Categories(spec.metadata[feature.column]["entries"])
            for feature in spec.features.inputs
            if feature.type in ("one-hot", "embedding")
        }
        self._unknown: Counter[str] = Counter()
        self._first_unknown: dict[str, tuple[str, str]] = {}
        """For each column, the first value that is not among its entries, and that cell's place."""
        self._orders = {name: facts.get("order") for name, facts in spec.metadata.items()}

    def encode(self, table: Table, *, labelled: bool) -> Iterator[Encoded]:
        """With `labelled`, rows come with their targets, and those that have none are left out."""
        features, rows, left_out, first = self._spec.features, 0, 0, ""
        self._skips = table.skipped.is_allowed
        used = [feature.column for feature in features.inputs]
        used += [features.target] if labelled else [features.key] if features.key else []
        optional = [] if labelled else [features.target, features.key or ""]
        types = self._spec.schema
        numeric = dict.fromkeys(f.column for f in features.inputs if types[f.column] == "numeric")
        summed = list(numeric)[-_SUMMED_COLUMNS:]
        summed += [features.target] if labelled and not self._classes else []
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
            totals.add(chunk, [chunk.numbers(name) for name in summed], kept)
            if kept.any():
                yield encoded
        totals.finish()
        table.skipped.finish()
        if left_out == rows:
            with_target = f" with a {features.target}" if labelled else ""
            raise DataError(f"{table.name} has no row{with_target}.")
        if left_out:
            warn(
                f"Left out {count(left_out, 'row')} with no label, of {rows:,}. The first: "
                f"{first}. They have {some(sorted(map(repr, spellings)), shown=12)}. If that is a "
                "class, give it as itself in a label map."
            )
        self._check_unknown([name for name, found in self._unknown.items() if found > 0.9 * rows])

    def _check_unknown(self, columns: list[str]) -> None:
        """Refuse columns of unknown values that are another column's, or numbers for names."""
        misplaced = []
        for name in columns:
            value, cell = self._first_unknown[name]
            entries = self._spec.metadata[name]["entries"]
            if value.isdecimal() and entries and not self._categories[name].has_digits:
                raise DataError(
                    f"{cell} is a number, and training had {some(entries)} there.\n"
                    "Write the column with those names, and the columns in the order of training."
                )
            if any(known.find(value) != known.unknown for known in self._categories.values()):
                misplaced.append(cell)
        if len(misplaced) > 1:
            raise DataError(
                f"{misplaced[0]} belongs to another column, as does {misplaced[1]}.\n"
                "Name the columns as in training, or put them in the same order."
            )
        if columns:
            warn(f"Nearly no value of {some(columns)} came up in training. They count as unknown.")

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
        return days

    def _slot(self, chunk: Chunk, feature: Feature) -> Array:
        column, categories = feature.column, self._categories[feature.column]
        names, codes = cells.as_spellings(chunk.columns[column])
        ids = np.array(list(map(categories.find, names)))
        if feature.type == "one-hot":  # For an embedding, mostly unknown values are normal.
            unknown = ((ids == categories.unknown) & np.array(list(map(bool, names))))[codes]
            self._unknown[column] += int(unknown.sum())
            if unknown.any() and column not in self._first_unknown:
                row = int(unknown.argmax())
                self._first_unknown[column] = names[codes[row]], chunk.cell(column, row)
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
        names = [name if name in self._classes else cells.name_of(name) for name in names]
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
