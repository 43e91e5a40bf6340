"""Convert rows for the kernel: centred where that changes no result, and in the cheapest form.

Every kernel is a function of u = scale × x·z + offset(x) + offset(z). A column is centred on its
median unless that would leave fewer zeros, so sparse data stays sparse, or gets sparser.

For the RBF kernel, u is then a small difference of large numbers if a row lies far from the
centre, as where 1e12 stands for a missing value. Where even float64 would lose that difference,
the method is "differences": nothing is centred, and each two rows are subtracted from each other.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forebay._keyed import step
from forebay._system.arrays import Array
from forebay._system.jit import kernel
from forebay._system.sizes import MIB
from forebay.errors import UsageError
from forebay.svm import _centring, _matrix
from forebay.svm._matrix import Csr, Matrix

KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed")
LINEAR, POLY, RBF, SIGMOID, PRECOMPUTED = range(5)
DISTANCES = 5
"""The RBF kernel, from a matrix of squared distances."""

_SAMPLED_ROWS, _SAMPLED_VALUES = 256, 1 << 16
_NARROW, _WIDEST_PANEL, _WIDEST_INDEX = 128, 4096, 1 << 16
DENSE_SHARE = 1 / 8
"""In an inverted index, a column that more of the points have is stored densely."""
# While a tile is converted, each value is held about four times.
_BYTES_A_VALUE = 40
_MOST_CANCELLATION = 1e-7
"""The relative error that a float64 value of the kernel may have. LIBSVM's cache has as much."""


@dataclass(frozen=True)
class Kernel:
    """A kernel function and its parameters."""

    kind: int
    gamma: float = 0.0
    coef0: float = 0.0
    degree: int = 3

    @property
    def scale(self) -> float:
        """The factor of x·z in u. The exponential kernels use u as an exponent of two."""
        if self.kind in (RBF, SIGMOID):
            return 2 * self.gamma / math.log(2)
        return self.gamma if self.kind == POLY else 1.0

    def cancels(self, norm: float) -> bool:
        """Whether float64 products lose the distances between rows with this squared length."""
        return self.kind == RBF and self.scale * norm * 2.0**-52 > _MOST_CANCELLATION

    def offsets(self, norms: Array) -> Array:
        if self.kind == RBF:
            return -self.scale / 2 * norms
        halves = {POLY: self.coef0 / 2, SIGMOID: self.coef0 / math.log(2)}
        return np.full(len(norms), halves.get(self.kind, 0.0))


class RowSet(NamedTuple):
    """Converted points. Without `indptr`, `values` is N×D, or row numbers if precomputed."""

    indptr: Any
    indices: Any
    values: Array
    offsets: Array

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


