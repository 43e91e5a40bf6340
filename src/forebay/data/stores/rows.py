import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Protocol, cast

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.remote import Location
from forebay._system.sizes import MIB
from forebay.data.codecs.record import MOST_FILE_BYTES
from forebay.data.codecs.row import RowCodec
from forebay.data.format.index import Index
from forebay.data.format.manifest import NAME, Manifest, damaged
from forebay.data.format.rows import RowLayout, check_rows, gather
from forebay.data.spec import Field
from forebay.data.stores.protocol import Extents, Store, mismatch
from forebay.data.stores.sharded import Sharded, ShardFiles
from forebay.data.tables.expander import Expander, stored_spec
from forebay.data.tables.schema import FILES, spec_from

_SCANNED_BYTES = MIB


class Rows(Store, Protocol):
    """A store of fixed-size records, which turns many of them into a batch's fields in one call."""

    @property
    def batch_fields(self) -> tuple[Field, ...]:
        """The fields, with the shape and dtype that each has in a sample."""
        return self.spec.fields

    @property
    def held_bytes(self) -> int:
        """The memory that all records take together, or 0 if they should not be preloaded."""

    def read_all(self, memory: Bytes) -> Iterator[tuple[int, Array]]:
        """Read every record into `memory`, which starts on a page, a slice at a time.

        For each slice, yield one sample's index, which a timeout can name, and the damaged ones.
        """

    def held_starts(self, indices: Array) -> Array:
        """Return the offsets at which `read_all` has put these records."""

    def fill(
        self, memory: Bytes, starts: Array, indices: Array, out: list[Array], intact: Array
    ) -> None:
        """Write a row of each contiguous array in `out` for each record at `starts`.

        A record that is not `intact` may hold any bytes, and its rows are not used.
        """


def as_rows(store: Store) -> Rows | None:
    return cast(Rows, store) if Rows in type(store).__mro__ else None


class RowPack(Sharded, Rows):
    """A pack of fixed-size records, made from arrays or from a table."""

    index_bytes = 0

    def __init__(self, files: ShardFiles, manifest: Manifest, index: Index) -> None:
        super().__init__(files, manifest, index, ("rows", manifest.source.fingerprint))
        self.layout = _layout(self.path / NAME, manifest)
        self.longest_record, self._starts = self.layout.stride, self.layout.starts
        self._set_expander(_expander(self.path / NAME, manifest) if manifest.table else None)

    def _set_expander(self, table: Expander | None) -> None:
        self.table = table
        """For a table, what expands the first field to the model's features."""
        fields = zip(self.spec.fields, self._starts, strict=False)
        self.codecs = [
            RowCodec(field, start, None if at else table)
            for at, (field, start) in enumerate(fields)
        ]

    def for_embeddings(self) -> "RowPack":
        """Return the same table, for a network that embeds its categories and words."""
        assert self.table is not None
        (pack := copy.copy(self))._set_expander(Expander.of(self.table.spec, embeds=True))
        return pack

    @property
    def labels(self) -> Array:
        return self._table_labels if self.table and self.classes else super().labels

    @functools.cached_property
    def _table_labels(self) -> Array:
        """Scan the rows for labels. A table's index has none, so packing needs no memory per
        row."""
        labels = np.empty(len(self), np.int64)
        for indices, rows, intact in self.scan_rows():
            values = rows[:, self.layout.starts[1] :][:, :8].copy().view(np.int64)[:, 0]
            if not (intact := intact & (values >= 0) & (values < len(self.classes))).all():
                raise self.bad(int(indices[intact.argmin()]), mismatch())
            labels[indices] = values
        return labels

    def stored(self, positions: Array) -> Array:
        return self.layout.stored(positions)

    def extents(self, indices: Array) -> Extents:
        return Extents(*self.layout.locate(indices), np.full(len(indices), self.longest_record))

    def match_checksums(self, memory: Bytes, starts: Array, indices: Array) -> Array:
        intact = np.empty(len(starts), bool)
        check_rows(memory, starts, self.longest_record, indices, intact)
        return intact

    @property
    def batch_fields(self) -> tuple[Field, ...]:
        first, *others = self.spec.fields
        if self.table:
            first = dataclasses.replace(first, shape=(self.table.width,), dtype="float32")
        return (first, *others)

    @property
    def held_bytes(self) -> int:
        return len(self) * self.longest_record

    def read_all(self, memory: Bytes) -> Iterator[tuple[int, Array]]:
        for indices, rows, intact in self.scan_rows():
            memory.reshape(len(self), -1)[indices] = rows
            yield int(indices[-1]), indices[~intact]

    def held_starts(self, indices: Array) -> Array:
        return indices * self.longest_record

    def fill(
        self, memory: Bytes, starts: Array, indices: Array, out: list[Array], intact: Array
    ) -> None:
        stored = list(out)
        if self.table:
            stored[0] = np.empty((len(indices), *self.spec.fields[0].shape), np.float32)
        for offset, field in zip(self._starts, stored, strict=False):
            gather(memory, starts, offset, field.reshape(-1).view(np.uint8))
        if self.table:
            stored[0][~intact] = 0
            self.table(stored[0], out[0])

    def scan_rows(self) -> Iterator[tuple[Array, Bytes, Array]]:
        """Yield all rows in slices: the samples' indices, the rows, and which are intact."""
        layout, stride = self.layout, self.layout.stride
        at_once = max(_SCANNED_BYTES // stride, 1)
        for shard in range(layout.shards):
            first, count = shard * layout.shard_rows, layout.rows_in(shard)
            for start in range(0, count, at_once):
                indices = layout.stored(first + np.arange(start, min(start + at_once, count)))
                rows = np.zeros(len(indices) * stride, np.uint8)
                intact, starts = np.zeros(len(indices), bool), np.arange(len(indices)) * stride
                offset = layout.locate(indices[:1])[1].item()
                with contextlib.suppress(OSError):  # Then none of these rows is intact.
                    self.open_file(shard).read(offset, rows.data)
                    if not (intact := self.match_checksums(rows, starts, indices)).all():
                        self.files.renew(shard, offset, rows)
                        intact = self.match_checksums(rows, starts, indices)
                yield indices, rows.reshape(len(indices), -1), intact


def table_of(store: Store) -> Expander | None:
    return getattr(store, "table", None)


def _expander(path: Location, manifest: Manifest) -> Expander:
    if len(manifest.table) == len(FILES):
        table = spec_from(manifest.table, [f"{name} in {path}" for name in FILES])
        if (manifest.spec, manifest.classes) == (stored_spec(table), table.classes):
            return Expander.of(table)
    raise damaged(path, "its features do not fit its rows")


def _layout(path: Location, manifest: Manifest) -> RowLayout:
    rows = RowLayout(manifest.spec.fields, manifest.samples, max(manifest.shard_rows, 1))
    sizes = manifest.shard_bytes
    if not (
        rows.shards == len(sizes)
        and rows.stride * rows.shard_rows <= 4 * MOST_FILE_BYTES - 1
        and set(sizes[:-1]) <= {rows.shard_bytes(0)}
        and sizes[-1] == rows.shard_bytes(len(sizes) - 1)
    ):
        raise damaged(path, "its rows do not fill its shards")
    return rows
