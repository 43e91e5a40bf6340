"""Measure how far the solver's running `f` is from Kβ, and correct it where that matters.

Rows from 16-bit products can leave an error that is not small beside the tolerance. It changes the
answer only at points near the margin, since a variable that presses hard against a bound stays
there.
"""

import numpy as np

from forebay._system.arrays import Array
from forebay.svm._planning import FitPlan
from forebay.svm._points import PointSet
from forebay.svm._problems import Problem
from forebay.svm._selection import survey
from forebay.svm._threads import Threads
from forebay.svm._workspace import kernel_sums

_CHECKED, _LONGEST_CHECKED = 64, 8
_SAFETY = 8
"""No point's error is taken to be more than this many times the largest one in the sample."""


class Drift:
    """Watches one problem's `f`, and corrects it in place."""

    def __init__(
        self,
        problem: Problem,
        f: Array,
        points: PointSet,
        rows: Array,
        threads: Threads,
        tolerance: float,
        memory: float,
    ) -> None:
        self._problem, self._f, self._points, self._rows = problem, f, points, rows
        self._threads, self._corrected = threads, np.zeros(len(rows), bool)
        self._tolerance, self._memory = tolerance, memory
        self._error: float | None = None
        """The error that the rounds left before any correction, once it is measured."""

    def matters(self) -> bool:
        """Whether the error could change the answer. Ask only once the rounds have converged."""
        if self._error is None:
            self._error = self._measure()
        error = self._measure() if self._corrected.any() else self._error
        return not error < self._tolerance / 4

    def _exact(self, chosen: Array, plan: FitPlan) -> Array:
        coefficients = np.bincount(self._problem.points, self._problem.beta, len(self._rows))
        rows = self._rows
        return kernel_sums(self._points, rows, coefficients, rows[chosen], plan, self._threads)

    def _measure(self) -> float:
        """The largest error in a sample: support vectors, the worst violators and the longest rows.

        After a correction, only the corrected points count.
        """
        problem, f = self._problem, self._f
        counts = self._corrected if self._corrected.any() else ~self._corrected
        gradient = f[problem.points] - problem.targets
        worst = (
            np.where(problem.beta < problem.high, gradient, np.inf).argmin(),
            np.where(problem.beta > problem.low, gradient, -np.inf).argmax(),
        )
        used = np.flatnonzero(np.bincount(problem.points, problem.beta, len(f)) * counts)
        norms = self._points.space.norms[self._rows] * counts
        longest = np.argpartition(norms, -_LONGEST_CHECKED)[-_LONGEST_CHECKED:]
        sample = used[:: len(used) // (_CHECKED - _LONGEST_CHECKED - 2) + 1]
        chosen = np.concatenate([sample, longest, problem.points[list(worst)]])
        exact = self._exact(chosen, FitPlan(np.float64, _CHECKED, self._memory, 0, False, 0))
        return float(np.abs(exact - f[chosen])[counts[chosen]].max(initial=0))

    def correct(self, plan: FitPlan) -> bool:
        """Compute `f` anew, once, where its error could hide a violation. Say if it could."""
        if not (self._corrected.any() or self.matters()):
            return False
        assert self._error is not None
        problem = self._problem
        scores, ends, *_ = survey(problem, self._f)
        # A variable violates by its own score plus the highest score in the other direction.
        violations = (scores + ends[problem.groups, ::-1].T).max(axis=0)
        is_near = np.zeros(len(self._rows), bool)
        is_near[problem.points[violations > -_SAFETY * self._error - self._tolerance]] = True
        if not len(chosen := np.flatnonzero(is_near & ~self._corrected)):
            return False
        # The 16-bit points are still held, and they take half of the plan's room for points.
        self._f[chosen] = self._exact(chosen, plan._replace(layout_bytes=plan.layout_bytes / 2))
        self._corrected[chosen] = True
        return True
