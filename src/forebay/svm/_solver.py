"""Solve one problem: rounds until the gap is below the tolerance, checked in float64.

Rows are float32 where `_precision` expects that to be enough. Before the end, Kβ is computed in
float64 for a sample of the points, which includes the worst violators and the longest rows. If its
error could matter, it is computed for all, and the rounds go on with float64 rows.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.svm import _linear, _small
from forebay.svm._planning import FitPlan, plan_for
from forebay.svm._points import LINEAR, PointSet
from forebay.svm._precision import DEFAULT_TOLERANCE, float64_error, precision_for
from forebay.svm._problems import Problem
from forebay.svm._threads import Threads
from forebay.svm._workspace import Status, Work, Workspace, kernel_sums

_CHECKED, _LONGEST_CHECKED = 64, 8
_STALLED_SWEEPS, _MOST_STALLED_ROUNDS = 30, 3000
# A round ends in a fraction of a second, so that Ctrl-C is handled promptly.
_STEPS_A_MEMBER, _VALUES_A_ROUND, _MOST_STEPS = 20, 1 << 28, 200_000_000


@dataclass(frozen=True)
class Limits:
    """The solver's stopping rules and resources."""

    tolerance: float
    max_steps: int
    shrinking: bool
    working_set_size: int | None
    memory: float
    threads: int
    device: Any = None
    """A GPU's budget, to solve there."""


@dataclass
class Outcome:
    """The solver's result. `f` is Kβ."""

    f: Array
    steps: int = 0
    dual: float = 0.0
    trouble: str = ""
    """Why the tolerance was not reached, if it was not."""
    has_failed: bool = False
    """Whether the answer is too far from the optimum to use, and no `max_steps` asked for that."""
    history: list[dict[str, Any]] = field(default_factory=list)


def solve(
    problem: Problem,
    points: PointSet,
    rows: Array,
    limits: Limits,
    on_round: Callable[[dict[str, Any]], None],
    f: Array | None = None,
    blocks: _small.Blocks | None = None,
) -> Outcome:
    """Optimise `problem.beta` in place.

    After another problem on the same rows, `f` is Kβ, and `blocks` has what that one computed.
    """
    solver = _Solver(problem, points, rows, limits, on_round, {} if blocks is None else blocks)
    with contextlib.closing(solver._threads):
        return solver.run(f)


