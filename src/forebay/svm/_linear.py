"""A starting point for a linear kernel, by dual coordinate descent (Hsieh and others, 2008).

It keeps w = Σ βᵢxᵢ, so a step on one variable costs one row of X and none of the kernel. Single
steps cannot keep a group's sum, so that is enforced by an augmented Lagrangian, whose multiplier is
the intercept. The sum's remaining error is fixed at the end, and the solver continues from there.
"""

from typing import Any

import numpy as np

from forebay import _simd as simd
from forebay._keyed import step
from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf
from forebay._system.sizes import round_up
from forebay.svm._columns import aligned
from forebay.svm._points import PointSet
from forebay.svm._problems import Problem, fix_sums

_PENALTY = 0.1
"""The Lagrangian's penalty, as a fraction of a row's mean squared length."""
_MOST_SWEEPS, _LEAST_GAP, _KEPT_SHARE = 500, 0.002, 0.1
# A call ends in a fraction of a second, so that Ctrl-C is handled promptly.
_VALUES_A_CALL = 1 << 27
_FALL = 4
"""All variables are looked at again whenever the gap has fallen by this factor."""
_LANES, _AHEAD = 8, 8
# Variables are visited at random, so all that a visit needs of one is in one cache line.
_START, _STOP, _TARGET, _LOW, _HIGH, _BETA, _REACH, _GROUP = range(8)


def _is_dense(points: PointSet) -> bool:
    return points.space.method == "product" or 3 * points.space.filled > points.space.width


def nbytes(points: PointSet, count: int) -> float:
    space = points.space
    return float(count * (4 * space.width * _is_dense(points) + 16 * space.filled + 200))


def _rows_of(points: PointSet, rows: Array) -> tuple[Array, Any, Array, int]:
    """Return the rows as CSR, and their width. Dense rows are padded, and have no indices."""
    if not _is_dense(points):
        return *points.take(rows, np.float32)[:3], points.space.width
    width = round_up(points.space.width, _LANES)
    dense = aligned((len(rows), width), np.float32)
    for start in range(0, len(rows), points.tile):
        indptr, indices, values, _ = points.take(rows[start : start + points.tile], np.float32)
        if indptr is None:
            dense[start : start + len(values), : values.shape[1]] = values
        else:
            _spread(indptr, indices, values, dense[start:])
    return np.arange(len(rows) + 1) * width, None, dense.reshape(-1), width


@leaf
def _spread(indptr: Array, indices: Array, values: Array, out: Array) -> None:
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            out[row, indices[at]] = values[at]


