"""Solve many small pairs of classes in one compiled call, where Python would outlast the solver.

Each pair goes through the kernels that a `SmallWorkspace` calls, so its answer is the same to the
bit. A pair that needs more than one short round is left to the solver, which can report, stop and
refuse.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel
from forebay.svm import _duplicates, _selection, _small
from forebay.svm._planning import plan_for
from forebay.svm._points import gather
from forebay.svm._precision import is_surely_exact
from forebay.svm._problems import NU_SVC, Problem, thresholds, variables_of
from forebay.svm._solution import FitData, FitSpec, Solution, Support, solution_of
from forebay.svm._solver import Outcome, record_of
from forebay.svm._threads import Threads, runs_here

# A call ends in a fraction of a second, and its results fit in the plan's scratch memory.
_PAIRS_A_CALL, _STEPS_A_ROW = 64, 40
_CYCLES_A_ROW = 2000
_COUNTS, _FIGURES = 5, 8
_NO_F = np.empty(0)


def takes(settings: FitSpec, data: FitData) -> bool:
    """Whether every pair is small, and can be solved in float64 with no check afterwards."""
    limits, points, largest = settings.limits, data.points, _largest(data)
    if len(data.members) < 3 or limits.device is not None or points.converted is None:
        return False
    if not runs_here():
        return False
    options = limits.memory, limits.working_set_size, limits.shrinking
    plan = plan_for(points.space, largest, largest, np.float64, *options)
    weight = float(data.limits_of(settings).sum())  # Equal rows add their weights.
    return _small.takes(points, largest, plan) and is_surely_exact(points.space, largest, weight)


def _largest(data: FitData) -> int:
    return sum(sorted(map(len, data.members))[-2:])


def solutions(
    settings: FitSpec, data: FitData, pairs: list[Any], workers: int
) -> Iterator[Solution | None]:
    """Yield each pair's solution, or None if the solver must find it."""
    limits, space, largest = settings.limits, data.points.space, _largest(data)
    most_steps = _STEPS_A_ROW * largest
    most_steps = most_steps if limits.max_steps < 0 else min(most_steps, limits.max_steps)
    starts = np.cumsum([0, *map(len, data.members)])
    row_limits = data.limits_of(settings)
    inputs = (
        (starts, np.concatenate(data.members), data.hashes, data.weights, row_limits),
        tuple(data.points.converted or ()),
        ((space.kernel.kind, space.kernel.degree), space.width, space.kernel.scale),
        (settings.kind, settings.cost, settings.nu, limits.tolerance, most_steps),
    )
    with contextlib.closing(Threads(workers)) as threads:
        for start in range(0, len(pairs), _PAIRS_A_CALL):
            some, started = np.array(pairs[start : start + _PAIRS_A_CALL]), time.perf_counter()
            count = len(some)
            counts, figures = np.zeros((count, _COUNTS), np.int64), np.zeros((count, _FIGURES))
            rows, coefficients = np.empty((count, largest), np.int64), np.empty((count, largest))
            outputs = counts, figures, rows, coefficients
            threads.run(_solve, count, count * largest * _CYCLES_A_ROW, some, *inputs, outputs)
            seconds, samples = (time.perf_counter() - started) / count, np.diff(starts)[some].sum(1)
            lists = counts.tolist(), figures.tolist(), samples.tolist()
            for at, (numbers, values, total) in enumerate(zip(*lists, strict=True)):
                size, steps, computed, used, bounded = numbers
                gap, slack, dual, linear, offset, weight, first, last = values
                if not size:
                    yield None
                    continue
                work = _small.work_of(steps, dual, linear, size, computed)
                record = record_of(1, gap, slack, work, dual, linear - offset, weight, seconds)
                support = Support(rows[at, :used].copy(), coefficients[at, :used].copy(), bounded)
                outcome = Outcome(_NO_F, steps, dual)
                outcome.history.append(record)
                yield solution_of(settings, data, outcome, support, (first, last), total)


@kernel
def _rows_of(starts: Array, members: Array, first: int, second: int) -> tuple[Array, Array]:
    """Merge two classes' sorted rows. Returns the rows, and 1 or -1 for each."""
    a, a_stop, b, b_stop = starts[first], starts[first + 1], starts[second], starts[second + 1]
    rows, y = np.empty(a_stop - a + b_stop - b, np.int64), np.empty(a_stop - a + b_stop - b)
    for at in range(len(rows)):
        is_first = b == b_stop or (a < a_stop and members[a] < members[b])
        rows[at], y[at] = members[a if is_first else b], 2.0 * is_first - 1
        a, b = a + is_first, b + (not is_first)
    return rows, y


@kernel
def _at(values: Array, places: Array) -> Array:
    """`values[places]`, which numba is slow to compile."""
    taken = np.empty(len(places), values.dtype)
    for at in range(len(places)):
        taken[at] = values[places[at]]
    return taken


@kernel
def _solve(
    start: int, stop: int, pairs: Array, data: Any, points: Any, space: Any, rules: Any, out: Any
) -> None:
    """Fill a row of each output for each of these pairs. An unsolved pair's counts stay 0."""
    starts, members, hashes, weights, limits = data
    kind, cost, nu, tolerance, most_steps = rules
    counts, figures, support, coefficients = out
    for pair in range(start, stop):
        rows, y = _rows_of(starts, members, pairs[pair, 0], pairs[pair, 1])
        firsts, bounds, owners = _duplicates.merge(_at(hashes, rows), y, _at(weights, rows))
        distinct, size, weight = _at(rows, firsts), len(firsts), 0.0
        for at in range(size):
            bounds[at] *= 1.0 if kind == NU_SVC else cost
            weight += bounds[at]
        variables, targets, low, high, groups, beta = variables_of(
            kind, _at(y, firsts), bounds, nu, 0.0
        )
        problem = Problem(variables, targets, low, high, groups, beta, 1 + (kind == NU_SVC))
        indptr, indices, values = gather(points[0], points[1], points[2], distinct, bounds)
        batch = indptr, indices, values, _at(points[3], distinct)
        block, missing = _small.begin(size, batch, space[0], np.empty((0, 0)), space[1], space[2])
        f, sums, dual = np.zeros(size), np.zeros(2), 0.0
        _small.add(f, block, missing, variables, beta)
        for at in range(size):
            sums[groups[at]] += beta[at]
            dual += beta[at] * f[at] / 2
        if kind == NU_SVC and sums[0] - sums[1] < nu * weight * (1 - 1e-13):
            continue  # This nu may be infeasible.
        middles = _selection.survey(problem, f)[4]
        steps, change, linear, computed = _small.optimise(
            problem, f, block, missing, middles, tolerance, most_steps
        )
        _, _, gap, slack, middles = _selection.survey(problem, f)
        if not (gap < tolerance and abs(dual + change) < np.inf):
            continue
        used, shares, bounded = _duplicates.share_out(variables, beta, owners, _at(limits, rows))
        for at in range(len(used)):
            support[pair, at], coefficients[pair, at] = rows[used[at]], shares[at]
        first, last = thresholds(problem, f)
        offset = middles[0] * sums[0] + middles[-1] * sums[1]
        for at, count in enumerate((size, steps, computed, len(used), bounded)):
            counts[pair, at] = count
        for at, value in enumerate(
            (gap, slack, dual + change, linear, offset, weight, first, last)
        ):
            figures[pair, at] = value
