"""Rows as the kernel sees them: centred where that changes nothing, and in the cheapest form.

Every kernel is a function of u = scale × x·z + offset(x) + offset(z). A column is centred on its
median unless that would leave fewer zeros, so sparse data stays sparse, or gets sparser.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forebay import _simd as simd
from forebay._keyed import step
from forebay._system.arrays import Array
from forebay._system.jit import kernel, leaf
from forebay._system.sizes import MIB
from forebay.errors import UsageError
from forebay.svm import _matrix
from forebay.svm._matrix import Csr, Matrix

KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed")
LINEAR, POLY, RBF, SIGMOID, PRECOMPUTED = range(5)
DISTANCES = 5
"""The RBF kernel, from a matrix of squared distances."""

_SAMPLED_ROWS, _SAMPLED_VALUES = 256, 1 << 16
_NARROW, _WIDEST_PANEL, _WIDEST_INDEX = 128, 4096, 1 << 16
DENSE_SHARE = 1 / 8
"""In an inverted index, a column that more of the points have is stored whole."""
# While a tile is converted, each value is held about four times.
_BYTES_A_VALUE = 40


@dataclass(frozen=True)
class Kernel:
    kind: int
    gamma: float = 0.0
    coef0: float = 0.0
    degree: int = 3

    @property
    def scale(self) -> float:
        """For the exponential kernels, u is a power of two."""
        if self.kind in (RBF, SIGMOID):
            return 2 * self.gamma / math.log(2)
        return self.gamma if self.kind == POLY else 1.0

    def offsets(self, norms: Array) -> Array:
        if self.kind == RBF:
            return -self.scale / 2 * norms
        halves = {POLY: self.coef0 / 2, SIGMOID: self.coef0 / math.log(2)}
        return np.full(len(norms), halves.get(self.kind, 0.0))


class Batch(NamedTuple):
    """Some points. `values` is N×D if there is no `indptr`, or for a precomputed kernel rows."""

    indptr: Any
    indices: Any
    values: Array
    offsets: Array

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


class InputSpace:
    """What is decided from the training rows, or from the support vectors, for all rows."""

    def __init__(self, kernel: Kernel, matrix: Matrix, *, centres: bool, memory: int) -> None:
        self.kernel, self.width = kernel, matrix.shape[1]
        self.shifted, self.shifts = np.empty(0, np.int64), np.empty(0)
        self.used: Array | None = None
        """If most columns are empty, the others."""
        self._largest_norm = 0.0
        self.method, self.cycles, self.filled, self.norm = "precomputed", 4.0, 1.0, 1.0
        self.decay = kernel.gamma / math.log(2) if kernel.kind == DISTANCES else 0.0
        if kernel.kind in (PRECOMPUTED, DISTANCES):
            self.norm = 0.0
            return
        count = int(
            min(max(_SAMPLED_VALUES // max(_matrix.values_a_row(matrix), 1), 8), _SAMPLED_ROWS)
        )
        count = min(count, len(matrix))
        sample = _matrix.take(matrix, np.arange(count) * (len(matrix) - 1) // max(count - 1, 1))
        if centres:
            self.shifted, self.shifts = _medians(sample)
        if isinstance(matrix, Csr) and self.width > _WIDEST_INDEX:
            self.used = np.unique(matrix.indices)
            self.width = len(self.used)
        self.method = "panels"
        _, indices, _, norms = self._sparse(sample)
        self.filled, self.norm = len(indices) / len(sample), float(np.sort(norms)[count // 2])
        shares = np.bincount(indices) / len(sample)
        # Cycles for each value of the kernel, as measured with AVX2.
        costs = {
            "index": float(np.where(shares > DENSE_SHARE, shares / 4, 3 * shares**2).sum()) + 4
        }
        stays_sparse = isinstance(matrix, Csr) and 4 * len(matrix) * self.width > memory // 2
        if self.width <= min(max(50 * self.filled, _NARROW), _WIDEST_PANEL) and not stays_sparse:
            costs["panels"] = self.filled / (14 if self.width <= _NARROW else 7)
        if self.width > _NARROW and not stays_sparse and self.used is None:
            costs["product"] = self.width / 12
        self.method = min(costs, key=costs.__getitem__)
        self.cycles = costs[self.method] + 1

    def _sparse(self, rows: Matrix) -> tuple[Array, Array, Array, Array]:
        if isinstance(rows, Csr):
            parts = (
                rows.indptr.astype(np.int64),
                rows.indices.astype(np.int32),
                rows.values.astype(float),
            )
            found = _shift_sparse(*parts, self.shifted, self.shifts)
        else:
            shifts = np.zeros(max(rows.shape[1], self.shifted.max(initial=-1) + 1))
            shifts[self.shifted] = self.shifts
            found = _shift_dense(np.ascontiguousarray(rows, float), shifts)
        indptr, indices, values, norms = found
        # Columns that the other side lacks count only in the norms.
        if self.used is not None:
            places = np.searchsorted(self.used, indices).astype(np.int32)
            kept, indices = np.append(self.used, -1)[places] == indices, places
        elif rows.shape[1] > self.width:
            kept = indices < self.width
        else:
            return found
        return np.append(0, np.cumsum(kept))[indptr], indices[kept], values[kept], norms

    def convert(self, rows: Matrix, dtype: type) -> Batch:
        indptr = indices = None
        if self.method != "product":
            indptr, indices, values, norms = self._sparse(rows)
        elif isinstance(rows, Csr) or rows.shape[1] != self.width:
            starts, columns, values, norms = self._sparse(rows)
            values = Csr(starts, columns, values, self.width).dense()
        else:
            shifts, values = np.zeros(self.width), np.empty(rows.shape, dtype)
            shifts[self.shifted] = self.shifts
            norms = _shift_whole(np.ascontiguousarray(rows, float), shifts, values)
        if not math.isfinite(largest := norms.max(initial=0)):
            raise UsageError("X holds NaN, infinity, or a value too large to square.")
        self._largest_norm = max(self._largest_norm, float(largest))
        offsets: Array = self.kernel.offsets(norms).astype(dtype, copy=False)
        return Batch(indptr, indices, values.astype(dtype, copy=False), offsets)

    def cancellation(self, dtype: type) -> float:
        """The relative error of an RBF kernel between the farthest of the rows converted so far.

        Their distance is a small difference of large numbers, as where 999999 means "missing".
        """
        size = self.kernel.scale * self._largest_norm * (self.kernel.kind == RBF)
        return size * 2.0 ** (-23 if dtype is np.float32 else -52)

    def layout_bytes(self, itemsize: int) -> float:
        """What a point takes once it is laid out."""
        each = {"precomputed": 8, "index": self.filled * (itemsize + 4) * 2}
        return each.get(self.method, self.width * itemsize) + itemsize


class Points:
    """A matrix in a space. It is converted once if that fits in `memory`, and else when read."""

    def __init__(
        self,
        matrix: Matrix,
        space: InputSpace,
        memory: int,
        *,
        holds: bool = True,
        is_symmetric: bool = False,
    ) -> None:
        self.matrix, self.space, self.nbytes = matrix, space, 0
        values = max(_matrix.values_a_row(matrix), space.width * (space.method == "product"), 1)
        self.tile = max(int(min(memory // 4, 8 * MIB) / (_BYTES_A_VALUE * values)), 1)
        """Rows to convert at once."""
        self.stored: Array | None = None
        """A precomputed matrix in RAM, whose rows are the kernel's."""
        if space.method == "precomputed" and is_symmetric and _matrix.is_plain(matrix):
            self.stored = np.asarray(matrix)
        self._held: Batch | None = None
        if (
            holds
            and space.method in ("panels", "index")
            and 2 * len(matrix) * (12 * space.filled + 16) <= memory
        ):
            self._held = self.take(np.arange(len(matrix)), np.float64)
            self.nbytes = self._held.nbytes

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: Array, dtype: type) -> Batch:
        if self.space.method == "precomputed":
            return Batch(None, None, rows, np.zeros(len(rows)))
        if self._held is not None:
            indptr, indices, values = _gather(*self._held[:3], rows, np.empty(0, dtype))
            return Batch(indptr, indices, values, self._held.offsets[rows].astype(dtype))
        parts = [
            self.space.convert(_matrix.take(self.matrix, rows[start : start + self.tile]), dtype)
            for start in range(0, max(len(rows), 1), self.tile)
        ]
        return parts[0] if len(parts) == 1 else _joined(parts)

    def hashes(self) -> Array:
        """Equal for equal rows, and but for a chance of 2⁻⁶⁴ different for any other two."""
        if self.space.method == "precomputed":
            return np.arange(len(self), dtype=np.uint64)
        if self._held is not None:
            return _hash(*self._held[:2], self._held.values.view(np.uint64))
        return np.concatenate([self._hashes(rows) for rows in _matrix.tiles(len(self), self.tile)])

    def _hashes(self, rows: Array) -> Array:
        indptr, indices, values, _ = self.take(rows, np.float64)
        if indptr is None:
            return np.array([xxhash.xxh3_64_intdigest(row) for row in values], np.uint64)
        return _hash(indptr, indices, values.view(np.uint64))


