"""The caller's rows as they come: dense, memory-mapped or CSR. Nothing here copies all of them."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel


@dataclass(frozen=True, eq=False)
class Csr:
    """Each row's columns are sorted. scipy has this too, and takes long to import."""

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


def is_plain(matrix: Matrix) -> bool:
    """Whether it is an ordinary array of floats in RAM, which a kernel can read in place."""
    if not isinstance(matrix, np.ndarray) or is_mapped(matrix):
        return False
    return matrix.flags.c_contiguous and matrix.dtype in (np.float64, np.float32)


def take(matrix: Matrix, rows: Array) -> Matrix:
    """A copy of some rows."""
    if isinstance(matrix, Csr):
        indptr, places = places_of(matrix.indptr, rows)
        return Csr(indptr, matrix.indices[places], matrix.values[places], matrix.width)
    if (mapping := _mapping(matrix)) is None or matrix.strides[0] <= 0:
        return matrix[rows]
    # The kernel maps many pages around each that is touched, so they are let go as it goes.
    taken = np.empty((len(rows), matrix.shape[1]), matrix.dtype)
    groups = np.cumsum(
        np.abs(np.diff(rows, prepend=0)).clip(max=(1 << 18) // matrix.strides[0] + 1)
    )
    ends = np.flatnonzero(np.diff(groups * matrix.strides[0] >> 20)) + 1
    for start, stop in zip([0, *ends], [*ends, len(rows)], strict=True):
        taken[start:stop] = matrix[rows[start:stop]]
        mapping.madvise(mmap.MADV_DONTNEED)
    return taken


@kernel
def places_of(indptr: Array, rows: Array) -> tuple[Array, Array]:
    """The `indptr` of some rows, and where each of their values lies."""
    starts = np.zeros(len(rows) + 1, np.int64)
    for at in range(len(rows)):
        starts[at + 1] = starts[at] + indptr[rows[at] + 1] - indptr[rows[at]]
    places = np.empty(starts[-1], np.int64)
    for at in range(len(rows)):
        for step in range(starts[at + 1] - starts[at]):
            places[starts[at] + step] = indptr[rows[at]] + step
    return starts, places


def values_a_row(matrix: Matrix) -> float:
    return len(matrix.values) / max(len(matrix), 1) if isinstance(matrix, Csr) else matrix.shape[1]


def tiles(count: int, size: int) -> Iterator[Array]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def variance(matrix: Matrix, size: int) -> float:
    """Of all values, zeros included."""
    if isinstance(matrix, Csr):
        count, values = len(matrix) * matrix.width, matrix.values
        mean = values.sum(dtype=float) / count
        spread = np.square(values - mean).sum() + (count - len(values)) * mean**2
        return float(spread / count)
    parts = (np.asarray(take(matrix, rows), float) for rows in tiles(len(matrix), size))
    sizes, means, spreads = np.array([(part.size, part.mean(), part.var()) for part in parts]).T
    mean = np.average(means, weights=sizes)
    return float(np.average(spreads + (means - mean) ** 2, weights=sizes))