class InputSpace:
    """The centring and the layout for all rows, chosen from training rows or support vectors."""

    def __init__(self, kernel: Kernel, matrix: Matrix, *, centres: bool, memory: int) -> None:
        self.kernel, self.width = kernel, matrix.shape[1]
        self.shifted, self.shifts = np.empty(0, np.int64), np.empty(0)
        self.used: Array | None = None
        """The non-empty columns of a very wide sparse matrix."""
        self.method, self.cycles, self.filled = "precomputed", 4.0, 1.0
        self.decay = kernel.gamma / math.log(2) if kernel.kind == DISTANCES else 0.0
        if kernel.kind in (PRECOMPUTED, DISTANCES):
            self.norms: Array = np.zeros(len(matrix))
            """The squared length of each row, once it is centred."""
            return
        fitting = _SAMPLED_VALUES // max(_matrix.values_a_row(matrix), 1)
        count = int(min(max(fitting, 8), _SAMPLED_ROWS, len(matrix)))
        sample = _matrix.take(matrix, np.arange(count) * (len(matrix) - 1) // max(count - 1, 1))
        if centres:
            self.shifted, self.shifts = _centring.medians(sample)
        self.norms = self.norms_of(matrix, np.arange(len(matrix)))
        if kernel.cancels(float(self.norms.max())):
            self.method, self.shifted, self.shifts = "differences", self.shifted[:0], np.empty(0)
            self.filled = _matrix.values_a_row(matrix)
            self.cycles = 4 * self.filled + 4
            return
        if isinstance(matrix, Csr) and self.width > _WIDEST_INDEX:
            self.used = np.unique(matrix.indices)
            self.width = len(self.used)
        self.method = "panels"
        indices = self._sparse(sample)[1]
        self.filled = len(indices) / len(sample)
        shares = np.bincount(indices) / len(sample)
        # Cycles for each value of the kernel, as measured with AVX2.
        by_column = np.where(shares > DENSE_SHARE, shares / 4, 3 * shares**2)
        costs = {"index": float(by_column.sum()) + 4}
        stays_sparse = isinstance(matrix, Csr) and 4 * len(matrix) * self.width > memory // 2
        if self.width <= min(max(50 * self.filled, _NARROW), _WIDEST_PANEL) and not stays_sparse:
            costs["panels"] = self.filled / (14 if self.width <= _NARROW else 7)
        if self.width > _NARROW and not stays_sparse and self.used is None:
            costs["product"] = self.width / 12
        self.method = min(costs, key=costs.__getitem__)
        self.cycles = costs[self.method] + 1

    def norms_of(self, matrix: Matrix, rows: Array) -> Array:
        """The squared lengths of some rows once they are centred. They must be finite."""
        norms = np.empty(len(rows))
        step = max(int(_SAMPLED_VALUES // 2 // (_matrix.values_a_row(matrix) + 1)), 1)
        for start in range(0, len(rows), step):
            tile = _matrix.take(matrix, rows[start : start + step])
            norms[start : start + step] = (
                self._centred(tile)[3]
                if isinstance(tile, Csr)
                else _centring.dense_norms(*self._with_shifts(tile))
            )
        _check_finite(norms)
        return norms

    def _with_shifts(self, rows: Array) -> tuple[Array, Array]:
        """Dense rows as float64, and a shift for each column."""
        shifts = np.zeros(max(rows.shape[1], self.shifted.max(initial=-1) + 1))
        shifts[self.shifted] = self.shifts
        return np.ascontiguousarray(rows, float), shifts

    def _centred(self, rows: Matrix) -> tuple[Array, Array, Array, Array]:
        """The three arrays of CSR, and the rows' squared lengths."""
        if not isinstance(rows, Csr):
            return _centring.shift_dense(*self._with_shifts(rows))
        indptr, indices = rows.indptr.astype(np.int64), rows.indices.astype(np.int32)
        values = rows.values.astype(float)
        return _centring.shift_sparse(indptr, indices, values, self.shifted, self.shifts)

    def _sparse(self, rows: Matrix) -> tuple[Array, Array, Array, Array]:
        centred = self._centred(rows)
        indptr, indices, values, norms = centred
        # Columns that the other side lacks count only in the norms.
        if self.used is not None:
            columns = np.searchsorted(self.used, indices).astype(np.int32)
            kept, indices = np.append(self.used, -1)[columns] == indices, columns
        elif rows.shape[1] > self.width and self.method != "differences":
            kept = indices < self.width
        else:
            return centred
        return np.append(0, np.cumsum(kept))[indptr], indices[kept], values[kept], norms

    def convert(self, rows: Matrix, dtype: type) -> RowSet:
        indptr = indices = None
        if self.method != "product":
            indptr, indices, values, norms = self._sparse(rows)
        elif isinstance(rows, Csr) or rows.shape[1] != self.width:
            starts, columns, values, norms = self._sparse(rows)
            values = Csr(starts, columns, values, self.width).dense()
        else:
            values = np.empty(rows.shape, dtype)
            norms = _centring.shift_whole(*self._with_shifts(rows), values)
        _check_finite(norms)
        offsets: Array = self.kernel.offsets(norms).astype(dtype, copy=False)
        return RowSet(indptr, indices, values.astype(dtype, copy=False), offsets)

    def layout_bytes(self, itemsize: int) -> float:
        """Return the bytes that one point takes once it is laid out."""
        sparse = self.filled * (itemsize + 4) * 2
        by_method = {"precomputed": 8, "index": sparse, "differences": sparse + 16}
        return by_method.get(self.method, self.width * itemsize) + itemsize


def _check_finite(norms: Array) -> None:
    if not math.isfinite(norms.max(initial=0)):
        raise UsageError("X holds NaN, infinity, or a value too large to square.")


class PointSet:
    """A matrix's rows in an `InputSpace`, converted once if that fits, and otherwise when read."""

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
        dense_width = space.width if space.method == "product" else 0
        values = max(_matrix.values_a_row(matrix), dense_width, 1)
        self.tile = max(int(min(memory // 4, 8 * MIB) / (_BYTES_A_VALUE * values)), 1)
        """Rows to convert at once."""
        self.tile_bytes = int(self.tile * _BYTES_A_VALUE * values)
        self.stored: Array | None = None
        """A precomputed matrix in RAM, whose rows are the kernel's."""
        if space.method == "precomputed" and is_symmetric and _matrix.is_plain(matrix):
            self.stored = np.asarray(matrix)
        self.converted: RowSet | None = None
        """All rows in float64, if they are held."""
        is_sparse = space.method in ("panels", "index", "differences")
        if holds and is_sparse and 2 * len(matrix) * (12 * space.filled + 16) <= memory:
            self.converted = self.take(np.arange(len(matrix)), np.float64)
            self.nbytes = self.converted.nbytes

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: Array, dtype: type) -> RowSet:
        if self.space.method == "precomputed":
            return RowSet(None, None, rows, np.zeros(len(rows)))
        if self.converted is not None:
            indptr, indices, values = gather(*self.converted[:3], rows, np.empty(0, dtype))
            return RowSet(indptr, indices, values, self.converted.offsets[rows].astype(dtype))
        parts = [
            self.space.convert(_matrix.take(self.matrix, rows[start : start + self.tile]), dtype)
            for start in range(0, max(len(rows), 1), self.tile)
        ]
        return parts[0] if len(parts) == 1 else _joined(parts)

    def hashes(self) -> Array:
        """Return a hash of each row. Two different rows collide with a probability of 2⁻⁶⁴."""
        if self.space.method == "precomputed":
            return np.arange(len(self), dtype=np.uint64)
        if self.converted is not None:
            return _hash(*self.converted[:2], self.converted.values.view(np.uint64))
        return np.concatenate([self._hashes(rows) for rows in _matrix.tiles(len(self), self.tile)])

    def _hashes(self, rows: Array) -> Array:
        indptr, indices, values, _ = self.take(rows, np.float64)
        if indptr is None:
            return np.array([xxhash.xxh3_64_intdigest(row) for row in values], np.uint64)
        return _hash(indptr, indices, values.view(np.uint64))


def _joined(parts: list[RowSet]) -> RowSet:
    values, offsets = (np.concatenate([part[at] for part in parts]) for at in (2, 3))
    if parts[0].indptr is None:
        return RowSet(None, None, values, offsets)
    counts = np.concatenate([np.diff(part.indptr) for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    return RowSet(np.append(0, np.cumsum(counts)), indices, values, offsets)


@kernel
def gather(
    starts: Array, columns: Array, numbers: Array, rows: Array, like: Array
) -> tuple[Array, Array, Array]:
    indptr = np.zeros(len(rows) + 1, np.int64)
    for at in range(len(rows)):
        indptr[at + 1] = indptr[at] + starts[rows[at] + 1] - starts[rows[at]]
    indices, values = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], like.dtype)
    for at in range(len(rows)):
        source, target = np.uint64(starts[rows[at]]), np.uint64(indptr[at])
        for i in range(np.uint64(indptr[at + 1] - indptr[at])):
            indices[target + i], values[target + i] = columns[source + i], numbers[source + i]
    return indptr, indices, values


@kernel
def _hash(indptr: Array, indices: Array, bits: Array) -> Array:
    hashes = np.zeros(len(indptr) - 1, np.uint64)
    for row in range(len(hashes)):
        for at in range(indptr[row], indptr[row + 1]):
            hashes[row] += step(bits[at], np.uint64(indices[at]))
    return hashes
