"""`index.arrow`: a row for each sample, in flat columns.

The file is ordinary Arrow IPC, for any tool to read. forebay itself reads each column straight from
the offset that the manifest gives, so opening a pack parses nothing, imports no Arrow library and
decompresses nothing that a stranger may have put there.
"""

import contextlib
from pathlib import Path

import numpy as np
import xxhash

from forebay._system.arrays import Array, allocate
from forebay._system.atomic import write_aside
from forebay._system.reading import File
from forebay._system.remote import Location
from forebay.data.codecs.catalogue import codec_of, has_rows
from forebay.data.codecs.record import HEAD_CHECKSUM, HEAD_LENGTH, MOST_RECORD_BYTES
from forebay.data.codecs.references import HEADER, KEPT, ROW_GROUP_BYTES, ROW_GROUP_ID
from forebay.data.codecs.stored import Bounds, Rows
from forebay.data.codecs.tokens import COUNT
from forebay.data.format.generations import hold
from forebay.data.format.manifest import Extent, Manifest, damaged, digest, open_member
from forebay.data.spec import Field
from forebay.data.strings import Strings

KEY_OFFSETS, KEY_BYTES = "key.offsets", "key.bytes"
STAMP = "stamp"
"""The column by which an update knows a sample whose source has not changed."""

_TYPES = {np.dtype(code).name: np.dtype(code) for code in ("u1", "<u2", "<u4", "<u8", "<i8")}
_SLICE, _READ_BYTES = 1 << 16, 1 << 22
_LONGEST_NAMED = 4096


def narrow(values: Array) -> Array:
    """Numbers that are not negative, in the smallest type that holds them."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def frames_column(name: str) -> str:
    """The column that says how many values of this list column each sample has."""
    field, _, part = name.rpartition(".")
    return f"{field}.{part.partition('_')[0]}s"


def write_index(
    path: Location,
    scratch: Location,
    columns: dict[str, Array],
    lists: dict[str, Array],
    keys: Strings | None,
) -> tuple[dict[str, Extent], int, str]:
    """Write the index. Returns where its columns lie, its size and its checksum.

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
    batch = pa.record_batch(table)
    with write_aside(path, scratch) as file, contextlib.ExitStack() as stack:
        with pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        file.flush()
        mapped = stack.enter_context(pa.memory_map(file.name))
        content = mapped.read_buffer()
        stored, base = pa.ipc.open_file(content).get_batch(0), content.address
        arrays = columns | lists
        located = {name: (values, stored[name].buffers()[-1]) for name, values in arrays.items()}
        if keys:
            _, offsets, data = stored["key"].buffers()
            located |= {KEY_OFFSETS: (keys.offsets, offsets), KEY_BYTES: (keys.data, data)}
        described = {
            name: Extent(values.dtype.name, buffer.address - base, len(values), digest(values))
            for name, (values, buffer) in located.items()
        }
        return described, content.size, digest(content)