def _joined(parts: list[Batch]) -> Batch:
    values, offsets = (np.concatenate([part[at] for part in parts]) for at in (2, 3))
    if parts[0].indptr is None:
        return Batch(None, None, values, offsets)
    counts = np.concatenate([np.diff(part.indptr) for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    return Batch(np.append(0, np.cumsum(counts)), indices, values, offsets)


def _medians(sample: Matrix) -> tuple[Array, Array]:
    """The columns that have their median more often than zero, and those medians."""
    columns = np.arange(sample.shape[1]) if not isinstance(sample, Csr) else np.empty(0, int)
    if isinstance(sample, Csr):
        seen, counts = np.unique(sample.indices, return_counts=True)
        columns = seen[2 * counts > len(sample)].astype(np.int64)
        kept = np.isin(sample.indices, columns)
        indptr = np.append(0, np.cumsum(kept))[sample.indptr]
        places = np.searchsorted(columns, sample.indices[kept])
        sample = Csr(indptr, places, sample.values[kept], len(columns)).dense()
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
def _shift_whole(rows: Array, shifts: Array, out: Array) -> Array:
    norms, line = np.empty(len(rows)), np.empty(len(shifts))
    for row in range(len(rows)):
        source, target = rows[row], out[row]
        for column in range(len(shifts)):
            target[column] = line[column] = source[column] - shifts[column]
        norms[row] = _square(line)
    return norms


@kernel
def _shift_dense(rows: Array, shifts: Array) -> tuple[Array, Array, Array, Array]:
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
def _shift_sparse(
    starts: Array, columns: Array, numbers: Array, shifted: Array, shifts: Array
) -> tuple[Array, Array, Array, Array]:
    rows = len(starts) - 1
    indptr, norms = np.zeros(rows + 1, np.int64), np.zeros(rows)
    size = len(numbers) + rows * len(shifts) + 1
    indices, values, count = np.empty(size, np.int32), np.empty(size), 0
    for row in range(rows):
        at, other, stop = starts[row], 0, starts[row + 1]
        while at < stop or other < len(shifts):
            own = columns[at] if at < stop else 1 << 40
            column, value = min(own, shifted[other] if other < len(shifts) else own), 0.0
            if own == column:
                value, at = numbers[at], at + 1
            if other < len(shifts) and shifted[other] == column:
                value, other = value - shifts[other], other + 1
            indices[count], values[count] = column, value
            count += value != 0
            norms[row] += value * value
        indptr[row + 1] = count
    return indptr, indices[:count].copy(), values[:count].copy(), norms


@kernel
def _gather(
    starts: Array, columns: Array, numbers: Array, rows: Array, like: Array
) -> tuple[Array, Array, Array]:
    indptr = np.zeros(len(rows) + 1, np.int64)
    for at in range(len(rows)):
        indptr[at + 1] = indptr[at] + starts[rows[at] + 1] - starts[rows[at]]
    indices, values = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], like.dtype)
    for at in range(len(rows)):
        source, target = np.uint64(starts[rows[at]]), np.uint64(indptr[at])
        for item in range(np.uint64(indptr[at + 1] - indptr[at])):
            indices[target + item], values[target + item] = (
                columns[source + item],
                numbers[source + item],
            )
    return indptr, indices, values


@kernel
def _hash(indptr: Array, indices: Array, bits: Array) -> Array:
    hashes = np.zeros(len(indptr) - 1, np.uint64)
    for row in range(len(hashes)):
        for at in range(indptr[row], indptr[row + 1]):
            hashes[row] += step(bits[at], np.uint64(indices[at]))
    return hashes
