"""The five kinds of SVM, as one problem.

    minimise  ½ βᵀKβ - tᵀβ    with  low ≤ β ≤ high,  and the sum of β kept within each group.

β is LIBSVM's α with its label's sign. A *variable* belongs to a *point*, and regression has two for
each. The ν problems have two groups, the positive variables and the negative; the others have one.
With f = Kβ, the gradient is g = f - t. β is optimal when, within each group, no variable that can
rise has a lower gradient than one that can fall. The *gap* is the largest such difference.
"""

from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel
from forebay.errors import UsageError

TYPES = ("c_svc", "nu_svc", "one_class", "epsilon_svr", "nu_svr")
C_SVC, NU_SVC, ONE_CLASS, EPSILON_SVR, NU_SVR = range(5)


class Problem(NamedTuple):
    """The arrays of the quadratic problem above, with an entry for each variable."""

    points: Array
    """Each variable's point."""
    targets: Array
    low: Array
    high: Array
    groups: Array
    beta: Array
    group_count: int


def pose(kind: int, y: Array, weights: Array, cost: float, nu: float, epsilon: float) -> Problem:
    """Build the problem for one kind of SVM. A classifier's `y` is 1 or -1."""
    if kind == NU_SVC:
        most = 2 * min(weights[y > 0].sum(), weights[y < 0].sum()) / weights.sum()
        if nu > most * (1 + 1e-12):
            raise UsageError(
                f"The specified nu is infeasible: these classes allow at most {most:.4g}."
            )
    limits = weights if kind in (NU_SVC, ONE_CLASS) else cost * weights
    return Problem(*variables_of(kind, y, limits, nu, epsilon), 1 + (kind in (NU_SVC, NU_SVR)))


@kernel
def variables_of(
    kind: int, y: Array, limits: Array, nu: float, epsilon: float
) -> tuple[Array, Array, Array, Array, Array, Array]:
    regresses, is_nu = kind in (EPSILON_SVR, NU_SVR), kind in (NU_SVC, NU_SVR)
    count = len(y) * (1 + regresses)
    points, groups = np.empty(count, np.int64), np.empty(count, np.uint8)
    targets, low, high, beta = np.empty(count), np.empty(count), np.empty(count), np.empty(count)
    # With a ν, the first variables of each group start at their limits, until they add up to it.
    total = 0.0
    for limit in limits:
        total += limit
    left = np.full(2, nu * total * (1.0 if kind == ONE_CLASS else 0.5 * is_nu))
    for at in range(count):
        point = at % len(y)
        is_negative = at >= len(y) if regresses else kind != ONE_CLASS and y[point] < 0
        sign, limit = 1.0 - 2 * is_negative, limits[point]
        points[at], groups[at] = point, is_negative and is_nu
        targets[at] = (
            y[point] - sign * epsilon * (not is_nu) if regresses else sign * (kind == C_SVC)
        )
        low[at], high[at] = min(sign * limit, 0.0), max(sign * limit, 0.0)
        taken = min(left[groups[at]], limit)
        left[groups[at]] -= taken
        beta[at] = sign * taken
    return points, targets, low, high, groups, beta


@kernel
def thresholds(problem: Problem, f: Array) -> tuple[float, float]:
    """Return the first and the last group's threshold.

    That is the mean gradient of its free variables or, with none, the middle of the allowed range.
    """
    points, targets, low, high, groups, beta, group_count = problem
    widest = largest = 0.0
    for at in range(len(beta)):
        widest, largest = max(widest, high[at] - low[at]), max(largest, abs(beta[at]))
    rounding, levels = 1e-12 * min(widest, largest), np.empty(group_count)
    for group in range(group_count):
        total, free, upper, lower = 0.0, 0, np.inf, -np.inf
        for at in range(len(beta)):
            gradient = f[points[at]] - targets[at]
            rises = groups[at] == group and beta[at] < high[at] - rounding
            falls = groups[at] == group and beta[at] > low[at] + rounding
            total, free = total + gradient * (rises and falls), free + (rises and falls)
            upper = min(upper, gradient) if rises else upper
            lower = max(lower, gradient) if falls else lower
        middle = lower if upper == np.inf else upper if lower == -np.inf else (upper + lower) / 2
        levels[group] = total / free if free else middle
    return levels[0], levels[-1]


def fix_sums(problem: Problem, errors: Array) -> None:
    """Take each group's error from its free variables, and if need be from the others."""
    for group, error in enumerate(errors):
        bounds = problem.low if error > 0 else problem.high
        movable = np.flatnonzero((problem.groups == group) & (problem.beta != bounds))
        beta = problem.beta[movable]
        is_bounded = (beta == problem.low[movable]) | (beta == problem.high[movable])
        movable = movable[np.argsort(is_bounded, kind="stable")]
        rooms = np.abs(problem.beta[movable] - bounds[movable])
        taken = np.clip(abs(error) - (np.cumsum(rooms) - rooms), 0, rooms)
        moved = problem.beta[movable] - np.sign(error) * taken
        problem.beta[movable] = np.where(taken == rooms, bounds[movable], moved)
