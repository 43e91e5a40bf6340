"""A pack of fixed-size rows: arrays, or a table."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.remote import Location
from forebay._system.sizes import MIB
from forebay.data.codecs.row import RowCodec
from forebay.data.format.index import Index
from forebay.data.format.manifest import NAME, Manifest, damaged
from forebay.data.format.record import MOST_FILE_BYTES
from forebay.data.format.rows import RowLayout, check_rows
from forebay.data.stores.protocol import Extents, Store, mismatch
from forebay.data.stores.sharded import Sharded, ShardFiles
from forebay.data.tables.expander import Expander, stored_spec
from forebay.data.tables.schema import FILES, spec_from

_SCANNED_BYTES = MIB


class RowPack(Sharded):
    index_bytes = 0

    def __init__(self, files: ShardFiles, manifest: Manifest, index: Index) -> None:
        super().__init__(files, manifest, index, ("rows", manifest.source.fingerprint))
        self.layout = _layout(self.path / NAME, manifest)
        self.longest_record = self.layout.stride
        self.table = _expander(self.path / NAME, manifest) if manifest.table else None
        """For a table, what widens the first field."""
        self.codecs = [
            RowCodec(field, start, None if at else self.table)
            for at, (field, start) in enumerate(
                zip(self.spec.fields, self.layout.starts, strict=False)
            )
        ]

    @property
    def labels(self) -> Array:
        return self._table_labels if self.table and self.classes else super().labels

    @functools.cached_property
    def _table_labels(self) -> Array:
        """A table's labels are in its rows alone, so that packing it holds nothing for each."""
        labels = np.empty(len(self), np.int64)
        for indices, rows, whole in self.scan_rows():
            values = rows[:, self.layout.starts[1] :][:, :8].copy().view(np.int64)[:, 0]
            if not (whole := whole & (values >= 0) & (values < len(self.classes))).all():
                raise self.bad(int(indices[whole.argmin()]), mismatch())
            labels[indices] = values
        return labels

    def key(self, index: int) -> str:
        return str(index)

    def stored(self, places: Array) -> Array:
        return self.layout.stored(places)

    def extents(self, indices: Array) -> Extents:
        return Extents(*self.layout.locate(indices), np.full(len(indices), self.longest_record))

    def _is_whole(self, index: int, record: Bytes) -> bool:
        return bool(self.are_whole(record, np.zeros(1, np.int64), np.array([index]))[0])

    def are_whole(self, memory: Bytes, starts: Array, indices: Array) -> Array:
        check_rows(
            memory, starts, self.longest_record, indices, whole := np.empty(len(starts), bool)
        )
        return whole

    def scan_rows(self) -> Iterator[tuple[Array, Bytes, Array]]:
        """All rows, in slices: their samples, the rows, and which of them are whole."""
        layout, stride = self.layout, self.layout.stride
        at_once = max(_SCANNED_BYTES // stride, 1)
        for shard in range(layout.shards):
            first, count = shard * layout.shard_rows, layout.rows_in(shard)
            for start in range(0, count, at_once):
                indices = layout.stored(first + np.arange(start, min(start + at_once, count)))
                rows = np.zeros(len(indices) * stride, np.uint8)
                whole, starts = np.zeros(len(indices), bool), np.arange(len(indices)) * stride
                offset = layout.locate(indices[:1])[1].item()
                with contextlib.suppress(OSError):  # Then none of these rows is whole.
                    self.open_file(shard).read(offset, rows.data)
                    if not (whole := self.are_whole(rows, starts, indices)).all():
                        self.files.renew(shard, offset, rows)
                        whole = self.are_whole(rows, starts, indices)
                yield indices, rows.reshape(len(indices), -1), whole


def table_of(store: Store) -> Expander | None:
    return store.table if isinstance(store, RowPack) else None


def _expander(place: Location, manifest: Manifest) -> Expander:
    if len(manifest.table) == len(FILES):
        table = spec_from(manifest.table, [f"{name} in {place}" for name in FILES])
        if (manifest.spec, manifest.classes) == (stored_spec(table), table.classes):
            return Expander.of(table)
    raise damaged(place, "its features do not fit its rows")


def _layout(place: Location, manifest: Manifest) -> RowLayout:
    rows = RowLayout(manifest.spec.fields, manifest.samples, max(manifest.shard_rows, 1))
    sizes = manifest.shard_bytes
    if not (
        rows.shards == len(sizes)
        and rows.stride * rows.shard_rows <= 4 * MOST_FILE_BYTES - 1
        and set(sizes[:-1]) <= {rows.shard_bytes(0)}
        and sizes[-1] == rows.shard_bytes(len(sizes) - 1)
    ):
        raise damaged(place, "its rows do not fill its shards")
    return rows
