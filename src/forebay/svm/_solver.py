"""Solve one problem: rounds until the gap is below the tolerance, checked in float64.

Rows are float32 where `_precision` expects that to be enough, and cached rows of dense data may
come from 16-bit products. Before the end, `_drift` computes Kβ in float64 for a sample of the
points. The error of 16-bit products is corrected near the margin. If an error that could matter is
left, Kβ is computed for all points, and the rounds go on with float64 rows.

Once the rounds have taken as long as `_interior` would, it jumps to the optimum, and they go on
from there. A problem that several jumps do not settle is beyond float64.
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
from forebay.svm import _interior, _linear, _small
from forebay.svm._drift import Drift
from forebay.svm._planning import FitPlan, plan_for
from forebay.svm._points import LINEAR, PointSet
from forebay.svm._precision import (
    DEFAULT_TOLERANCE,
    HARMLESS_ERROR,
    float64_error,
    may_round,
    precision_for,
)
from forebay.svm._problems import Problem
from forebay.svm._records import History, RecordStore
from forebay.svm._threads import Threads
from forebay.svm._workspace import Status, Work, Workspace, kernel_sums

_STALLED_SWEEPS, _MOST_STALLED_ROUNDS = 30, 3000
# A round ends in a fraction of a second, so that Ctrl-C is handled promptly.
_STEPS_A_MEMBER, _VALUES_A_ROUND, _MOST_STEPS = 20, 1 << 28, 200_000_000
_SLOW_STEPS_A_VARIABLE, _MOST_JUMPS = 20, 3
_STALLED = "it makes no more progress within the precision of float64"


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
    records: RecordStore | None = None
    """Where to keep every round's record, if more than the last is wanted."""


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
    history: History = field(default_factory=History)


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
    solver = _Solver(problem, points, rows, limits, on_round, blocks)
    with contextlib.closing(solver._threads):
        return solver.run(f)


def record_of(
    number: int,
    gap: float,
    slack: float,
    work: Work,
    dual: float,
    linear: float,
    weight: float,
    seconds: float,
) -> dict[str, Any]:
    """A round's entry in the history. `linear` is tᵀβ, less each group's sum times its middle."""
    return {
        "round": number,
        "inner_steps": work.steps,
        "gap": gap,
        "dual": dual,
        "primal": slack - dual,
        "hinge_loss": max((slack - 2 * dual - linear) / weight, 0.0),
        "working_set_size": work.size,
        "rows_computed": work.computed,
        "rows_reused": work.reused,
        "kernel_seconds": work.kernel_seconds,
        "bytes_to_device": work.bytes_to_device,
        "bytes_from_device": work.bytes_from_device,
        "seconds": seconds,
    }