class _Solver:
    """Runs rounds on a workspace until they converge, and records each one."""

    def __init__(
        self,
        problem: Problem,
        points: PointSet,
        rows: Array,
        limits: Limits,
        on_round: Callable[[dict[str, Any]], None],
        blocks: _small.Blocks,
    ) -> None:
        self._problem, self._points, self._rows, self._blocks = problem, points, rows, blocks
        self._limits, self._on_round, self._threads = limits, on_round, Threads(limits.threads)
        self._outcome, self._started = Outcome(np.zeros(len(rows))), time.perf_counter()
        self._sums = np.bincount(problem.groups, problem.beta, problem.group_count)
        self._weight = float((problem.high - problem.low).sum()) / len(problem.beta) * len(rows)
        self._linear = 0.0

    def _plan(self, dtype: type) -> FitPlan:
        limits, points, variables = self._limits, len(self._rows), len(self._problem.beta)
        options = limits.memory, limits.working_set_size, limits.shrinking
        return plan_for(self._points.space, points, variables, dtype, *options)

    def _coefficients(self) -> Array:
        return np.bincount(self._problem.points, self._problem.beta, len(self._rows))

    def run(self, f: Array | None) -> Outcome:
        outcome, tolerance = self._outcome, self._limits.tolerance
        widest = float((self._problem.high - self._problem.low).max())
        dtype = precision_for(self._points.space, len(self._rows), widest, tolerance)
        plan = self._plan(dtype)
        if self._descends(plan):
            _linear.descend(self._problem, self._points, self._rows, tolerance)
            f = None
        self._converge(plan, f)
        may_refine = dtype is np.float32 and not self._is_out_of_steps()
        if may_refine and (outcome.trouble or self._has_drifted()):
            self._converge(self._plan(np.float64), None)
        if not (np.isfinite(outcome.f).all() and math.isfinite(outcome.dual)):
            raise UsageError("The kernel's values are not finite. Scale the data, or lower gamma.")
        error = float64_error(self._points.space, self._rows, self._coefficients())
        if error > max(tolerance, 1e-4):
            outcome.trouble = "the kernel's values are too large for the precision of float64"
        if outcome.trouble and self._limits.max_steps < 0:
            # A tolerance that is finer than float64 allows is missed by an answer that is right.
            usable = DEFAULT_TOLERANCE * max(float(self._problem.targets.std()), 1)
            outcome.has_failed = not max(error, outcome.history[-1]["gap"]) < usable
        return outcome

    def _descends(self, plan: FitPlan) -> bool:
        """Whether to start with `_linear`, whose steps cannot be counted against `max_steps`."""
        return (
            self._points.space.kernel.kind == LINEAR
            and plan.size < len(self._problem.beta)
            and self._limits.max_steps < 0
            and _linear.nbytes(self._points, len(self._rows)) < self._limits.memory / 2
        )

    def _workspace(self, plan: FitPlan, f: Array | None) -> Any:
        problem, outcome, rows = self._problem, self._outcome, self._rows
        common = problem, outcome.f, self._points, rows, plan
        # The GPU has only products, so the CPUs solve a problem that needs differences.
        if self._limits.device is not None and self._points.space.method != "differences":
            from forebay.svm._device import DeviceWorkspace

            return DeviceWorkspace(*common, self._limits.device)
        if _small.takes(self._points, len(problem.beta), plan):
            return _small.SmallWorkspace(*common, self._blocks)
        if f is None:
            f = kernel_sums(self._points, rows, self._coefficients(), rows, plan, self._threads)
        outcome.f[:] = f
        return Workspace(*common, self._threads)

    def _is_out_of_steps(self) -> bool:
        return 0 <= self._limits.max_steps <= self._outcome.steps

    def _converge(self, plan: FitPlan, f: Array | None) -> None:
        with contextlib.closing(self._workspace(plan, f)) as workspace:
            self._rounds(workspace, plan)

    def _rounds(self, workspace: Any, plan: FitPlan) -> None:
        outcome, limits = self._outcome, self._limits
        self._linear = float(self._problem.targets @ self._problem.beta)
        outcome.dual = float(self._coefficients() @ outcome.f) / 2 - self._linear
        outcome.trouble = ""
        is_all = plan.size >= len(self._problem.beta)
        per_round = _MOST_STEPS if is_all else _STEPS_A_MEMBER * plan.size
        per_round = min(per_round, _VALUES_A_ROUND // max(plan.size, 64))
        default_steps = max(_MOST_STEPS, 1000 * len(self._rows))
        most = limits.max_steps if limits.max_steps >= 0 else default_steps
        # A small working set needs many rounds to visit every variable, and the gap may rise then.
        sweep = -(-len(self._problem.beta) // plan.size)
        patience = min(_STALLED_SWEEPS * sweep, _MOST_STALLED_ROUNDS)
        status, best_gap, stalled = workspace.measure(), np.inf, 0
        while not outcome.history or (status.gap >= limits.tolerance and not outcome.trouble):
            work = workspace.round(limits.tolerance, min(per_round, most - outcome.steps))
            outcome.steps += work.steps
            outcome.dual += work.dual_change
            self._linear += work.linear_change
            status = workspace.measure()
            descends = -work.dual_change > 1e-14 * abs(outcome.dual)
            improves = status.gap < 0.999 * best_gap or descends
            stalled, best_gap = 0 if improves else stalled + 1, min(best_gap, status.gap)
            if outcome.steps >= most:
                outcome.trouble = f"it has taken {most:,} steps, which is the limit"
            elif stalled >= patience or not math.isfinite(outcome.dual):
                outcome.trouble = "it makes no more progress within the precision of float64"
            if (status.gap < limits.tolerance or outcome.trouble) and workspace.restore():
                status, best_gap = workspace.measure(), np.inf
            self._record(status, work)
        outcome.trouble = outcome.trouble if status.gap >= limits.tolerance else ""
        workspace.store()

    def _record(self, status: Status, work: Work) -> None:
        outcome, now = self._outcome, time.perf_counter()
        loss = status.slack - 2 * outcome.dual - self._linear + float(status.middles @ self._sums)
        record = {
            "round": len(outcome.history) + 1,
            "inner_steps": work.steps,
            "gap": status.gap,
            "dual": outcome.dual,
            "primal": status.slack - outcome.dual,
            "hinge_loss": max(loss / self._weight, 0.0),
            "working_set_size": work.size,
            "rows_computed": work.computed,
            "rows_reused": work.reused,
            "kernel_seconds": work.kernel_seconds,
            "bytes_to_device": work.bytes_to_device,
            "bytes_from_device": work.bytes_from_device,
            "seconds": now - self._started,
        }
        outcome.history.append(record)
        self._started = now
        self._on_round(record)

    def _has_drifted(self) -> bool:
        problem, f = self._problem, self._outcome.f
        gradient = f[problem.points] - problem.targets
        worst = (
            np.where(problem.beta < problem.high, gradient, np.inf).argmin(),
            np.where(problem.beta > problem.low, gradient, -np.inf).argmax(),
        )
        coefficients = self._coefficients()
        used = np.flatnonzero(coefficients)
        norms = self._points.space.norms[self._rows]
        longest = np.argpartition(norms, -_LONGEST_CHECKED)[-_LONGEST_CHECKED:]
        sample = used[:: len(used) // (_CHECKED - _LONGEST_CHECKED - 2) + 1]
        chosen = np.concatenate([sample, longest, problem.points[list(worst)]])
        plan = FitPlan(np.float64, _CHECKED, self._limits.memory, 0, False, 0)
        exact = kernel_sums(
            self._points, self._rows, coefficients, self._rows[chosen], plan, self._threads
        )
        return not np.abs(exact - f[chosen]).max() < self._limits.tolerance / 4
