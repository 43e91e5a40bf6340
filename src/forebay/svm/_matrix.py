"""Read the caller's dense, memory-mapped or CSR matrix without ever copying all of it."""

import itertools
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel
from forebay._system.sizes import MIB

_WINDOW = 2 * MIB
"""Reading one byte of a mapped file can make this much resident: the huge page that holds it."""


@dataclass(frozen=True, eq=False)
class Csr:
    """A sparse matrix with sorted columns in each row. It avoids scipy's slow import."""

    indptr: Array
    indices: Array
    values: Array
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.width

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def dense(self) -> Array:
        out = np.zeros(self.shape)
        out[np.repeat(np.arange(len(self)), np.diff(self.indptr)), self.indices] = self.values
        return out


Matrix: TypeAlias = Csr | Array


def _mapping(matrix: Matrix) -> mmap.mmap | None:
    """The file's mapping behind an array, unless it holds private changes."""
    base: object = matrix
    while isinstance(base, np.ndarray) and getattr(base, "mode", None) != "c":
        base = base.base
    return base if isinstance(base, mmap.mmap) else None


def is_mapped(matrix: Matrix) -> bool:
    return _mapping(matrix) is not None


def window_bytes(matrix: Matrix) -> int:
    """The most of a mapped file that is resident while one thread is in `take`."""
    return 0 if (mapping := _mapping(matrix)) is None else min(len(mapping), _WINDOW)


def is_plain(matrix: Matrix) -> bool:
    """Whether it is an ordinary array of floats in RAM, which a kernel can read in place."""
    if not isinstance(matrix, np.ndarray) or is_mapped(matrix):
        return False
    return matrix.flags.c_contiguous and matrix.dtype in (np.float64, np.float32)


def take(matrix: Matrix, rows: Array) -> Matrix:
    """A copy of some rows."""
    if isinstance(matrix, Csr):
        indptr, positions = positions_of(matrix.indptr, rows)
        return Csr(indptr, matrix.indices[positions], matrix.values[positions], matrix.width)
    if (mapping := _mapping(matrix)) is None or not len(rows) * matrix.shape[1]:
        return matrix[rows]
    # A mapped file is read one window at a time, and each is released before the next is touched.
    taken, order = np.empty((len(rows), matrix.shape[1]), matrix.dtype), np.argsort(rows)
    rows, (row_stride, column_stride) = rows[order].astype(np.int64), matrix.strides
    offsets = matrix.ctypes.data + rows * row_stride, np.arange(matrix.shape[1]) * column_stride
    step = 1 if abs(row_stride) >= abs(column_stride) else -1  # Fortran order goes by columns.
    plain = np.asarray(matrix)
    for block in _blocks(*offsets[::step]):
        part, columns = block[::step]
        taken[order[part], columns] = plain[rows[part], columns]
        mapping.madvise(mmap.MADV_DONTNEED)
    return taken


def _blocks(outer: Array, inner: Array) -> Iterator[tuple[slice, slice]]:
    """Split the addresses `outer[i] + inner[j]` into blocks that each lie within one window."""
    firsts, lasts = (outer + inner[0]) // _WINDOW, (outer + inner[-1]) // _WINDOW
    for run in _runs(firsts + lasts):
        if firsts[run.start] == lasts[run.start]:
            yield run, slice(None)
        else:
            yield from ((run, part) for part in _runs((outer[run.start] + inner) // _WINDOW))


def _runs(values: Array) -> Iterator[slice]:
    ends = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return itertools.starmap(slice, itertools.pairwise(ends))


@kernel
def positions_of(indptr: Array, rows: Array) -> tuple[Array, Array]:
    """Return the `indptr` of some rows, and the position of each of their values."""
    starts = np.zeros(len(rows) + 1, np.int64)
    for at in range(len(rows)):
        starts[at + 1] = starts[at] + indptr[rows[at] + 1] - indptr[rows[at]]
    positions = np.empty(starts[-1], np.int64)
    for at in range(len(rows)):
        for step in range(starts[at + 1] - starts[at]):
            positions[starts[at] + step] = indptr[rows[at]] + step
    return starts, positions


def values_a_row(matrix: Matrix) -> float:
    return len(matrix.values) / max(len(matrix), 1) if isinstance(matrix, Csr) else matrix.shape[1]


def tiles(count: int, size: int) -> Iterator[Array]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def variance(matrix: Matrix, size: int) -> float:
    """Return the variance of all values, zeros included, reading `size` rows at a time."""
    if isinstance(matrix, Csr):
        count, values = len(matrix) * matrix.width, matrix.values
        mean = values.sum(dtype=float) / count
        spread = (count - len(values)) * mean**2
        for start in range(0, len(values), step := MIB // 16):
            spread += np.square(values[start : start + step].astype(float) - mean).sum()
        return float(spread / count)
    parts = (np.asarray(take(matrix, rows), float) for rows in tiles(len(matrix), size))
    sizes, means, spreads = np.array([(part.size, part.mean(), part.var()) for part in parts]).T
    mean = np.average(means, weights=sizes)
    return float(np.average(spreads + (means - mean) ** 2, weights=sizes))
