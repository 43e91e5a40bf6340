"""Subtract a shift from some columns of dense or sparse rows, and measure the rows that result.

A *norm* here is a row's squared length after the shift.
"""

import numpy as np

from forebay import _simd as simd
from forebay._system.arrays import Array
from forebay._system.jit import kernel, leaf
from forebay.svm._matrix import Csr, Matrix


def medians(sample: Matrix) -> tuple[Array, Array]:
    """Return the columns in which the median is more common than zero, and their medians."""
    columns = np.arange(sample.shape[1]) if not isinstance(sample, Csr) else np.empty(0, int)
    if isinstance(sample, Csr):
        seen, counts = np.unique(sample.indices, return_counts=True)
        columns = seen[2 * counts > len(sample)].astype(np.int64)
        kept = np.isin(sample.indices, columns)
        indptr = np.append(0, np.cumsum(kept))[sample.indptr]
        positions = np.searchsorted(columns, sample.indices[kept])
        sample = Csr(indptr, positions, sample.values[kept], len(columns)).dense()
    medians = np.sort(sample, axis=0)[(len(sample) - 1) // 2].astype(float)
    helps = (sample == medians).sum(axis=0) > (sample == 0).sum(axis=0)
    return columns[helps], medians[helps]


@leaf
def _square(row: Array) -> float:
    sums = simd.widen(simd.zeros(16))
    for at in range(0, len(row) - 15, 16):
        sums = simd.load(row, at, 16) * simd.load(row, at, 16) + sums
    total = 0.0
    for lane in range(16):
        total += simd.lane(sums, lane)
    for at in range(len(row) // 16 * 16, len(row)):
        total += row[at] * row[at]
    return total


@kernel
def shift_whole(rows: Array, shifts: Array, out: Array) -> Array:
    norms, line = np.empty(len(rows)), np.empty(len(shifts))
    for row in range(len(rows)):
        source, target = rows[row], out[row]
        for column in range(len(shifts)):
            target[column] = line[column] = source[column] - shifts[column]
        norms[row] = _square(line)
    return norms


@kernel
def shift_dense(rows: Array, shifts: Array) -> tuple[Array, Array, Array, Array]:
    indptr, norms = np.zeros(len(rows) + 1, np.int64), np.zeros(len(rows))
    size = len(rows) * len(shifts) + 1
    indices, values, count = np.empty(size, np.int32), np.empty(size), 0
    for row in range(len(rows)):
        for column in range(len(shifts)):
            value = (rows[row, column] if column < rows.shape[1] else 0.0) - shifts[column]
            indices[np.uint64(count)], values[np.uint64(count)] = column, value
            count += value != 0
        indptr[row + 1] = count
        for at in range(indptr[row], count):
            norms[row] += values[at] * values[at]
    return indptr, indices[:count].copy(), values[:count].copy(), norms


@kernel
def shift_sparse(
    starts: Array, columns: Array, numbers: Array, shifted: Array, shifts: Array
) -> tuple[Array, Array, Array, Array]:
    rows = len(starts) - 1
    indptr, norms = np.zeros(rows + 1, np.int64), np.zeros(rows)
    size = len(numbers) + rows * len(shifts) + 1
    indices, values, count = np.empty(size, np.int32), np.empty(size), 0
    for row in range(rows):
        at, cursor, stop = starts[row], 0, starts[row + 1]
        while at < stop or cursor < len(shifts):
            stored = columns[at] if at < stop else 1 << 40
            column, value = min(stored, shifted[cursor] if cursor < len(shifts) else stored), 0.0
            if stored == column:
                value, at = numbers[at], at + 1
            if cursor < len(shifts) and shifted[cursor] == column:
                value, cursor = value - shifts[cursor], cursor + 1
            indices[count], values[count] = column, value
            count += value != 0
            norms[row] += value * value
        indptr[row + 1] = count
    return indptr, indices[:count].copy(), values[:count].copy(), norms


@kernel
def dense_norms(rows: Array, shifts: Array) -> Array:
    """Return each row's norm. `shifts` has an entry for each column, and may have more."""
    norms, line = np.empty(len(rows)), -shifts
    for row in range(len(rows)):
        source = rows[row]
        for column in range(len(source)):
            line[column] = source[column] - shifts[column]
        norms[row] = _square(line)
    return norms
