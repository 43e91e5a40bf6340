"""The workspace of a problem so small that its working set is all of it.

Most of its rows are never needed, so each is computed when a step first asks for it. A round
is one compiled call, since a grid search solves thousands of such problems.
"""

from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel
from forebay.svm import _rows, _selection, _smo
from forebay.svm._planning import FitPlan
from forebay.svm._points import PointSet
from forebay.svm._problems import Problem
from forebay.svm._rows import PANEL
from forebay.svm._workspace import Status, Work

Blocks = dict[type, Any]
"""The kernel among a problem's variables, as far as it is computed, under its dtype."""

_NO_GRAM = np.empty((0, 0))


def takes(points: PointSet, variables: int, plan: FitPlan) -> bool:
    return plan.size >= variables and (points.space.method == "panels" or points.stored is not None)


class SmallWorkspace:
    """A `Workspace` that computes `f` itself, and updates it and β in place."""

    def __init__(
        self,
        problem: Problem,
        f: Array,
        points: PointSet,
        rows: Array,
        plan: FitPlan,
        blocks: Blocks,
    ) -> None:
        if plan.dtype not in blocks:
            blocks.clear()
            blocks[plan.dtype] = _block_of(points, rows[problem.points], plan.dtype)
        self._problem, self._f, (self._block, self._missing) = problem, f, blocks[plan.dtype]
        f[:] = 0
        add(f, self._block, self._missing, np.arange(len(problem.beta)), problem.beta)

    def measure(self) -> Status:
        self._status = Status(*_selection.survey(self._problem, self._f)[2:])
        return self._status

    def round(self, tolerance: float, most_steps: int) -> Work:
        state = self._problem, self._f, self._block, self._missing, self._status.middles
        steps, dual, linear, computed = optimise(*state, tolerance, most_steps)
        return work_of(steps, dual, linear, len(self._problem.beta), computed)

    def restore(self) -> bool:
        """Return False, since this workspace never shrinks."""
        return False

    def store(self) -> None:
        pass

    def close(self) -> None:
        del self._block, self._missing


def work_of(steps: int, dual: float, linear: float, size: int, computed: int) -> Work:
    """Describe a round, each of whose steps used two rows."""
    return Work(steps, dual, linear, size, computed, max(2 * steps - computed, 0), 0.0)


def _block_of(points: PointSet, rows: Array, dtype: type) -> Any:
    space, gram = points.space, points.stored
    if gram is None:
        batch: Any = tuple(points.take(rows, dtype))
        gram, scale = _NO_GRAM, space.kernel.scale
    else:
        nothing: Array = np.empty(0, dtype)
        batch, scale = (rows[:0], rows.astype(np.int32), nothing, nothing), space.decay
    form = space.kernel.kind, space.kernel.degree
    return begin(len(rows), batch, form, gram, space.width, scale)


@kernel
def begin(count: int, batch: Any, form: Any, gram: Array, width: int, scale: float) -> Any:
    """The block, with only its diagonal, and what `_smo.fill_row` needs to compute the rest."""
    dtype = batch[2].dtype
    size = -(-count // PANEL) * PANEL
    block, rows, bias = np.empty((count, size), dtype), np.arange(count), np.zeros(size, dtype)
    panels = np.zeros((0 if len(gram) else size // PANEL, width * PANEL), dtype)
    if len(gram):
        for at in range(count):
            block[at, at] = 1.0 if scale else gram[batch[1][at], batch[1][at]]
    else:
        for at in range(count):
            bias[at] = batch[3][at]
        _rows.fill_panels(batch, scale, panels)
        for number in range(len(panels)):
            start = number * PANEL
            part = batch[0][start:], batch[1], batch[2], batch[3][start:]
            slots = rows[start : start + PANEL]
            _rows.panel_rows(number, number + 1, panels, bias, part, form, block, slots)
    return block, (np.ones(count, np.bool_), rows, panels, bias, batch, form, gram, scale)


@kernel
def add(f: Array, block: Array, missing: Any, variables: Array, weights: Array) -> None:
    """Add weighted rows to `f`. The first variables are the points in order, so `f` lines up."""
    for at in range(len(variables)):
        if weights[at]:
            _smo.fill_row(block, variables[at], missing)
            line = block[variables[at]]
            for point in range(len(f)):
                f[point] += weights[at] * line[point]


@kernel
def optimise(
    problem: Problem,
    f: Array,
    block: Array,
    missing: Any,
    middles: Array,
    tolerance: float,
    most_steps: int,
) -> tuple[int, float, float, int]:
    before, computed = f.copy(), missing[0].sum()
    steps, moved, changes = _smo.solve(
        block, missing[1], problem, f, middles, tolerance, most_steps, missing
    )
    add(f, block, missing, moved, changes)
    quadratic = linear = 0.0
    for at in range(len(moved)):
        point = problem.points[moved[at]]
        quadratic += changes[at] * (before[point] + f[point]) / 2
        linear += changes[at] * problem.targets[moved[at]]
    return steps, quadratic - linear, linear, computed - missing[0].sum()
