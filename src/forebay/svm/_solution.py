"""One problem of a fit: its settings, its share of the data, and its answer."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.svm import _duplicates
from forebay.svm._history import Monitor
from forebay.svm._planning import plan_for
from forebay.svm._points import Kernel, PointSet
from forebay.svm._precision import DEFAULT_TOLERANCE, margin_error
from forebay.svm._problems import NU_SVC, ONE_CLASS, pose, thresholds
from forebay.svm._records import History
from forebay.svm._solver import Limits, Outcome, solve
from forebay.svm._threads import Threads
from forebay.svm._workspace import kernel_sums

_NOTHING = np.empty(0)


@dataclass(frozen=True)
class FitSpec:
    """The hyperparameters and limits of one fit."""

    kind: int
    kernel: Kernel
    cost: float
    nu: float
    epsilon: float
    probability: bool
    seed: int
    limits: Limits


@dataclass(eq=False)
class Solution:
    """One problem's answer. `rows` are its support vectors among all of the data."""

    rows: Array
    coefficients: Array
    rho: float
    objective: float
    samples: int
    steps: int
    bounded: int
    margin: float
    """The equivalent C or ε that a ν problem finds."""
    trouble: str
    history: History
    held_out: Array
    """The decisions for the held-out rows."""


class Support(NamedTuple):
    """The support vectors' rows among all of the data, and how many are at their limit."""

    rows: Array
    coefficients: Array
    bounded: int


@dataclass(frozen=True, eq=False)
class FitData:
    """The data that all the problems of one fit share."""

    points: PointSet
    hashes: Array
    y: Array
    weights: Array
    members: list[Array]
    """The rows of each class that have a weight. Without classes, one list of all."""
    along_shifts: Array | None
    """With a linear kernel, what centring took from each row's share of a decision."""

    def of(self, pair: tuple[int, ...]) -> tuple[Array, ...]:
        rows = np.sort(np.concatenate([self.members[label] for label in pair]))
        y = np.where(self.y[rows] == pair[0], 1.0, -1.0) if len(pair) == 2 else self.y[rows]
        return rows, y, self.weights[rows], self.hashes[rows]

    def limits_of(self, settings: FitSpec, rows: Array | slice = slice(None)) -> Array:
        """The largest coefficient that each row may have."""
        return self.weights[rows] * (1.0 if settings.kind in (NU_SVC, ONE_CLASS) else settings.cost)


def trouble(solutions: list[Solution], tolerance: float) -> str:
    """The warning for a problem that `max_iter` stopped, or that only just missed its tolerance."""
    stopped = next((solution for solution in solutions if solution.trouble), None)
    return _stopped_short(stopped.trouble, stopped.history, tolerance) if stopped else ""


def _stopped_short(cause: str, history: History, tolerance: float) -> str:
    return (
        f"The solver did not reach the tolerance of {tolerance:g}, because {cause}. Its "
        f"last gap was {history.last['gap']:.3g}. Scale the features, or lower C."
    )


def fit_one(
    settings: FitSpec, data: FitData, part: tuple[Array, ...], asked: Array, monitor: Monitor
) -> Solution:
    """Solve one problem and predict the `asked` rows. `part` is rows, targets, weights, hashes."""
    (rows, y, weights, hashes), points = part, data.points
    firsts, merged, owners = _duplicates.merge(hashes, y, weights)
    problem = pose(settings.kind, y[firsts], merged, settings.cost, settings.nu, settings.epsilon)
    outcome = solve(problem, points, rows[firsts], settings.limits, monitor)
    if outcome.has_failed:
        raise UsageError(
            _stopped_short(outcome.trouble, outcome.history, settings.limits.tolerance)
            + "\nIn Python, max_iter= accepts a model that has not converged."
        )
    used, coefficients, bounded = _duplicates.share_out(
        problem.points, problem.beta, owners, data.limits_of(settings, rows)
    )
    support, levels = Support(rows[used], coefficients, bounded), thresholds(problem, outcome.f)
    return solution_of(settings, data, outcome, support, levels, len(rows), asked)


def solution_of(
    settings: FitSpec,
    data: FitData,
    outcome: Outcome,
    support: Support,
    levels: tuple[float, float],
    samples: int,
    asked: Array = _NOTHING,
) -> Solution:
    """Put a solved problem in LIBSVM's terms. `levels` has its `thresholds`."""
    (rows, coefficients, bounded), points = support, data.points
    rho, margin = (levels[0] + levels[1]) / 2, (levels[0] - levels[1]) / 2
    if settings.kind == NU_SVC:
        # The decisions are divided by the margin, and so are their rounding errors.
        is_free = np.abs(coefficients) < data.limits_of(settings, rows) * (1 - 1e-9)
        error = margin_error(points.space, rows, coefficients, is_free)
        if not margin * DEFAULT_TOLERANCE > error:
            raise UsageError(
                "With this nu the classes have no margin between them. Raise nu, or scale the "
                "features."
            )
        coefficients, rho = coefficients / margin, rho / margin
        outcome.history.margin = float(margin)
    solution = Solution(
        rows,
        coefficients,
        rho,
        outcome.history.last["dual"],
        samples,
        outcome.steps,
        bounded,
        1 / margin if settings.kind == NU_SVC else -margin,
        outcome.trouble,
        outcome.history,
        _NOTHING,
    )
    if len(asked):
        memory = settings.limits.memory
        plan = plan_for(points.space, len(asked), len(asked), np.float64, memory, 2, False)
        with contextlib.closing(Threads(settings.limits.threads)) as threads:
            sums = kernel_sums(points, rows, coefficients, asked, plan, threads)
        solution.held_out = sums - rho
    if data.along_shifts is not None:
        solution.rho += float(coefficients @ data.along_shifts[rows])
    return solution
