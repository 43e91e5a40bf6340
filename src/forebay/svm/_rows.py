"""The loops that compute rows of a kernel matrix, in float32 or float64.

A *panel* is 64 points, stored column by column. One row against a panel is a vector multiply-add
for each of the row's values that is not zero, with all 64 sums in registers. Each value of the
kernel, and each sum over rows, is computed in one fixed order, so threads change no bit.
`bias` holds the offsets (see `_points`) of the columns' points, and `offsets` those of the batch.
"""

from typing import Any

import numpy as np

from forebay import _simd as simd
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel, leaf
from forebay.svm._points import DENSE_SHARE, LINEAR, POLY, RBF, SIGMOID

PANEL = 64

_LANES = 32
_SATURATED = 100.0
# Rows that are summed in the kernel's own type, before the sum goes into float64.
_SHORT_SUM = 16
_CACHED_VALUES = 1 << 16
_SLAB_ROWS = 256


@inline
def _function(u: Any, kind: int, degree: int) -> Any:
    if kind == RBF:
        zero = simd.splat(u, 0)
        return simd.exp2(simd.if_greater(zero, u, u, zero))
    if kind == SIGMOID:
        most = simd.splat(u, _SATURATED)
        power = simd.exp2(simd.if_greater(most, u, u, most))
        return (power - 1) / (power + 1)
    if kind == POLY:
        result = simd.splat(u, 1)
        while degree:
            result = result * u if degree & 1 else result
            u, degree = u * u, degree >> 1
        return result
    return u


@inline
def _against(panel: Array, bias: Array, batch: Any, row: int, out: Array, at: int) -> None:
    """Compute u for one row against a panel, whose points' offsets are `bias`."""
    indptr, indices, values, offsets = batch
    total = simd.load(bias, 0, PANEL) + offsets[row]
    for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
        total = simd.load(panel, indices[i] * PANEL, PANEL) * values[i] + total
    simd.store(out, at, total)


