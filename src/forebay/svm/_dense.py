"""Products of dense, wide rows with points that are laid out once.

A round needs a few dozen rows against all points. BLAS would rearrange all the points for each such
product, which weighs more the faster the CPU multiplies. Here the points are kept in *groups*, each
stored column by column, and six rows against one group keep all of their sums in registers. Each
product is summed in one fixed order, whatever else is computed with it.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import codegen, config

from forebay import _simd as simd
from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf

# These are the features that numba compiles for and files its cache under. They are not this CPU's
# if NUMBA_CPU_NAME is set, and compiled code must agree with Python about a group's size.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES.split(",")

_GROUP_BYTES = 256 if HAS_AVX512 else 64
"""One column of a group. Six rows' sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16."""
_ROWS, _LINE_BYTES = 6, 64
# A slab of a group's columns stays in the first cache, and that slab of many rows in the second.
_SLAB, _CACHED_ROWS = 256, 32 * _ROWS


def shape_for(points: int, width: int, dtype: type) -> tuple[int, int]:
    """The shape of the groups for a multiple of `PANEL` points."""
    lanes = _GROUP_BYTES // np.dtype(dtype).itemsize
    return points // lanes, width * lanes


def fill(values: Array, groups: Array, first: int) -> None:
    """Write rows into the groups, as the points from `first` on."""
    _fill(values, groups, first, _GROUP_BYTES // groups.itemsize)


def products(rows: Array, groups: Array, first: int, count: int) -> Array:
    """`rows @ points[first : first + count].T`, for whole panels of points."""
    lanes = _GROUP_BYTES // groups.itemsize
    part = groups[first // lanes : (first + count) // lanes]
    out = np.zeros((-(-len(rows) // _ROWS) * _ROWS, len(part) * lanes), groups.dtype)
    _add_products(rows, part, out)
    return out[: len(rows)]


@simd.intrinsic
def _load(typing: Any, array: Any, start: Any) -> Any:
    """Load one value for each point of a group."""
    lanes = types.IntegerLiteral(8 * _GROUP_BYTES // array.dtype.bitwidth)
    signature, build = simd.build_load(array, lanes, array.dtype)
    return signature.return_type(array, types.intp), build


@leaf
def _fill(values: Array, groups: Array, first: int, lanes: int) -> None:
    for row in range(len(values)):
        source, target = values[row], groups[(first + row) // lanes][(first + row) % lanes :]
        for column in range(len(source)):
            target[np.uint64(column * lanes)] = source[column]


@leaf
def _add_products(rows: Array, groups: Array, out: Array) -> None:
    width, lanes = rows.shape[1], out.shape[1] // len(groups)
    for first in range(0, len(rows), _CACHED_ROWS):
        for start in range(0, width, _SLAB):
            for number in range(len(groups)):
                for row in range(first, min(first + _CACHED_ROWS, len(rows)), _ROWS):
                    sums = _six(rows, row, groups[number], lanes, start, min(start + _SLAB, width))
                    for at in range(_ROWS):
                        line = out[row + at]
                        simd.store(line, number * lanes, _load(line, number * lanes) + sums[at])


@inline
def _six(rows: Array, row: int, group: Array, lanes: int, start: int, stop: int) -> Any:
    """Sum six rows' products over some columns. Past the last row, that row is repeated."""
    last = len(rows) - 1
    u, v, w = rows[row], rows[min(row + 1, last)], rows[min(row + 2, last)]
    x, y, z = rows[min(row + 3, last)], rows[min(row + 4, last)], rows[min(row + 5, last)]
    a = b = c = d = e = f = simd.splat(_load(group, 0), 0)
    # The next group is fetched meanwhile. Successive rows take turns at a column's cache lines.
    ahead = (
        len(group) + row // _ROWS % (_GROUP_BYTES // _LINE_BYTES) * _LINE_BYTES // group.itemsize
    )
    for at in range(np.uint64(start), np.uint64(stop)):
        place = np.int64(at) * lanes
        simd.prefetch(group, place + ahead)
        column = _load(group, place)
        a, b, c = column * u[at] + a, column * v[at] + b, column * w[at] + c
        d, e, f = column * x[at] + d, column * y[at] + e, column * z[at] + f
    return a, b, c, d, e, f
