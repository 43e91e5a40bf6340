"""Find where the values of Arrow batches lie in their files, with no parser of either format.

Arrow's own files are read without a copy, so a value's address gives its offset. Parquet's reader
tells nothing of offsets, so each value is searched for in its column's bytes. That finds all of an
uncompressed value, and nearly all of a JPEG or PNG under Snappy or LZ4, which store what they
cannot compress as it is. A place counts only if its bytes equal the value's, so none can be wrong.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash

from forebay._system.reading import File
from forebay._system.remote import Location, RemoteFile, open_file
from forebay._system.sizes import KIB, MIB
from forebay.data.sources.arrow.columns import LeafColumn
from forebay.data.stores.row_groups import binary_values

_PROBE = 32
# A shorter stretch saves little beside its reference, and may well be a part of another value.
_SHORTEST = 256
# Page headers and levels lie between values.
_BETWEEN_VALUES = 64 * KIB
_FARTHEST, _READ_BYTES = 4 * MIB, 4 * MIB


class Stretch(NamedTuple):
    """`size` bytes from `start` in a value, which lie at `offset` in the file."""

    start: int
    offset: int
    size: int


class Place(NamedTuple):
    """The stretches of a value that a file holds as they are."""

    file: Location
    stretches: list[Stretch]


Find: TypeAlias = Callable[[LeafColumn, list[Any]], list[Place | None]]
"""Takes a column and its cells in a batch, and gives the place of each cell that has one."""
FileOf: TypeAlias = Callable[[Any], tuple[Location, int] | None]
"""Takes a buffer that is no part of another, and gives its file and its offset there."""


def outermost(buffer: Any) -> Any:
    while buffer.parent is not None:
        buffer = buffer.parent
    return buffer


def in_buffers(
    batch: Any, file_of: FileOf, column: LeafColumn, cells: list[Any]
) -> list[Place | None]:
    """The places of cells whose buffers were mapped or read from Arrow's own files."""
    values = batch.column(column.path[0])
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    arrays = (binary_values(chunk, column.path[1:]) for chunk in chunks)
    starts = [start for array in arrays for start in _starts(array, file_of)]
    places = [
        Place(start[0], [Stretch(0, start[1], len(cell))])
        if start and isinstance(cell, bytes)
        else None
        for start, cell in zip(starts, cells, strict=True)
    ]
    # The buffers of a compressed file are not the file's bytes, which one value shows.
    for place, cell in zip(places, cells, strict=True):
        if place:
            found = bytearray(len(cell))
            open_file(place.file).read(place.stretches[0].offset, memoryview(found))
            return places if found == cell else [None] * len(cells)
    return places


def _starts(values: Any, file_of: FileOf) -> list[tuple[Location, int] | None]:
    width = {pa.binary(): np.int32, pa.large_binary(): np.int64}.get(values.type)
    data = values.buffers()[2] if width and len(values) else None
    if data is None or not (found := file_of(whole := outermost(data))):
        return [None] * len(values)
    offsets = np.frombuffer(values.buffers()[1], width, len(values) + values.offset)
    first = found[1] + data.address - whole.address
    return [(found[0], first + offset) for offset in offsets[values.offset :].tolist()]


class RowGroupSearch:
    """Finds the cells of one Parquet row group, whose batches it must be given in order."""

    def __init__(self, path: Location, group: Any) -> None:
        self._path, self._group = path, group
        self._searches: dict[LeafColumn, ChunkSearch] = {}

    def __call__(self, column: LeafColumn, cells: list[Any]) -> list[Place | None]:
        if column not in self._searches:
            self._searches[column] = ChunkSearch(open_file(self._path), *self._extent(column))
        search = self._searches[column]
        found = (search.find(cell) if isinstance(cell, bytes) else [] for cell in cells)
        return [Place(self._path, stretches) if stretches else None for stretches in found]

    def _extent(self, column: LeafColumn) -> tuple[int, int]:
        for chunk in chunks_of(self._group, column):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            return start, start + chunk.total_compressed_size
        return 0, 0


def chunks_of(group: Any, column: LeafColumn) -> Iterator[Any]:
    """The metadata of the chunk of a Parquet row group that has a column's bytes, if any."""
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema in (column.name, f"{column.name}.bytes"):
            yield chunk


class ChunkSearch:
    """Searches part of a file for values that come in the file's order, through a small window."""

    def __init__(self, file: File | RemoteFile, start: int, stop: int) -> None:
        self._file, self._stop = file, min(stop, file.size)
        self._window, self._window_start = b"", start
        self._cursor = start
        """The values to come are expected after this offset."""
        self._passed = 0
        """How many bytes of earlier values may lie after the cursor."""
        self._seen: dict[bytes, list[Stretch]] = {}

    def find(self, value: bytes) -> list[Stretch]:
        # A dictionary holds a repeated value only once.
        digest, stretches = xxhash.xxh3_128_digest(value), []
        if digest not in self._seen:
            self._seen[digest] = stretches = self._search(value)
        if stretches:
            longest = max(stretches, key=lambda stretch: stretch.size)
            self._cursor = longest.offset + longest.size
            self._passed = len(value) - longest.start - longest.size
        else:
            self._passed = min(self._passed + len(value), _FARTHEST)
        return self._seen[digest]

    def _search(self, value: bytes) -> list[Stretch]:
        stop = min(self._cursor + self._passed + len(value) + _BETWEEN_VALUES, self._stop)
        self._read_to(stop)
        window, base = self._window, self._window_start
        first, last = self._cursor - base, stop - base
        if (whole := window.find(value, first, last)) >= 0:
            return [Stretch(0, base + whole, len(value))]
        ours, theirs = np.frombuffer(value, np.uint8), np.frombuffer(window, np.uint8)
        stretches: list[Stretch] = []
        done, at, step = 0, 0, _PROBE
        while at + _PROBE <= len(value):
            if (found := window.find(value[at : at + _PROBE], first, last)) >= 0:
                back = _shared(ours[done:at][::-1], theirs[:found][::-1])
                size = back + _shared(ours[at:], theirs[found:])
                if size >= _SHORTEST:
                    stretches.append(Stretch(at - back, base + found - back, size))
                    done = at = at - back + size
                    step = _PROBE
                    continue
            # Growing steps keep a value that is not there cheap. A match is followed backwards.
            at, step = at + step, min(2 * step, max(len(value) // 16, _PROBE))
        return stretches

    def _read_to(self, stop: int) -> None:
        end = self._window_start + len(self._window)
        if stop > end:
            more = bytearray(min(max(stop - end, _READ_BYTES), self._stop - end))
            self._file.read(end, memoryview(more))
            self._window = self._window[self._cursor - self._window_start :] + more
            self._window_start = self._cursor


def _shared(ours: Any, theirs: Any) -> int:
    """The length of the common prefix of two arrays."""
    length = min(len(ours), len(theirs))
    for start in range(0, length, 64 * KIB):
        stop = min(start + 64 * KIB, length)
        differs = ours[start:stop] != theirs[start:stop]
        if differs[at := int(differs.argmax())]:
            return start + at
    return length