@kernel
def fill_panels(batch: Any, scale: float, panels: Array) -> None:
    indptr, indices, values, _ = batch
    for point in range(len(indptr) - 1):
        panel, lane = panels[point // PANEL], point % PANEL
        for at in range(np.uint64(indptr[point]), np.uint64(indptr[point + 1])):
            panel[np.uint64(indices[at] * PANEL + lane)] = values[at] * scale


@leaf
def panel_rows(
    first: int,
    last: int,
    panels: Array,
    bias: Array,
    batch: Any,
    form: Any,
    out: Array,
    slots: Array,
) -> None:
    """Row r of the batch against these panels, into `out[slots[r]]`."""
    # Small panels all stay in the cache, and then it pays to write a few rows from end to end.
    together = (
        _SHORT_SUM if (last - first) * panels.shape[1] <= _CACHED_VALUES else max(len(slots), 1)
    )
    for first_row in range(0, len(slots), together):
        for number in range(first, last):
            start = number * PANEL
            for row in range(first_row, min(first_row + together, len(slots))):
                line = out[slots[row]]
                _against(panels[number], bias[start:], batch, row, line, start)
                for at in range(start, start + PANEL, _LANES):
                    simd.store(line, at, _function(simd.load(line, at, _LANES), form[0], form[1]))


@kernel
def slab_starts(batch: Any, width: int, slab: int) -> Array:
    """Return where each row's values enter each slab of columns, and finally where they end."""
    indptr, indices, _, offsets = batch
    starts = np.empty((-(-width // slab) + 1, len(offsets)), np.uint64)
    for row in range(len(offsets)):
        at = indptr[row]
        for number in range(len(starts)):
            while at < indptr[row + 1] and indices[at] < number * slab:
                at += 1
            starts[number, row] = at
    return starts


@leaf
def wide_panel_rows(
    first: int,
    last: int,
    starts: Array,
    panels: Array,
    bias: Array,
    batch: Any,
    form: Any,
    out: Array,
    slots: Array,
) -> None:
    """`panel_rows` for panels that outgrow the L1 cache: many rows share each slab of one."""
    _, indices, values, offsets = batch
    for number in range(first, last):
        panel, start = panels[number], number * PANEL
        for first_row in range(0, len(slots), _SLAB_ROWS):
            rows = range(first_row, min(first_row + _SLAB_ROWS, len(slots)))
            for row in rows:
                simd.store(out[slots[row]], start, simd.load(bias, start, PANEL) + offsets[row])
            for slab in range(len(starts) - 1):
                for row in rows:
                    line = out[slots[row]]
                    total = simd.load(line, start, PANEL)
                    for at in range(starts[slab, row], starts[slab + 1, row]):
                        total = simd.load(panel, indices[at] * PANEL, PANEL) * values[at] + total
                    simd.store(line, start, total)
            for row in rows:
                line = out[slots[row]]
                for at in range(start, start + PANEL, _LANES):
                    simd.store(line, at, _function(simd.load(line, at, _LANES), form[0], form[1]))


@kernel
def panel_sums(
    first: int,
    last: int,
    panels: Array,
    bias: Array,
    batch: Any,
    form: Any,
    weights: Array,
    f: Array,
) -> None:
    """`f += weights @ K` for these panels. The rows are never stored."""
    scratch = np.empty(_SHORT_SUM * PANEL, panels.dtype)
    for number in range(first, last):
        _panel_sum(
            panels[number],
            bias[number * PANEL :],
            batch,
            form,
            weights,
            f[number * PANEL :],
            scratch,
        )


@leaf
def _panel_sum(
    panel: Array, bias: Array, batch: Any, form: Any, weights: Array, f: Array, scratch: Array
) -> None:
    for start in range(0, len(weights), _SHORT_SUM):
        count = min(_SHORT_SUM, len(weights) - start)
        for row in range(count):
            _against(panel, bias, batch, start + row, scratch, row * PANEL)
        for at in range(0, PANEL, _LANES):
            total = simd.splat(simd.load(scratch, 0, _LANES), 0)
            for row in range(count):
                values = _function(simd.load(scratch, row * PANEL + at, _LANES), form[0], form[1])
                total = values * weights[start + row] + total
            simd.store(f, at, simd.load(f, at, _LANES) + simd.widen(total))


@kernel
def invert(
    batch: Any, width: int, scale: float, size: int
) -> tuple[Array, Array, Array, Array, Array]:
    """Build an inverted index: for each rare column, the points that have it and their values.

    Common columns are stored as panels. `ranks` has their index there, and -1 for the rest.
    """
    indptr, indices, values, _ = batch
    starts, ranks, common = np.zeros(width + 2, np.int64), np.full(width, -1, np.int32), 0
    for column in indices:
        starts[column + 2] += 1
    for column in range(width):
        if starts[column + 2] > DENSE_SHARE * size:
            ranks[column], starts[column + 2], common = common, 0, common + 1
        starts[column + 2] += starts[column + 1]
    points, numbers = np.empty(starts[-1], np.uint32), np.empty(starts[-1], values.dtype)
    panels = np.zeros((size // PANEL, common * PANEL), values.dtype)
    for point in range(len(indptr) - 1):
        for at in range(indptr[point], indptr[point + 1]):
            column = indices[at]
            if ranks[column] >= 0:
                panels[point // PANEL, ranks[column] * PANEL + point % PANEL] = values[at] * scale
            else:
                points[starts[column + 1]], numbers[starts[column + 1]] = point, values[at] * scale
                starts[column + 1] += 1
    return starts, points, numbers, ranks, panels


@kernel
def index_rows(
    first: int, last: int, index: Any, bias: Array, batch: Any, form: Any, out: Array, slots: Array
) -> None:
    """These rows of the batch against all points of an inverted index."""
    (starts, points, numbers, ranks, panels), (indptr, indices, values, offsets) = index, batch
    ends, columns = (
        np.zeros(_SHORT_SUM + 1, np.int64),
        np.empty(_SHORT_SUM * panels.shape[1] // PANEL + 1, np.int32),
    )
    weights = np.empty(len(columns), values.dtype)
    for start in range(first, last, _SHORT_SUM):
        count = min(_SHORT_SUM, last - start)
        for row in range(count):
            end = ends[row]
            for at in range(indptr[start + row], indptr[start + row + 1]):
                columns[end], weights[end] = ranks[indices[at]], values[at]
                end += columns[end] >= 0
            ends[row + 1] = end
        common = ends, columns, weights, offsets[start:]
        panel_rows(
            0,
            len(panels),
            panels,
            bias,
            common,
            (np.int64(LINEAR), form[1]),
            out,
            slots[start : start + count],
        )
        for row in range(start, start + count):
            _add_rare(starts, points, numbers, batch, row, form, out[slots[row]][: len(bias)])


@leaf
def _add_rare(
    starts: Array, points: Array, numbers: Array, batch: Any, row: int, form: Any, line: Array
) -> None:
    indptr, indices, values, _ = batch
    for at in range(indptr[row], indptr[row + 1]):
        value = values[at]
        for i in range(np.uint64(starts[indices[at]]), np.uint64(starts[indices[at] + 1])):
            line[points[i]] += value * numbers[i]
    for at in range(0, len(line), _LANES):
        simd.store(line, at, _function(simd.load(line, at, _LANES), form[0], form[1]))


@leaf
def from_products(
    products: Array,
    scale: float,
    bias: Array,
    offsets: Array,
    form: Any,
    out: Array,
    slots: Array,
    start: int,
) -> None:
    """The kernel's values from dot products, into `out[slots[r], start:]`."""
    for row in range(len(slots)):
        source, line = products[row], out[slots[row]]
        for at in range(0, len(source), _LANES):
            u = (
                simd.load(source, at, _LANES) * scale
                + simd.load(bias, start + at, _LANES)
                + offsets[row]
            )
            simd.store(line, start + at, _function(u, form[0], form[1]))


@leaf
def add_rows(first: int, last: int, rows: Array, slots: Array, weights: Array, f: Array) -> None:
    """`f += weights @ rows[slots]` for the columns of these panels."""
    for row in range(len(slots)):
        line, weight = rows[slots[row]], weights[row]
        for at in range(first * PANEL, last * PANEL, _LANES):
            values = simd.widen(simd.load(line, at, _LANES))
            simd.store(f, at, values * weight + simd.load(f, at, _LANES))


@leaf
def gram_rows(
    first: int,
    last: int,
    gram: Array,
    decay: float,
    rows: Array,
    columns: Array,
    out: Array,
    slots: Array,
) -> None:
    """`out[slots[r]] = gram[rows[r], columns]`. With a `decay`, it is `2 ** (-decay × that)`."""
    size, factor = -(-len(columns) // PANEL) * PANEL, -decay if decay else 1.0
    for row in range(first, last):
        source, line = gram[rows[row]], out[slots[row]]
        for at in range(len(columns)):
            line[at] = source[np.uint64(columns[at])] * factor
        for at in range(len(columns), size):
            line[at] = 0
        for at in range(0, size if decay else 0, _LANES):
            simd.store(line, at, simd.exp2(simd.load(line, at, _LANES)))
