"""Jump to the optimum of a problem on which pairs of variables only crawl.

That happens with a large C on a kernel of low rank: β must travel far along directions in which the
objective is flat, and no two variables span one. An interior-point method does not mind. With
K = GGᵀ from a pivoted Cholesky factorisation, each of its few dozen Newton steps (Mehrotra's
predictor and corrector) takes time in proportion to the variables and to the square of the rank.

The result is only a start. The solver goes on from it, and checks it as it does any other.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from forebay._system.arrays import Array
from forebay.svm._columns import Tiled, padded
from forebay.svm._points import LINEAR, POLY, RBF, InputSpace, PointSet
from forebay.svm._problems import Problem, fix_sums
from forebay.svm._threads import Threads

_MOST_ITERATIONS, _TO_BOUNDARY = 100, 0.99
_NEGLIGIBLE = 1e-13
"""A point whose squared distance from the factor's span is this share of its length lies in it."""
_DAMPING = 1e-15
"""This share of the kernel's diagonal is added to it, so that rounding cannot swamp a step."""
_VALUES_AN_ENTRY = 6
"""A jump takes as long as inner steps that visit this many values, for each variable and rank²."""
# The factor is held by point and by variable, and its QR decomposition makes four more copies.
_BYTES_AN_ENTRY, _BYTES_A_VARIABLE = 56, 400
_WORK_LINES = 6


def affordable_rank(
    space: InputSpace, points: int, variables: int, values: float, memory: float, held: float
) -> int:
    """The highest rank at which a jump fits in `memory`, and takes no longer than `values` took.

    The rounds hold `held` bytes while the kernel is factored, and give them up before the jump.
    """
    kernel = space.kernel
    if kernel.kind not in (LINEAR, POLY, RBF) or (kernel.kind == POLY and kernel.coef0 < 0):
        return 0  # These kernels need not have a Cholesky factor.
    to_factor = memory - held - (padded(points) + 1) * space.layout_bytes(8)
    to_jump = memory - variables * _BYTES_A_VARIABLE
    rank = min(math.sqrt(values / (_VALUES_AN_ENTRY * variables)), points)
    fitting = (
        to_factor / (8 * points) - _WORK_LINES,
        to_jump / (_BYTES_AN_ENTRY * (variables + rank)),
    )
    return max(int(min(rank, *fitting)), 0)


def factor(points: PointSet, rows: Array, most_rank: int, threads: Threads) -> Array | None:
    """Return G, with a row for each of `rows`, or None if it needs over `most_rank` columns."""
    kernel = points.space.kernel
    diagonal = np.ones(len(rows)) if kernel.kind == RBF else points.space.norms[rows]
    if kernel.kind == POLY:
        diagonal = (kernel.gamma * diagonal + kernel.coef0) ** kernel.degree
    if not np.isfinite(diagonal).all():
        return None
    columns = Tiled(
        points, rows, np.float64, threads, points.space.layout_bytes(8) * (len(rows) + 1)
    )
    found, left = np.empty((most_rank, len(rows))), diagonal.copy()
    for rank in range(most_rank + 1):
        # Shares, so that short rows are as exact as long ones.
        pivot = int((left / np.maximum(diagonal, 1e-300)).argmax())
        if left[pivot] <= _NEGLIGIBLE * diagonal[pivot]:
            return found[:rank].T
        if rank < most_rank:
            line = np.zeros(padded(len(rows)))
            columns.add(points.take(rows[pivot : pivot + 1], np.float64), np.ones(1), line)
            found[rank] = line[: len(rows)] - found[:rank, pivot] @ found[:rank]
            found[rank] /= math.sqrt(left[pivot])
            left -= found[rank] ** 2
            left[pivot] = 0
    return None


def jump(problem: Problem, f: Array, by_point: Array, tolerance: float) -> bool:
    """Move `problem.beta` to near the optimum, and say whether it moved. `f` is Kβ."""
    factors, start = by_point[problem.points], problem.beta.copy()
    gradient = f[problem.points] - problem.targets
    members = np.equal.outer(problem.groups, np.arange(problem.group_count)).astype(float)
    best, least = start, 0.0
    for guess in _guesses(problem, factors, members, gradient, tolerance):
        fix_sums(problem._replace(beta=guess), (guess - start) @ members)
        moved = (guess - start) @ factors
        if (change := gradient @ (guess - start) + moved @ moved / 2) < least:
            best, least = guess, change
    problem.beta[:] = best
    return bool(least < 0)


