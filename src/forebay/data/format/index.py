"""`index.arrow`: a row for each sample, in flat columns.

The file is ordinary Arrow IPC, for any tool to read. forebay itself maps each column straight from
the offset that the manifest gives, so opening a pack parses nothing, imports no Arrow library and
decompresses nothing that a stranger may have put there.
"""

import contextlib
import mmap
from pathlib import Path

import numpy as np

from forebay._system.arrays import Array
from forebay._system.atomic import write_aside
from forebay._system.reading import File
from forebay._system.remote import Location
from forebay.data.codecs.stored import Bounds, Rows
from forebay.data.codecs.table import codec_of, has_rows
from forebay.data.format.manifest import INDEX_NAME, Column, Manifest, damaged, digest, open_member
from forebay.data.format.record import HEAD_CHECKSUM, HEAD_LENGTH, MOST_RECORD_BYTES
from forebay.data.format.strings import Strings
from forebay.data.spec import Field

KEY_OFFSETS, KEY_BYTES = "key.offsets", "key.bytes"

_TYPES = {np.dtype(code).name: np.dtype(code) for code in ("u1", "<u2", "<u4", "<u8", "<i8")}
_SLICE = 1 << 16


def narrow(values: Array) -> Array:
    """Numbers that are not negative, in the smallest type that holds them."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def frames_column(name: str) -> str:
    """The column that says how many values of this list column each sample has."""
    return f"{name.rpartition('.')[0]}.frames"


def write_index(
    folder: Location,
    scratch: Location,
    columns: dict[str, Array],
    lists: dict[str, Array],
    keys: Strings | None,
) -> tuple[dict[str, Column], int, str]:
    """Write the index. Returns the places of its columns, its size and its checksum.

    `lists` are the columns that have a value for each frame.
    """
    import pyarrow as pa

    table = {name: pa.array(values) for name, values in columns.items()}
    for name, values in lists.items():
        counts = columns[frames_column(name)]
        offsets = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
        table[name] = pa.LargeListArray.from_arrays(offsets, values)
    if keys:
        buffers = [None, pa.py_buffer(keys.offsets), pa.py_buffer(keys.data)]
        table["key"] = pa.Array.from_buffers(pa.large_binary(), len(keys), buffers)
        with contextlib.suppress(pa.ArrowInvalid):  # Not every file name is UTF-8.
            table["key"] = table["key"].cast(pa.large_string())
    batch, path = pa.record_batch(table), folder / INDEX_NAME
    with write_aside(path, scratch) as file, contextlib.ExitStack() as stack:
        with pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        file.flush()
        mapped = stack.enter_context(pa.memory_map(file.name))
        whole = mapped.read_buffer()
        stored = pa.ipc.open_file(whole).get_batch(0)
        places = {
            name: (values, stored[name].buffers()[-1]) for name, values in (columns | lists).items()
        }
        if keys:
            _, offsets, data = stored["key"].buffers()
            places |= {KEY_OFFSETS: (keys.offsets, offsets), KEY_BYTES: (keys.data, data)}
        described = {
            name: Column(
                values.dtype.name, place.address - whole.address, len(values), digest(values)
            )
            for name, (values, place) in places.items()
        }
        return described, whole.size, digest(whole)


class Index:
    """A pack's index, mapped and checked.

    What a loader does not need is checked only when asked for: keys, and the labels of rows.
    `local` is the file, or a copy of it on this machine.
    """

    def __init__(self, folder: Location, manifest: Manifest, local: Path) -> None:
        self._path, self._manifest = folder / INDEX_NAME, manifest
        file = open_member(local)
        assert isinstance(file, File)
        if file.size != manifest.index_bytes or not file.size:
            raise damaged(self._path, f"it has {file.size:,} bytes, not {manifest.index_bytes:,}")
        self._mapped = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        self._keys_checked = self._columns_checked = False
        self._has_records = not has_rows(manifest.spec)
        names = ["shard", "offset", "length", "checksum", "stored"] if self._has_records else []
        names += [HEAD_LENGTH, HEAD_CHECKSUM] * manifest.spec.has_head
        names += [name for field in manifest.spec.fields for name in codec_of(field).columns(field)]
        self.columns = {name: self._column(name, manifest.samples) for name in names}
        if self._has_records:
            self.keys = Strings(
                self._column(KEY_OFFSETS, manifest.samples + 1), self._column(KEY_BYTES)
            )
            self.check_columns()

    def check_columns(self) -> None:
        if self._columns_checked:
            return
        for name, values in self.columns.items():
            self._check_sum(name, values)
        self._check_bounds()
        for field in self._manifest.spec.fields:
            if field.timed:
                self._map_frames(field)
        self._columns_checked = True

    def _map_frames(self, field: Field) -> None:
        counts = self.columns[field.column("frames")].astype(np.int64)
        for name in map(field.column, codec_of(field).frame_parts):
            self.columns[name] = self._column(name, int(counts.sum()))
            self._check_sum(name, self.columns[name])
        start, stop = (self.columns[field.column(name)] for name in ("frame_start", "frame_stop"))
        if (
            (start > stop).any()
            or (stop > np.repeat(self.columns["length"], counts)).any()
            or start.min() < 0
        ):
            raise damaged(self._path, "a frame lies outside its record")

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

    def _bounds(self, rows: Rows, shard_bytes: Array) -> Bounds:
        if self._has_records:
            yield "stored", 0, self._manifest.samples - 1
            yield "shard", 0, len(shard_bytes) - 1
            yield "length", 0, MOST_RECORD_BYTES
            yield "offset", 0, shard_bytes[rows("shard")] - rows("length")
        if self._manifest.spec.has_head:
            yield HEAD_LENGTH, 0, rows("length")
        if label := self._manifest.spec.label:
            yield label.name, -1, len(self._manifest.classes) - 1
        for field in self._manifest.spec.fields:
            yield from codec_of(field).bounds(field, rows)
