"""From chunks of a table to one number for each feature, and the targets."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import count, some, warn
from forebay.data.tables import cells
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.label_map import unseen_labels
from forebay.data.tables.schema import Feature, TableSpec
from forebay.data.tables.table import Table
from forebay.data.tables.totals import Totals
from forebay.errors import DataError

_LARGEST = float(np.finfo(np.float32).max)
_SUMMED_COLUMNS = 8


@dataclass(frozen=True, eq=False)
class Encoded:
    x: Array
    y: Array | None
    keys: list[str] | None


def not_a_number(chunk: Chunk, name: str, row: int) -> DataError:
    text = cells.as_text(chunk.columns[name])[row].as_py()
    if cells.is_ambiguous(text):
        return DataError(
            f"{chunk.cell(name, row)} may have a decimal mark or a thousands separator.\n"
            "Save the table with commas between cells, decimal points and no thousands separators."
        )
    return DataError(
        f"{chunk.cell(name, row)} is not a number.\n"
        "Mend or empty the cell, or give a schema in which the column is discrete."
    )


def checked_numbers(chunk: Chunk, name: str) -> Array:
    values = chunk.numbers(name)
    if (bad := np.abs(values) > _LARGEST).any():
        raise not_a_number(chunk, name, int(bad.argmax()))
    return values


def read_labels(chunk: Chunk, name: str, label_map: Mapping[str, str]) -> tuple[list[str], Array]:
    names, places = cells.as_names(chunk.columns[name])
    return [label_map.get(label, label) for label in names], places


class Encoder:
    def __init__(self, spec: TableSpec, label_map: Mapping[str, str]) -> None:
        self._spec, self._label_map = spec, label_map
        self._classes = {cells.name_of(name): at for at, name in enumerate(spec.classes)}
        self._numbered = {cells.plain_number(name): at for name, at in self._classes.items()}
        self._slots: dict[str, dict[str, int]] = {}
        for column in {f.column for f in spec.features.inputs if f.type == "one-hot"}:
            entries = list(enumerate(map(cells.name_of, spec.metadata[column]["entries"])))
            self._slots[column] = {cells.loosely(name): at for at, name in entries}
            self._slots[column] |= {name: at for at, name in entries}
        self._unknown: Counter[str] = Counter()

    def encode(self, table: Table, *, labelled: bool) -> Iterator[Encoded]:
        """With `labelled`, rows come with their targets, and those that have none are left out."""
        features, rows, left_out, first = self._spec.features, 0, 0, ""
        used = [feature.column for feature in features.inputs]
        used += [features.target] if labelled else [features.key] if features.key else []
        optional = [] if labelled else [features.target, features.key or ""]
        numeric = dict.fromkeys(f.column for f in features.inputs if f.type != "one-hot")
        summed = list(numeric)[-_SUMMED_COLUMNS:] + [features.target] * (not self._classes)
        totals, spellings = Totals(), set[str]()
        for chunk in table.chunks(list(self._spec.schema), list(dict.fromkeys(used)), optional):
            rows += len(chunk)
            if not labelled:
                keys = chunk.columns.get(features.key or "")
                x = self._inputs(chunk)
                yield Encoded(x, None, None if keys is None else cells.as_text(keys).to_pylist())
                continue
            y, kept = self._targets(chunk)
            if not kept.all():
                left_out += int((~kept).sum())
                first = first or chunk.cell(features.target, int(kept.argmin()))
                spellings.update(cells.as_names(chunk.only(~kept).columns[features.target])[0])
            totals.add(chunk, [chunk.numbers(name) for name in summed], kept)
            if kept.any():
                yield Encoded(self._inputs(chunk.only(kept)), y[kept], None)
        totals.finish()
        if left_out == rows:
            raise DataError(
                f"{table.name} has no row" + f" with a {features.target}" * labelled + "."
            )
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

    def _inputs(self, chunk: Chunk) -> Array:
        inputs = self._spec.features.inputs
        x = np.empty((len(chunk), len(inputs)), np.float32)
        column, values = None, np.empty(0)
        for at, feature in enumerate(inputs):
            if feature.type == "one-hot":
                x[:, at] = self._slot(chunk, feature)
                continue
            if feature.column != column:
                column, values = feature.column, checked_numbers(chunk, feature.column)
            with np.errstate(all="ignore"):
                x[:, at] = self._transformed(feature, values)
            if (bad := ~np.isfinite(x[:, at])).any():
                raise DataError(
                    f"{chunk.cell(feature.column, int(bad.argmax()))} is outside what the feature "
                    f"type {feature.type} can take.\nMend the cell, or use another type."
                )
        return x

    def _slot(self, chunk: Chunk, feature: Feature) -> Array:
        slots, last = self._slots[feature.column], self._spec.width(feature) - 1
        names, places = cells.as_names(chunk.columns[feature.column])
        found = np.array([slots.get(name, slots.get(cells.loosely(name), last)) for name in names])
        unknown = (found == last) & np.array(list(map(bool, names)))
        self._unknown[feature.column] += int(unknown[places].sum())
        return found[places]

    def _transformed(self, feature: Feature, values: Array) -> Array:
        missing, numbers = np.isnan(values), feature.numbers
        if feature.type == "missing":
            return missing
        if feature.type == "piecewise":
            return np.where(missing, 0, np.interp(values, numbers, np.arange(len(numbers))))
        values = np.where(missing, 0, values)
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
        names, places = read_labels(chunk, target, self._label_map)
        found = (self._classes.get(n, self._numbered.get(cells.plain_number(n), -1)) for n in names)
        numbers = np.fromiter(found, np.int64)
        unseen = [
            at for at, name in enumerate(names) if numbers[at] < 0 and name not in cells.NO_LABEL
        ]
        if unseen:
            place = chunk.place(int(np.isin(places, unseen).argmax()))
            raise unseen_labels(place, [names[at] for at in unseen], self._spec.classes)
        return numbers[places], numbers[places] >= 0