def _guesses(
    problem: Problem, factors: Array, members: Array, at_start: Array, tolerance: float
) -> Iterator[Array]:
    """Follow the central path. Yield each iterate, with the variables that near a bound put on it.

    `rooms` has each variable's distances from its lower and upper bounds, and `forces` has those
    bounds' multipliers. `levels` has the multipliers of the groups' sums.
    """
    widths, diagonal = problem.high - problem.low, np.einsum("ij,ij->i", factors, factors)
    sides, levels = np.array([[1.0], [-1.0]]), np.zeros(problem.group_count)
    rooms = np.stack([widths, widths]) / 2
    forces = earlier_rooms = earlier_forces = None
    for _ in range(_MOST_ITERATIONS):
        beta = np.where(rooms[0] < rooms[1], problem.low + rooms[0], problem.high - rooms[1])
        gradient = at_start + factors @ ((beta - problem.beta) @ factors) + members @ levels
        if forces is None:
            forces = np.maximum(sides * gradient, 0) + np.abs(gradient).mean() + tolerance
        # A variable is on a bound if its room shrinks faster than the bound's force does.
        if earlier_rooms is not None:
            is_on = rooms * earlier_forces < forces * earlier_rooms
            is_on &= rooms <= rooms[::-1]
            yield np.where(is_on[0], problem.low, np.where(is_on[1], problem.high, beta))
            snapped = (rooms * is_on).sum(axis=0) @ np.sqrt(diagonal) * math.sqrt(diagonal.max())
            if max(snapped, (forces * ~is_on).max()) < tolerance / 100:
                return
        curvatures = (forces / rooms).sum(axis=0) + _DAMPING * diagonal
        if not (np.isfinite(curvatures).all() and np.isfinite(gradient).all() and curvatures.all()):
            return
        newton = _newton(factors, curvatures, members, (problem.beta - beta) @ members)
        products, mean = np.zeros_like(rooms), float((rooms * forces).mean())
        for is_corrector in (False, True):
            step, level_step = newton((sides * products / rooms).sum(axis=0) - gradient)
            room_step = sides * step
            force_step = (products - forces * room_step) / rooms - forces
            length = 1 / max(-(room_step / rooms).min(), -(force_step / forces).min(), _TO_BOUNDARY)
            if not is_corrector:
                reached = ((rooms + length * room_step) * (forces + length * force_step)).mean()
                products = mean * min(abs(reached) / mean, 1) ** 3 - length * room_step * force_step
        length *= _TO_BOUNDARY
        earlier_rooms, earlier_forces = rooms, forces
        rooms, forces = rooms + length * room_step, forces + length * force_step
        levels = levels + length * level_step


def _newton(
    factors: Array, curvatures: Array, members: Array, sums: Array
) -> Callable[[Array], tuple[Array, Array]]:
    """Return a solver of (GGᵀ + D) step + members @ levels = right, where the step has these sums.

    It is Woodbury's identity by way of QR, since the normal equations would square a condition
    number that grows without limit near the optimum.
    """
    scales = curvatures[:, None] ** -0.5
    basis = np.linalg.qr(np.vstack([factors * scales, np.eye(factors.shape[1])]))[0][: len(scales)]

    def divided(right: Array) -> Array:
        scaled = right * scales
        return (scaled - basis @ (basis.T @ scaled)) * scales  # type: ignore[no-any-return]

    by_level = divided(members)
    inverse = np.linalg.pinv(members.T @ by_level)

    def solve(right: Array) -> tuple[Array, Array]:
        step, levels = np.zeros(len(right)), np.zeros(len(sums))
        for _ in range(2):  # The second pass solves for the first one's rounding error.
            left = right - factors @ (step @ factors) - curvatures * step - members @ levels
            step = step + divided(left[:, None])[:, 0]
            change = inverse @ (step @ members - sums)
            step, levels = step - by_level @ change, levels + change
        return step, levels

    return solve
