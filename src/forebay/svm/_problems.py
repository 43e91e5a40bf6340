"""The five kinds of SVM, as one problem.

    minimise  ½ βᵀKβ - tᵀβ    with  low ≤ β ≤ high,  and the sum of β kept within each group.

β is LIBSVM's α with its label's sign. A *variable* belongs to a *point*, and regression has two for
each. The ν problems have two groups, the positive variables and the negative; the others have one.
With f = Kβ, the gradient is g = f - t. β is optimal when, within each group, no variable that can
rise has a lower gradient than one that can fall. The *gap* is the largest such difference.
"""

from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError

TYPES = ("c_svc", "nu_svc", "one_class", "epsilon_svr", "nu_svr")
C_SVC, NU_SVC, ONE_CLASS, EPSILON_SVR, NU_SVR = range(5)


@dataclass(eq=False)
class Problem:
    points: Array
    """Each variable's point."""
    targets: Array
    low: Array
    high: Array
    groups: Array
    beta: Array
    group_count: int


def _filled(limits: Array, total: float) -> Array:
    """The first variables at their limits, and one between, so that they add up to `total`."""
    return np.clip(total - (np.cumsum(limits) - limits), 0, limits)  # type: ignore[no-any-return]


def pose(kind: int, y: Array, weights: Array, cost: float, nu: float, epsilon: float) -> Problem:
    """For a classifier, `y` is 1 or -1."""
    points, is_nu = np.arange(len(y)), kind in (NU_SVC, NU_SVR)
    limits = weights if kind in (NU_SVC, ONE_CLASS) else cost * weights
    total = nu * float(limits.sum())
    if kind in (EPSILON_SVR, NU_SVR):
        signs, points, limits = (
            np.repeat([1.0, -1.0], len(y)),
            np.tile(points, 2),
            np.tile(limits, 2),
        )
        targets = np.tile(y, 2) - signs * (0 if is_nu else epsilon)
    else:
        signs = np.ones(len(y)) if kind == ONE_CLASS else y
        targets = signs * (kind == C_SVC)
    beta = _filled(limits, total) if kind == ONE_CLASS else np.zeros(len(points))
    for sign in (1, -1) if is_nu else ():
        own = signs == sign
        if total / 2 > limits[own].sum() * (1 + 1e-12):
            most = 2 * limits[own].sum() / limits.sum()
            raise UsageError(
                f"The specified nu is infeasible: these classes allow at most {most:.4g}."
            )
        beta[own] = sign * _filled(limits[own], total / 2)
    low, high = np.where(signs < 0, -limits, 0), np.where(signs > 0, limits, 0)
    groups = ((signs < 0) & is_nu).astype(np.uint8)
    return Problem(points, targets.astype(float), low, high, groups, beta, 1 + is_nu)


def thresholds(problem: Problem, f: Array) -> list[float]:
    """For each group, the gradient of its free variables, or else the middle of what is allowed."""
    found, gradient = [], f[problem.points] - problem.targets
    rounding = 1e-12 * min((problem.high - problem.low).max(), np.abs(problem.beta).max())
    can_rise, can_fall = (
        problem.beta < problem.high - rounding,
        problem.beta > problem.low + rounding,
    )
    for group in range(problem.group_count):
        own = problem.groups == group
        ends = gradient[own & can_rise & can_fall]
        if not len(ends):
            ends = np.array(
                [
                    gradient[own & can_rise].min(initial=np.inf),
                    gradient[own & can_fall].max(initial=-np.inf),
                ]
            )
        found.append(float(ends[np.isfinite(ends)].mean()))
    return found
