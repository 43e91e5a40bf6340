"""Sequential minimal optimisation of a working set, with second-order choice (Fan, Chen and Lin).

A step moves two variables of one group against each other: `i`, the one that can rise and has the
lowest gradient, and the `j` that gains most with it. Gradients are stored relative to their group's
middle, in the block's type. That is precise enough, because the caller recomputes them in float64.
"""

from typing import Any

import numpy as np

from forebay import _simd as simd
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel, leaf
from forebay.svm._rows import gram_rows, panel_rows

LEAST_CURVATURE = 1e-12

_LANES, _SIDE = 16, 8


@inline
def _best(values: Any, starts: Any, scratch: Array) -> int:
    """Return the index of the highest lane. `starts` has the start of each lane's run."""
    simd.store(scratch, 0, values)
    simd.store(scratch, _LANES, starts)
    lane, best = 0, scratch[0]
    for at in range(1, _LANES):
        lane, best = (at, scratch[at]) if scratch[at] > best else (lane, best)
    return int(scratch[_LANES + lane]) + lane


@inline
def _move(
    g: Array,
    first: Array,
    second: Array,
    step: float,
    rising: Array,
    falling: Array,
    scratch: Array,
) -> tuple[int, float]:
    """Add `step × (first - second)` to `g`. Returns the next `i`, and the gap."""
    starts = simd.splat(simd.load(g, 0, _LANES), 0)
    lowest = highest = simd.splat(starts, -np.inf)
    for at in range(0, len(g), _LANES):
        change = simd.load(first, at, _LANES) - simd.load(second, at, _LANES)
        values = change * step + simd.load(g, at, _LANES)
        simd.store(g, at, values)
        down, up = simd.load(rising, at, _LANES) - values, simd.load(falling, at, _LANES) + values
        starts = simd.if_greater(down, lowest, simd.splat(starts, at), starts)
        lowest, highest = (
            simd.if_greater(down, lowest, down, lowest),
            simd.if_greater(up, highest, up, highest),
        )
    i = _best(lowest, starts, scratch)
    simd.store(scratch, 0, highest)
    top = scratch[0]
    for lane in range(1, _LANES):
        top = max(top, scratch[lane])
    return i, top + rising[i] - g[i]


@inline
def _partner(g: Array, i: int, row: Array, diagonal: Array, falling: Array, scratch: Array) -> int:
    best = starts = zero = simd.splat(simd.load(g, 0, _LANES), 0)
    least, g_i, curvature = simd.splat(zero, LEAST_CURVATURE), g[i], diagonal[i]
    for at in range(0, len(g), _LANES):
        slope = simd.load(g, at, _LANES) + simd.load(falling, at, _LANES) - g_i
        slope = simd.if_greater(slope, zero, slope, zero)
        bend = simd.load(row, at, _LANES) * -2 + (simd.load(diagonal, at, _LANES) + curvature)
        gain = slope * slope / simd.if_greater(bend, least, bend, least)
        starts = simd.if_greater(gain, best, simd.splat(starts, at), starts)
        best = simd.if_greater(gain, best, gain, best)
    return _best(best, starts, scratch)


@inline
def fill_row(block: Array, row: int, missing: Any) -> None:
    """Compute a row of the block if `missing` marks it, from the inputs in `missing`."""
    if missing is not None:
        is_missing, rows, panels, bias, batch, form, gram, decay = missing
        if is_missing[row]:
            is_missing[row], slot = False, rows[row : row + 1]
            if len(gram):
                gram_rows(row, row + 1, gram, decay, batch[1], batch[1], block, rows)
            else:
                one = batch[0][row:], batch[1], batch[2], batch[3][row:]
                panel_rows(0, len(panels), panels, bias, one, form, block, slot)


