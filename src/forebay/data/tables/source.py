"""A table as a source of rows for a pack, which may be far larger than memory.

A pack's rows are shuffled, and a table can only be read in order. So the encoded rows are staged
in a file, then dealt into buckets of neighbouring positions, each small enough to sort in memory.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from forebay._keyed import permute, unpermute
from forebay._system.arrays import Array
from forebay._system.atomic import writing
from forebay._system.remote import Location
from forebay._system.terminal import Progress
from forebay.data.tables.encoder import RowEncoder
from forebay.data.tables.expander import stored_spec
from forebay.data.tables.schema import TableSpec
from forebay.data.tables.table import Table, release_memory

# The memory needed to compute a row's position, besides the row itself.
_PLANNING_BYTES = 64


class TableRows:
    """A table's encoded rows, staged in a file and read back in the pack's order."""

    kind = "table"
    labels: Array | None = None

    def __init__(self, spec: TableSpec, file: IO[bytes], chunk_bytes: int) -> None:
        self.classes, self.table = spec.classes, spec.texts()
        self.spec = stored_spec(spec)
        self.samples = 0
        self._type = np.dtype(
            [(field.name, field.dtype, field.shape) for field in self.spec.fields]
        )
        self.rows_at_once = max(4 * chunk_bytes // (self._type.itemsize + _PLANNING_BYTES), 1)
        self.slice_bytes = self.rows_at_once * self._type.itemsize
        self._file, self._state = file, xxhash.xxh3_128(json.dumps(self.table).encode())
        self._dealt = False
        self._bucket: tuple[int, Array] | None = None

    def append(self, x: Array, y: Array | None) -> None:
        rows = np.empty(len(x), self._type)
        rows["x"], rows["y"] = x, y
        self._file.write(data := rows.tobytes())
        self._state.update(data)
        self.samples += len(rows)

    def fingerprint(self) -> str:
        return self._state.hexdigest()

    def _read(self, start: int, count: int) -> Array:
        self._file.seek(start * self._type.itemsize)
        return np.frombuffer(self._file.read(count * self._type.itemsize), self._type)

    def _deal(self) -> None:
        """Write the buckets after the staged rows. Each holds its samples in ascending order."""
        size = self.rows_at_once
        ends = self.samples + np.arange(0, self.samples, size)
        for start in range(0, self.samples, size):
            rows = self._read(start, min(size, self.samples - start))
            buckets = permute(0, start + np.arange(len(rows)), self.samples) // size
            order = np.argsort(buckets, kind="stable")
            numbers, firsts = np.unique(buckets[order], return_index=True)
            for number, part in zip(numbers, np.split(rows[order], firsts[1:]), strict=True):
                self._file.seek(int(ends[number]) * self._type.itemsize)
                self._file.write(part.tobytes())
                ends[number] += len(part)
        self._dealt = True

    def _sorted(self, number: int) -> Array:
        if self._bucket is None or self._bucket[0] != number:
            start = number * self.rows_at_once
            positions = np.arange(start, min(start + self.rows_at_once, self.samples))
            rows = np.empty(len(positions), self._type)
            ascending = np.argsort(unpermute(0, positions, self.samples))
            rows[ascending] = self._read(self.samples + start, len(positions))
            self._bucket = number, rows
        return self._bucket[1]

    def rows(self, indices: Array) -> list[Array]:
        if not self._dealt:
            self._deal()
        buckets, within = np.divmod(permute(0, indices, self.samples), self.rows_at_once)
        rows = np.empty(len(indices), self._type)
        for number in np.unique(buckets).tolist():
            rows[buckets == number] = self._sorted(number)[within[buckets == number]]
        return [rows["x"], rows["y"]]


@contextlib.contextmanager
def staged(
    table: Table, spec: TableSpec, label_map: Mapping[str, str], beside: Location
) -> Iterator[TableRows]:
    """Stage the table's labelled rows in a temporary file on the disk that will hold `beside`."""
    with writing(beside):
        candidates = (beside, *beside.absolute().parents) if isinstance(beside, Path) else ()
        folder = next((path for path in candidates if path.is_dir()), None)
        with tempfile.TemporaryFile(dir=folder) as file:
            source = TableRows(spec, file, table.chunk_bytes)
            with Progress("Encoding", None, "rows") as progress:
                for encoded in RowEncoder(spec, label_map).encode(table, labelled=True):
                    source.append(encoded.x, encoded.y)
                    progress.advance(len(encoded.x))
            release_memory()
            yield source
    release_memory()