class _Solver:
    """Runs rounds on a workspace until they converge, and records each one."""

    def __init__(
        self,
        problem: Problem,
        points: PointSet,
        rows: Array,
        limits: Limits,
        on_round: Callable[[dict[str, Any]], None],
        blocks: _small.Blocks | None,
    ) -> None:
        self._problem, self._points, self._rows = problem, points, rows
        self._blocks, self._is_alone = {} if blocks is None else blocks, blocks is None
        self._limits, self._on_round, self._threads = limits, on_round, Threads(limits.threads)
        self._outcome = Outcome(np.zeros(len(rows)), history=History(limits.records))
        self._started = time.perf_counter()
        self._sums = np.bincount(problem.groups, problem.beta, problem.group_count)
        self._weight = float((problem.high - problem.low).sum()) / len(problem.beta) * len(rows)
        self._linear = 0.0
        # The values that the rounds have visited stand for their time, and are the same in any run.
        self._values = self._next_try = self._jumps = 0
        self._lacks_memory = False
        """Whether the budget, and not the time, limited the last try at a jump."""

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
        # A caller that passes `f` on from one problem to the next needs it right at every point.
        if (
            plan.cached_rows
            and dtype is np.float32
            and self._is_alone
            and self._limits.device is None
        ):
            space, count = self._points.space, len(self._rows)
            plan = plan._replace(rough=may_round(space, count, widest, tolerance))
        if self._descends(plan):
            _linear.descend(self._problem, self._points, self._rows, tolerance)
            f = None
        drift = self._converge(plan, f)
        may_refine = dtype is np.float32 and not self._is_out_of_steps()
        if may_refine and (outcome.trouble or drift.matters()):
            self._converge(self._plan(np.float64), None)
        if not (np.isfinite(outcome.f).all() and math.isfinite(outcome.dual)):
            raise UsageError("The kernel's values are not finite. Scale the data, or lower gamma.")
        error = self._check_rounding()
        if outcome.trouble and self._limits.max_steps < 0:
            # A tolerance that is finer than float64 allows is missed by an answer that is right.
            usable = DEFAULT_TOLERANCE * max(float(self._problem.targets.std()), 1)
            outcome.has_failed = not max(error, outcome.history.last["gap"]) < usable
        outcome.history.end_page()
        return outcome

    def _check_rounding(self) -> float:
        """Return the error that float64 leaves in a decision, and note it if it is too large."""
        error = float64_error(self._points.space, self._rows, self._coefficients())
        if error > max(self._limits.tolerance, HARMLESS_ERROR):
            self._outcome.trouble = "the kernel's values are too large for the precision of float64"
        return error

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

    def _converge(self, plan: FitPlan, f: Array | None) -> Drift:
        outcome, limits = self._outcome, self._limits
        outcome.trouble = ""
        while True:
            where = self._points, self._rows, self._threads
            drift = Drift(self._problem, outcome.f, *where, limits.tolerance, limits.memory)
            with contextlib.closing(self._workspace(plan, f)) as workspace:
                factor = self._rounds(workspace, plan)
                while plan.rough and factor is None and not outcome.trouble and drift.correct(plan):
                    workspace.reload()
                    factor = self._rounds(workspace, plan)
            if factor is None:
                return drift
            del workspace  # The jump needs its memory.
            self._blocks.clear()
            with np.errstate(all="ignore"):  # An iterate that overflows is never chosen.
                _interior.jump(self._problem, outcome.f, factor, limits.tolerance)
            f = factor = None
            self._jumps += 1
            self._check_rounding()

    def _factor(self, plan: FitPlan, work: Work) -> Array | None:
        """Return the kernel's factor, if the rounds have by now cost more than a jump would."""
        limits, space, variables = self._limits, self._points.space, len(self._problem.beta)
        self._values += work.steps * work.size + work.computed * len(self._rows)
        is_slow = self._outcome.steps > _SLOW_STEPS_A_VARIABLE * variables
        if limits.max_steps >= 0 or not is_slow or self._values < self._next_try:
            return None
        self._next_try, sizes = 2 * self._values, (space, len(self._rows), variables, self._values)
        rank = _interior.affordable_rank(*sizes, limits.memory, plan.nbytes)
        self._lacks_memory = rank < _interior.affordable_rank(*sizes, math.inf, 0)
        with np.errstate(all="ignore"):
            return _interior.factor(self._points, self._rows, rank, self._threads) if rank else None

    def _rounds(self, workspace: Any, plan: FitPlan) -> Array | None:
        """Run rounds to the end, or until a jump is due. Then return the kernel's factor."""
        outcome, limits = self._outcome, self._limits
        self._linear = float(self._problem.targets @ self._problem.beta)
        outcome.dual = float(self._coefficients() @ outcome.f) / 2 - self._linear
        is_all = plan.size >= len(self._problem.beta)
        per_round = _MOST_STEPS if is_all else _STEPS_A_MEMBER * plan.size
        per_round = min(per_round, _VALUES_A_ROUND // max(plan.size, 64))
        default_steps = max(_MOST_STEPS, 1000 * len(self._rows))
        most = limits.max_steps if limits.max_steps >= 0 else default_steps
        # A small working set needs many rounds to visit every variable, and the gap may rise then.
        sweep = -(-len(self._problem.beta) // plan.size)
        patience = min(_STALLED_SWEEPS * sweep, _MOST_STALLED_ROUNDS)
        status, best_gap, stalled, factor = workspace.measure(), np.inf, 0, None
        # A history has at least one entry, and one after each jump.
        is_due = not outcome.history or self._jumps > 0
        while is_due or (status.gap >= limits.tolerance and not outcome.trouble and factor is None):
            is_due = False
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
                if self._lacks_memory and not self._jumps:
                    outcome.trouble += " (a larger memory budget may let it jump to the optimum)"
            elif stalled >= patience or not math.isfinite(outcome.dual):
                outcome.trouble = _STALLED
            elif status.gap >= limits.tolerance and not outcome.trouble:
                factor = self._factor(plan, work)
                if factor is not None and self._jumps >= _MOST_JUMPS:
                    outcome.trouble = _STALLED
            is_over = status.gap < limits.tolerance or outcome.trouble or factor is not None
            if is_over and workspace.restore():
                status, best_gap = workspace.measure(), np.inf
            self._record(status, work)
        outcome.trouble = outcome.trouble if status.gap >= limits.tolerance else ""
        workspace.store()
        return factor if status.gap >= limits.tolerance and not outcome.trouble else None

    def _record(self, status: Status, work: Work) -> None:
        outcome, now = self._outcome, time.perf_counter()
        linear = self._linear - float(status.middles @ self._sums)
        totals = outcome.dual, linear, self._weight, now - self._started
        record = record_of(len(outcome.history) + 1, status.gap, status.slack, work, *totals)
        outcome.history.append(record)
        self._started = now
        self._on_round(record)
