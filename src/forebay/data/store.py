"""A pack or an unpacked folder, as one thing: it says where each sample's bytes are."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import File
from forebay._system.remote import Location, RemoteFile, Url
from forebay._system.sizes import MIB
from forebay.data import manifest, record
from forebay.data.disk_cache import CachedFile, DiskCache
from forebay.data.fields import Field, label_field
from forebay.data.index import Index
from forebay.data.manifest import Manifest
from forebay.data.rows import RowLayout, check_rows
from forebay.data.skipping import bad_sample
from forebay.data.strings import Strings
from forebay.data.tables.expanding import Expander
from forebay.errors import DataError
from forebay.media.images import BadMediaError

Readable: TypeAlias = File | RemoteFile | CachedFile

_SCANNED_BYTES = MIB


class Extents(NamedTuple):
    """For each of some samples, the bytes to read."""

    files: Array
    offsets: Array
    lengths: Array


@dataclass(frozen=True, eq=False)
class Store:
    """The columns are those of a pack's index.

    In a folder each file counts as a shard, nothing has a checksum, and images have the height 0
    until they are read. A pack of `rows` has no keys, and no column but its labels.
    """

    path: Location
    samples: int
    fields: list[Field]
    classes: list[str]
    columns: dict[str, Array]
    keys: Strings | None
    file_sizes: Array
    identity: str
    """Equal for two stores that hold the same samples in the same order."""
    manifest: Manifest | None = None
    index: Index | None = None
    rows: RowLayout | None = None
    table: Expander | None = None
    cache: DiskCache | None = None

    def __len__(self) -> int:
        return self.samples

    @property
    def named(self) -> bool:
        return bool(self.manifest and self.manifest.named)

    @property
    def has_images(self) -> bool:
        """Whether samples are an image and a label."""
        return not self.named and [field.type for field in self.fields] == ["image", "label"]

    def sample_of(self, values: list[Any]) -> Any:
        """A sample or a batch, from its fields."""
        if self.named:
            return {field.name: value for field, value in zip(self.fields, values, strict=True)}
        return tuple(values) if len(values) > 1 else values[0]

    @functools.cached_property
    def _table_labels(self) -> Array:
        """A table's labels are in its rows alone, so that packing it holds nothing for each."""
        labels = np.empty(self.samples, np.int64)
        for indices, rows, whole in self.scan_rows():
            values = rows[:, self.fields[0].nbytes :][:, :8].copy().view(np.int64)[:, 0]
            if not (whole := whole & (values >= 0) & (values < len(self.classes))).all():
                raise self.bad(int(indices[whole.argmin()]), mismatch())
            labels[indices] = values
        return labels

    @property
    def labels(self) -> Array:
        if self.table and self.classes:
            return self._table_labels
        if (field := label_field(self.fields)) is None:
            return np.broadcast_to(np.int64(-1), (self.samples,))
        if self.index:
            self.index.check_columns()
        return self.columns[field.name]

    @functools.cached_property
    def first_frames(self) -> Array:
        """Where each video starts in the columns that have a row for each frame."""
        counts = self.columns[self.fields[0].column("frames")]
        return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])

    @property
    def nbytes(self) -> int:
        return int(self.file_sizes.sum()) + (self.manifest.index_bytes if self.manifest else 0)

    @property
    def index_bytes(self) -> int:
        """The memory that looking samples up takes. A pack's keys stay on disk."""
        if self.rows:
            return 0
        columns = sum(values.nbytes for values in self.columns.values() if values.strides[0])
        keys = [] if self.manifest or not self.keys else [self.keys.offsets, self.keys.data]
        return columns + sum(part.nbytes for part in keys)

    @property
    def longest_record(self) -> int:
        return self.rows.stride if self.rows else int(self.columns["length"].max())

    def key(self, index: int) -> str:
        return self.keys[index] if self.keys else str(index)

    def take(self, name: str, indices: Array | slice) -> Array:
        return self.columns[name][indices].astype(np.int64)

    def stored(self, places: Array) -> Array:
        """The samples at these places in the order of the shards."""
        return self.rows.stored(places) if self.rows else self.take("stored", places)

    def extents(self, indices: Array) -> Extents:
        if self.rows:
            return Extents(*self.rows.locate(indices), np.full(len(indices), self.rows.stride))
        return Extents(*(self.take(name, indices) for name in ("shard", "offset", "length")))

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

    def open_file(self, number: int) -> Readable:
        if isinstance(self.path, Url):
            name = manifest.shard_name(number) if self.manifest else self.key(number)
            remote = RemoteFile(self.path / name, int(self.file_sizes[number]))
            return self.cache.open(number, remote) if self.cache else remote
        if self.manifest:
            return File(self.path / manifest.shard_name(number), follow_links=False)
        return File(os.path.join(self.path, self.key(number)))

    def file_name(self, index: int) -> str:
        return manifest.shard_name(self.extents(np.array([index])).files.item())

    def place(self, index: int) -> str:
        """Where a person finds the sample."""
        if not self.manifest:
            return str(self.path / self.key(index))
        key = self.key(index)
        return f"{'Sample ' * key.isdigit()}{key:.500} in {self.path / self.file_name(index)}"

    def bad(self, index: int, problem: BadMediaError) -> DataError:
        if problem.of_transform:
            remedy = "Change the transform"
        else:
            remedy = "Run `forebay verify` on the pack" if self.manifest else "Replace the file"
        return bad_sample(self.place(index), problem, remedy)

    def fetch(self, number: int, offset: int, length: int, file: Readable | None = None) -> Bytes:
        """Part of a file. Raises `BadMediaError`, as do `read` and `check`."""
        data = np.empty(length, np.uint8)
        try:
            if (file or self.open_file(number)).read(offset, data.data) < length:
                raise cut_short()
        except OSError as error:
            raise unreadable(error) from None
        return data

    def scan_rows(self) -> Iterator[tuple[Array, Bytes, Array]]:
        """A pack of rows in slices: their samples, the rows, and which of them are whole."""
        layout = self.rows
        assert layout is not None
        at_once = max(_SCANNED_BYTES // layout.stride, 1)
        for shard in range(layout.shards):
            first, count = shard * layout.shard_rows, layout.rows_in(shard)
            for start in range(0, count, at_once):
                indices = layout.stored(first + np.arange(start, min(start + at_once, count)))
                rows = np.zeros(len(indices) * layout.stride, np.uint8)
                whole, starts = (
                    np.zeros(len(indices), bool),
                    np.arange(len(indices)) * layout.stride,
                )
                with contextlib.suppress(OSError):  # Then none of these rows is whole.
                    self.open_file(shard).read(layout.locate(indices[:1])[1].item(), rows.data)
                    check_rows(rows, starts, layout.stride, indices, whole)
                    if self.cache and not whole.all():
                        self.refetch(int(indices[0]), 0, rows)
                        check_rows(rows, starts, layout.stride, indices, whole)
                yield indices, rows.reshape(len(indices), -1), whole

    def read(self, index: int) -> Bytes:
        """One record, checked."""
        number, offset, length = (column.item() for column in self.extents(np.array([index])))
        self.check(index, data := self.fetch(number, offset, length))
        return data

    def check(self, index: int, data: Bytes) -> None:
        if not self._is_whole(index, data):
            self.refetch(index, 0, data)
            if not self._is_whole(index, data):
                raise mismatch()

    def refetch(self, index: int, start: int, data: Bytes) -> None:
        """The fault may be the disk cache's, so fill part of a record from the pack itself."""
        number, offset, _ = (column.item() for column in self.extents(np.array([index])))
        if self.cache and isinstance(file := self.open_file(number), CachedFile):
            file.renew(offset + start, data.data)

    def _is_whole(self, index: int, data: Bytes) -> bool:
        if self.rows:
            whole = np.empty(1, bool)
            check_rows(data, np.zeros(1, np.int64), self.rows.stride, np.array([index]), whole)
            return bool(whole[0])
        return not self.manifest or record.checksum(data.data) == self.columns["checksum"][index]


def unreadable(error: OSError) -> BadMediaError:
    return BadMediaError(f"cannot be read: {error.strerror}")


def cut_short() -> BadMediaError:
    return BadMediaError("is cut short: the file has shrunk since it was opened")


def mismatch() -> BadMediaError:
    return BadMediaError("is damaged: it does not match its checksum")
