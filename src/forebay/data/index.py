"""`index.arrow`: a row for each sample, in flat columns.

The file is ordinary Arrow IPC, for any tool to read. forebay itself maps each column straight from
the offset that the manifest gives, so opening a pack parses nothing, imports no Arrow library and
decompresses nothing that a stranger may have put there.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from forebay._system.arrays import Array
from forebay._system.atomic import write_aside
from forebay.data.manifest import INDEX_NAME, Column, Manifest, damaged, digest, open_member
from forebay.data.record import IMAGE_COLUMNS, MOST_RECORD_BYTES
from forebay.data.strings import Strings
from forebay.media.images import MOST_PIXELS

KEY_OFFSETS, KEY_BYTES = "key.offsets", "key.bytes"

_TYPES = {np.dtype(code).name: np.dtype(code) for code in ("u1", "<u2", "<u4", "<u8", "<i8")}
_SLICE = 1 << 16


def narrow(values: Array) -> Array:
    """Numbers that are not negative, in the smallest type that holds them."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def write_index(
    folder: Path, scratch: Path, columns: dict[str, Array], keys: Strings
) -> tuple[dict[str, Column], int, str]:
    """Write the index. Returns the places of its columns, its size and its checksum."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(keys.offsets), pa.py_buffer(keys.data)]
    key_column = pa.Array.from_buffers(pa.large_binary(), len(keys), buffers)
    with contextlib.suppress(pa.ArrowInvalid):  # Not every file name is UTF-8.
        key_column = key_column.cast(pa.large_string())
    batch = pa.record_batch([*map(pa.array, columns.values()), key_column], [*columns, "key"])
    path = folder / INDEX_NAME
    with write_aside(path, scratch) as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)

    with pa.memory_map(str(path)) as mapped:
        whole = mapped.read_buffer()
        stored = pa.ipc.open_file(whole).get_batch(0)
        places = [buffer for column in stored.columns for buffer in column.buffers()[1:]]
        arrays = {**columns, KEY_OFFSETS: keys.offsets, KEY_BYTES: keys.data}
        described = {
            name: Column(
                values.dtype.name, place.address - whole.address, len(values), digest(values)
            )
            for (name, values), place in zip(arrays.items(), places, strict=True)
        }
        return described, whole.size, digest(whole)


class Index:
    """A pack's index, mapped and checked. Keys are checked only when asked for: few need them."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._path, self._manifest = folder / INDEX_NAME, manifest
        file = open_member(self._path)
        if file.size != manifest.index_bytes or not file.size:
            raise damaged(self._path, f"it has {file.size:,} bytes, not {manifest.index_bytes:,}")
        self._mapped = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        self._keys_checked = False
        names = ["shard", "offset", "length", "checksum", "stored"]
        for field in manifest.fields:
            names += map(field.column, IMAGE_COLUMNS) if field.type == "image" else [field.name]
        self.columns = {name: self._column(name, manifest.samples) for name in names}
        self.keys = Strings(
            self._column(KEY_OFFSETS, manifest.samples + 1), self._column(KEY_BYTES)
        )
        for name, values in self.columns.items():
            self._check_sum(name, values)
        self._check_bounds()

    def _column(self, name: str, count: int | None = None) -> Array:
        column = self._manifest.columns.get(name)
        if column is None or column.type not in _TYPES or count not in (None, column.count):
            raise damaged(self._path, f"the column {name} is missing or has the wrong shape")
        if column.offset + column.count * _TYPES[column.type].itemsize > len(self._mapped):
            raise damaged(self._path, f"the column {name} lies past its end")
        return np.frombuffer(self._mapped, _TYPES[column.type], column.count, column.offset)

    def _check_sum(self, name: str, values: Array) -> None:
        if digest(values.view(np.uint8)) != self._manifest.columns[name].checksum:
            raise damaged(self._path, f"the column {name} does not match its checksum")

    def check_keys(self) -> None:
        if not self._keys_checked:
            self._check_sum(KEY_OFFSETS, self.keys.offsets)
            self._check_sum(KEY_BYTES, self.keys.data)
            self._keys_checked = True

    def check_file(self) -> None:
        if digest(self._mapped) != self._manifest.index_checksum:
            raise damaged(self._path, "it does not match its checksum")

    def _check_bounds(self) -> None:
        """A checksum can be forged, so hold every number against what it points into."""
        shard_bytes = np.array(self._manifest.shard_bytes, np.int64)
        for start in range(0, self._manifest.samples, _SLICE):

            def rows(name: str, start: int = start) -> Array:
                return self.columns[name][start : start + _SLICE].astype(np.int64)

            for name, least, most in self._bounds(rows, shard_bytes):
                values = rows(name)
                if (outside := (values < least) | (values > most)).any():
                    row = start + int(outside.argmax())
                    raise damaged(self._path, f"{name} is out of range in row {row:,}")

    def _bounds(
        self, rows: Callable[[str], Array], shard_bytes: Array
    ) -> Iterator[tuple[str, int, int | Array]]:
        """Each column's range. A later one may rely on the earlier ones having held."""
        yield "stored", 0, self._manifest.samples - 1
        yield "shard", 0, len(shard_bytes) - 1
        yield "length", 0, MOST_RECORD_BYTES
        length = rows("length")
        yield "offset", 0, shard_bytes[rows("shard")] - length
        for field in self._manifest.fields:
            if field.type == "label":
                yield field.name, -1, len(self._manifest.classes) - 1
                continue
            for start, size in (("start", "size"), ("crop_start", "crop_size")):
                yield field.column(start), 0, length
                yield field.column(size), 0, length - rows(field.column(start))
            yield field.column("height"), 1, MOST_PIXELS
            yield field.column("width"), 1, MOST_PIXELS // rows(field.column("height"))