@leaf
def _steps(
    block: Array, work: Array, state: Any, tolerance: float, most_steps: int, missing: Any
) -> int:
    beta, low, high = state
    g, diagonal, scratch = work[0], work[1], work[2]
    first = second = diagonal
    step = 0.0
    for taken in range(most_steps):
        i, gap = _move(g, first, second, step, work[3], work[4], scratch)
        group = 0
        if len(work) > 5:
            other_i, other_gap = _move(g, first, first, 0.0, work[5], work[6], scratch)
            if other_gap > gap:
                i, gap, group = other_i, other_gap, 1
        if not gap >= tolerance:
            return taken
        rising, falling = work[3 + 2 * group], work[4 + 2 * group]
        fill_row(block, i, missing)
        first = block[i]
        j = _partner(g, i, first, diagonal, falling, scratch)
        if falling[j] != 0 or not g[j] > g[i]:
            return taken
        fill_row(block, j, missing)
        second = block[j]
        bend = max(
            np.float64(diagonal[i]) + diagonal[j] - 2 * np.float64(first[j]), LEAST_CURVATURE
        )
        room_i, room_j = high[i] - beta[i], beta[j] - low[j]
        step = min((np.float64(g[j]) - g[i]) / bend, room_i, room_j)
        beta[i] = high[i] if step == room_i else min(beta[i] + step, high[i])
        beta[j] = low[j] if step == room_j else max(beta[j] - step, low[j])
        for moved in (i, j):
            rising[moved] = 0 if beta[moved] < high[moved] else -np.inf
            falling[moved] = 0 if beta[moved] > low[moved] else -np.inf
    return most_steps


@kernel
def solve(
    block: Array,
    members: Array,
    problem: Any,
    f: Array,
    middles: Array,
    tolerance: float,
    most_steps: int,
    missing: Any,
) -> tuple[int, Array, Array]:
    """Optimise the members' β in place. Returns the steps, the slots that moved, and how far.

    Rows that are `missing` must still have their diagonal entry.
    """
    points, targets, low, high, groups, beta, _ = problem
    count = len(members)
    work, box = np.zeros((3 + 2 * len(middles), block.shape[1]), block.dtype), np.empty((3, count))
    work[3:] = -np.inf
    for at in range(count):
        member = members[at]
        group = groups[member]
        box[0, at], box[1, at], box[2, at] = beta[member], low[member], high[member]
        work[0, at], work[1, at] = (
            f[points[member]] - targets[member] - middles[group],
            block[at, at],
        )
        work[3 + 2 * group, at] = 0 if beta[member] < high[member] else -np.inf
        work[4 + 2 * group, at] = 0 if beta[member] > low[member] else -np.inf
    steps = _steps(block, work, (box[0], box[1], box[2]), tolerance, most_steps, missing)
    moved, changes, n_moved = np.empty(count, np.int64), np.empty(count), 0
    for at in range(count):
        moved[n_moved], changes[n_moved] = at, box[0, at] - beta[members[at]]
        beta[members[at]] = box[0, at]
        n_moved += changes[n_moved] != 0
    return steps, moved[:n_moved], changes[:n_moved]


@leaf
def mirror(block: Array, new: Array, kept: Array) -> None:
    """Copy the new members' rows into the kept members' columns."""
    for start in range(0, len(new), _SIDE):
        columns = new[start : start + _SIDE]
        is_run = _is_run(columns)
        for first in range(0, len(kept), _SIDE):
            rows = kept[first : first + _SIDE]
            if is_run and _is_run(rows):
                _transpose(block[columns[0] :], rows[0], block[rows[0] :], columns[0])
                continue
            for row in rows:
                for column in columns:
                    block[row, column] = block[column, row]


@inline
def _is_run(slots: Array) -> bool:
    count = 0
    for at in range(len(slots)):
        count += slots[at] == slots[0] + at
    return count == _SIDE


@inline
def _transpose(source: Array, start: int, target: Array, first: int) -> None:
    a, b = simd.load(source[0], start, _SIDE), simd.load(source[1], start, _SIDE)
    c, d = simd.load(source[2], start, _SIDE), simd.load(source[3], start, _SIDE)
    e, f = simd.load(source[4], start, _SIDE), simd.load(source[5], start, _SIDE)
    g, h = simd.load(source[6], start, _SIDE), simd.load(source[7], start, _SIDE)
    for at, line in enumerate(simd.transpose((a, b, c, d, e, f, g, h))):
        simd.store(target[at], first, line)