class Index:
    """A pack's index, read and checked. It is not mapped, since the file could change or shrink.

    What a loader does not need is read only when asked for: keys, and the labels of rows, which are
    zeros until they are checked. `local` is the file, or a copy of it on this machine.
    """

    def __init__(self, folder: Location, manifest: Manifest, local: Path) -> None:
        self._path, self._manifest = folder / manifest.index_name, manifest
        file = open_member(local)
        assert isinstance(file, File)
        hold(file)
        if not local.exists():
            raise damaged(self._path, "it was deleted while it was being opened")
        if file.size != manifest.index_bytes or not file.size:
            raise damaged(self._path, f"it has {file.size:,} bytes, not {manifest.index_bytes:,}")
        file.stop_read_ahead()
        self._file, self._bytes, self._read = file, allocate(file.size), set[str]()
        self._keys_checked = self._columns_checked = False
        self._has_records = not has_rows(manifest.spec)
        names = ["shard", "offset", "length", "checksum", "stored"] if self._has_records else []
        names += [KEPT] if manifest.root else []
        names += [ROW_GROUP_ID, ROW_GROUP_BYTES] if ROW_GROUP_ID in manifest.columns else []
        names += [HEAD_LENGTH, HEAD_CHECKSUM] if manifest.spec.has_head else []
        names += [name for field in manifest.spec.fields for name in codec_of(field).columns(field)]
        names += [COUNT] if COUNT in manifest.columns else []  # Older packs of arrays lack it.
        self.columns = {name: self._column(name, manifest.samples) for name in names}
        if self._has_records:
            key_offsets = self._column(KEY_OFFSETS, manifest.samples + 1)
            self.keys = Strings(key_offsets, self._column(KEY_BYTES))
            self.check_columns()

    @property
    def file(self) -> File:
        return self._file

    def check_columns(self) -> None:
        if self._columns_checked:
            return
        for name, values in self.columns.items():
            self._load_column(name, values)
        self._check_bounds()
        for field in self._manifest.spec.fields:
            self._add_lists(field)
        self._columns_checked = True

    def _add_lists(self, field: Field) -> None:
        for name in map(field.column, codec_of(field).frame_parts):
            self.columns[name] = self._column(name, int(self.columns[frames_column(name)].sum()))
            self._load_column(name, self.columns[name])
        if not codec_of(field).lists_fit(field, self.columns):
            kind = "frame" if field.timed else "tile"
            raise damaged(self._path, f"a {kind} lies outside its record")

    def _column(self, name: str, count: int | None = None) -> Array:
        column = self._manifest.columns.get(name)
        if column is None or column.type not in _TYPES or count not in (None, column.count):
            raise damaged(self._path, f"the column {name} is missing or has the wrong shape")
        if column.offset + column.count * _TYPES[column.type].itemsize > len(self._bytes):
            raise damaged(self._path, f"the column {name} lies past its end")
        read_only = self._bytes.data.toreadonly()
        return np.frombuffer(read_only, _TYPES[column.type], column.count, column.offset)

    def _read_into(self, offset: int, out: Array) -> None:
        try:
            if self._file.read(offset, out.data) < len(out):
                raise damaged(self._path, "it has been cut short since it was opened")
        except OSError as error:
            raise damaged(self._path, f"it cannot be read: {error.strerror}") from error
        self._file.drop(offset, offset + len(out))  # The page cache would hold a second copy.

    def unchecked_key(self, index: int) -> str:
        """Read one key for an error message, without checking it. A very long key is cut."""
        offsets, data = (self._manifest.columns[name] for name in (KEY_OFFSETS, KEY_BYTES))
        ends, text = np.zeros(2, self.keys.offsets.dtype), bytearray(_LONGEST_NAMED)
        with contextlib.suppress(OSError):
            self._file.read(offsets.offset + index * ends.itemsize, ends.view(np.uint8).data)
            start, stop = (min(max(end, 0), data.count) for end in ends.tolist())
            del text[max(stop - start, 0) :]
            self._file.read(data.offset + start, memoryview(text))
        return text.decode("utf-8", "surrogateescape")

    def _load_column(self, name: str, values: Array) -> None:
        if name not in self._read:
            start = self._manifest.columns[name].offset
            for at in range(start, stop := start + values.nbytes, _READ_BYTES):
                self._read_into(at, self._bytes[at : min(at + _READ_BYTES, stop)])
            self._read.add(name)
        if digest(values.view(np.uint8)) != self._manifest.columns[name].checksum:
            raise damaged(self._path, f"the column {name} does not match its checksum")

    def check_keys(self) -> None:
        if not self._keys_checked:
            self._load_column(KEY_OFFSETS, self.keys.offsets)
            self._load_column(KEY_BYTES, self.keys.data)
            self._keys_checked = True

    def stamps(self) -> Array | None:
        """The column `STAMP`, which the packs of earlier releases lack."""
        if STAMP not in self._manifest.columns:
            return None
        self._load_column(STAMP, values := self._column(STAMP, self._manifest.samples))
        return values.astype(np.uint64, copy=False)

    def record_columns(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The columns that describe the records, and those of them with a value for each frame."""
        spec, columns = self._manifest.spec, dict(self.columns)
        names = [f.column(part) for f in spec.fields for part in codec_of(f).frame_parts]
        lists = {name: columns.pop(name) for name in names}
        for name in ("stored", *([spec.label.name] if spec.label else [])):
            del columns[name]
        return columns, lists

    def check_file(self) -> None:
        state, part = xxhash.xxh3_64(), np.empty(_READ_BYTES, np.uint8)
        for at in range(0, len(self._bytes), _READ_BYTES):
            self._read_into(at, chunk := part[: len(self._bytes) - at])
            state.update(chunk.data)
        if state.hexdigest() != self._manifest.index_checksum:
            raise damaged(self._path, "it does not match its checksum")

    def _check_bounds(self) -> None:
        """A checksum can be forged, so check every number against what it points into."""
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
            if self._manifest.root:
                yield KEPT, HEADER.size, MOST_RECORD_BYTES
            in_shard = rows(KEPT if self._manifest.root else "length")
            yield "offset", 0, shard_bytes[rows("shard")] - in_shard
        if self._manifest.spec.has_head:
            yield HEAD_LENGTH, 0, rows("length")
        if self._has_records and COUNT in self.columns:
            yield COUNT, 0, rows("length")
        if label := self._manifest.spec.label:
            yield label.name, -1, len(self._manifest.classes) - 1
        for field in self._manifest.spec.fields:
            yield from codec_of(field).bounds(field, rows)
