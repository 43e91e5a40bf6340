"""Products of dense rows that are rounded to 16-bit integers, at twice the speed of float32.

Products are summed in integers over a *slab* of columns, and in float32 from slab to slab. Each row
is scaled so that the norm of its longest slab is just below the root of 2³¹, so no sum overflows.
A product is then off by at most about 1e-5 of the two norms, and by less if the rows are wide.
"""

from typing import Any

import numpy as np

from forebay import _simd as simd
from forebay import _simd16
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel, leaf
from forebay.svm._dense import HAS_AVX512

# Six rows against this many points fill twelve registers.
_POINTS = 32 if HAS_AVX512 else 16
_LANES, _ROWS, _CACHED_POINTS = 2 * _POINTS, 6, 128
_SLAB = 128
_NORM, _LARGEST = 46_000.0, 32_767.0


@kernel
def rounded(values: Array) -> tuple[Array, Array]:
    """Round rows to pairs of 16-bit integers, padded to full groups. Also return their units."""
    count, width = -(-len(values) // _ROWS) * _ROWS, values.shape[1]
    pairs, units = np.zeros((count, (width + 1) // 2), np.int32), np.zeros(count, np.float32)
    for row in range(len(values)):
        source, target = values[row], pairs[row].view(np.int16)
        norm = largest = 0.0
        for start in range(0, width, _SLAB):
            sizes = _sizes(source[start : start + _SLAB])
            norm, largest = max(norm, sizes[0]), max(largest, sizes[1])
        # Rounding may add half a unit to each value.
        units[row] = max(norm / (_NORM - np.sqrt(_SLAB) / 2), largest / _LARGEST, 1e-30)
        factor = np.float32(1) / units[row]
        for at in range(width):
            target[at] = np.int32(np.rint(source[at] * factor))
    return pairs, units


@inline
def _sizes(row: Array) -> tuple[float, float]:
    """Return the row's norm, and the largest norm of a lane, which bounds its largest value."""
    lanes, tail = simd.zeros(16), len(row) // 16 * 16
    for at in range(0, tail, 16):
        lanes = simd.load(row, at, 16) * simd.load(row, at, 16) + lanes
    total = most = 0.0
    for lane in range(16):
        square = simd.lane(lanes, lane)
        square += row[tail + lane] ** 2 if tail + lane < len(row) else 0.0
        total, most = total + square, max(most, square)
    return np.sqrt(total), np.sqrt(most)


def lay_out(values: Array) -> tuple[Array, Array]:
    """Round a multiple of `PANEL` points, and interleave their pairs for `products`."""
    pairs, units = rounded(values)
    groups = pairs[: len(values)].reshape(-1, _POINTS, pairs.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(groups).reshape(len(groups), -1).view(np.int16), units


def products(rows: tuple[Array, Array], points: tuple[Array, Array]) -> Array:
    out = np.zeros((len(rows[0]), len(points[0]) * _POINTS), np.float32)
    _products(*rows, *points, out)
    return out


@leaf
def _products(rows: Array, units: Array, points: Array, point_units: Array, out: Array) -> None:
    step = _CACHED_POINTS // _POINTS
    for first in range(0, len(points), step):
        for row in range(0, len(rows), _ROWS):
            for number in range(first, min(first + step, len(points))):
                start = number * _POINTS
                for pair in range(0, rows.shape[1], _SLAB // 2):
                    stop = min(pair + _SLAB // 2, rows.shape[1])
                    for at, sums in enumerate(_group(rows[row:], points[number], pair, stop)):
                        line = out[row + at]
                        simd.store(
                            line, start, simd.as_floats(sums) + simd.load(line, start, _POINTS)
                        )
                unit = simd.load(point_units, start, _POINTS)
                for at in range(row, row + _ROWS):
                    line = out[at]
                    simd.store(line, start, simd.load(line, start, _POINTS) * unit * units[at])


@inline
def _group(rows: Array, points: Array, start: int, stop: int) -> Any:
    a = b = c = d = e = f = _simd16.dot_packed(_simd16.load(points, 0, _LANES), 0)
    for at in range(np.uint64(start), np.uint64(stop)):
        pairs = _simd16.load(points, np.int64(at) * _LANES, _LANES)
        a, b = (
            a + _simd16.dot_packed(pairs, rows[0, at]),
            b + _simd16.dot_packed(pairs, rows[1, at]),
        )
        c, d = (
            c + _simd16.dot_packed(pairs, rows[2, at]),
            d + _simd16.dot_packed(pairs, rows[3, at]),
        )
        e, f = (
            e + _simd16.dot_packed(pairs, rows[4, at]),
            f + _simd16.dot_packed(pairs, rows[5, at]),
        )
    return a, b, c, d, e, f