def descend(problem: Problem, points: PointSet, rows: Array, tolerance: float) -> None:
    """Bring `problem.beta` near to the optimum, in place."""
    with np.errstate(over="ignore"):  # Rows beyond float32 are left to the solver.
        indptr, indices, values, width = _rows_of(points, rows)
    count = len(problem.beta)
    w, table = aligned((width,), np.float64), aligned((count, 8), np.float64)
    if not 0 < (penalty := _begin(problem, indptr, indices, values, w, table)) < np.inf:
        return
    sums = np.zeros((2, problem.group_count))  # Each group's error, and its multiplier.
    state = indices, values, w, table, sums, np.arange(count), penalty
    visits, most = 0, max(_VALUES_A_CALL * len(rows) // max(len(values), 1), 1)
    wanted, goal, active = max(tolerance, _LEAST_GAP), np.inf, count
    while visits < _MOST_SWEEPS * count:
        gap, active, taken = _sweeps(*state, active, goal, visits, most)
        visits += taken
        if gap <= goal == wanted:
            break
        if gap <= goal:  # Inactive variables may no longer be optimal.
            active, goal = count, max(gap / _FALL, wanted)
    problem.beta[:] = table[:, _BETA]
    fix_sums(problem, sums[0])


@inline
def _dot(w: Array, indices: Any, values: Array, start: int, stop: int) -> float:
    total = 0.0
    if indices is None:
        sums = simd.widen(simd.zeros(_LANES))
        for at in range(0, len(w), _LANES):
            sums = (
                simd.widen(simd.load(values, start + at, _LANES)) * simd.load(w, at, _LANES) + sums
            )
        for lane in range(_LANES):
            total += simd.lane(sums, lane)
    else:
        # Two sums, since each addition has to wait for the last.
        odd, one = 0.0, np.uint64(1)
        for i in range(np.uint64(start + 1), np.uint64(stop), np.uint64(2)):
            total += w[np.uint32(indices[i - one])] * values[i - one]
            odd += w[np.uint32(indices[i])] * values[i]
        total += odd + (w[indices[stop - 1]] * values[stop - 1] if (stop - start) % 2 else 0.0)
    return total


@inline
def _add(w: Array, indices: Any, values: Array, start: int, stop: int, factor: float) -> None:
    if indices is None:
        for at in range(0, len(w), _LANES):
            row = simd.widen(simd.load(values, start + at, _LANES))
            simd.store(w, at, row * factor + simd.load(w, at, _LANES))
    else:
        for i in range(np.uint64(start), np.uint64(stop)):
            w[np.uint32(indices[i])] += factor * values[i]


@leaf
def _begin(
    problem: Problem, indptr: Array, indices: Any, values: Array, w: Array, table: Array
) -> float:
    """Fill `w` and the table. Returns the penalty."""
    penalty = 0.0
    for at, point in enumerate(problem.points):
        row, start, stop, square = table[at], indptr[point], indptr[point + 1], 0.0
        for i in range(start, stop):
            square += np.float64(values[i]) * values[i]
        row[_START], row[_STOP], row[_TARGET] = start, stop, problem.targets[at]
        row[_LOW], row[_HIGH], row[_BETA] = problem.low[at], problem.high[at], problem.beta[at]
        row[_REACH], row[_GROUP] = square, problem.groups[at]
        penalty += _PENALTY * square / len(table)
        if row[_BETA]:
            _add(w, indices, values, start, stop, row[_BETA])
    for at in range(len(table)):
        table[at, _REACH] = 1 / (table[at, _REACH] + penalty)
    return penalty


@inline
def _fetch(indices: Any, values: Array, row: Array) -> None:
    start = int(row[_START])
    for i in range(start, min(int(row[_STOP]) + 15, start + 256), 16):
        simd.prefetch(values, i)
        if indices is not None:
            simd.prefetch(indices, i)


@leaf
def _sweeps(
    indices: Any,
    values: Array,
    w: Array,
    table: Array,
    sums: Array,
    order: Array,
    penalty: float,
    active: int,
    goal: float,
    seed: int,
    most: int,
) -> tuple[float, int, int]:
    """Visit the first `active` of `order` at random until the gap is down to `goal`. Variables
    that press against a bound move behind the others. Returns the gap, `active` and the visits."""
    visits, gap = 0, 4 * goal
    while visits < most:
        for at in range(active - 1):
            bits = step(np.uint64(seed + visits), np.uint64(at)) >> np.uint64(32)
            swap = at + np.int64(bits * np.uint64(active - at) >> np.uint64(32))
            order[at], order[swap] = order[swap], order[at]
        limit, lowest, highest, kept = gap * _KEPT_SHARE, 0.0, 0.0, 0
        for at in range(active):
            simd.prefetch(table, 8 * order[min(at + 2 * _AHEAD, active - 1)])
            _fetch(indices, values, table[order[min(at + _AHEAD, active - 1)]])
            variable = order[at]
            row = table[variable]
            start, stop, group = int(row[_START]), int(row[_STOP]), int(row[_GROUP])
            gradient = _dot(w, indices, values, start, stop) - row[_TARGET]
            gradient += sums[1, group] + penalty * sums[0, group]
            value = min(max(row[_BETA] - gradient * row[_REACH], row[_LOW]), row[_HIGH])
            change = value - row[_BETA]
            if change:
                lowest, highest = min(lowest, gradient), max(highest, gradient)
                row[_BETA] = value
                sums[0, group] += change
                _add(w, indices, values, start, stop, change)
            order[at], order[kept] = order[kept], variable
            kept += (change != 0) | (abs(gradient) <= limit)
        for group in range(sums.shape[1]):
            sums[1, group] += penalty * sums[0, group]
        visits, active, gap = visits + active, kept, highest - lowest
        if gap <= goal:
            break
    return gap, active, visits
