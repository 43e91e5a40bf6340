"""One problem's state on the CPU, and a round of work on it.

A round keeps the newer half of the working set, with its block of the kernel, and adds the worst
violators. Costly rows are cached, and the block is taken from them. Cheap ones are computed anew,
and only for the variables that moved. Then variables that are far from moving are set aside, and
come back with their gradients brought up to date before the end.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.svm import _rows, _selection, _smo
from forebay.svm._cache import RowCache
from forebay.svm._columns import Columns, Tiled, add_stored, aligned, padded
from forebay.svm._planning import FitPlan
from forebay.svm._points import PointSet
from forebay.svm._problems import Problem
from forebay.svm._threads import Threads

_SHRINK_ROUNDS, _SHRINK_TO = 4, 0.85


class Status(NamedTuple):
    """How far β is from the optimum."""

    gap: float
    slack: float
    """The duality gap."""
    middles: Array


class Work(NamedTuple):
    """What one round did and what it cost."""

    steps: int
    dual_change: float
    linear_change: float
    """The change in tᵀβ."""
    size: int
    computed: int
    reused: int
    kernel_seconds: float
    bytes_to_device: int = 0
    bytes_from_device: int = 0


@dataclass(frozen=True, eq=False)
class _SetAside:
    """Points that shrinking removed. Their `f` is stale, from when `variables` had this `beta`."""

    points: Array
    variables: Array
    beta: Array


def add_rows(
    points: PointSet, columns: Tiled, rows: Array, weights: Array, f: Array, plan: FitPlan
) -> None:
    """`f += weights @ K[rows]`, for any number of rows."""
    step = max(plan.size, points.tile)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        columns.add(points.take(rows[part], plan.dtype), weights[part], f)


def kernel_sums(
    points: PointSet, rows: Array, weights: Array, chosen: Array, plan: FitPlan, threads: Threads
) -> Array:
    """`weights @ K[rows, chosen]`."""
    f = np.zeros(padded(len(chosen)))
    if weights.any():
        columns = Tiled(points, chosen, plan.dtype, threads, plan.layout_bytes)
        add_rows(points, columns, rows[weights != 0], weights[weights != 0], f, plan)
    return f[: len(chosen)]


class Workspace:
    """The solver's state for the `rows` of `points`. `f` is Kβ, which `store` updates."""

    def __init__(
        self,
        problem: Problem,
        f: Array,
        points: PointSet,
        rows: Array,
        plan: FitPlan,
        threads: Threads,
    ) -> None:
        self._full, self._all_f, self._points, self._all_rows = problem, f, points, rows
        self._plan, self._threads = plan, threads
        self._aside: list[_SetAside] = []
        self._rounds = 0
        self._block = aligned((plan.size, padded(plan.size)), plan.dtype)
        self._members, self._slots_by_age = np.empty(0, np.int64), np.empty(0, np.int64)
        self._activate(np.arange(len(problem.beta)))

    def _activate(self, variables: Array) -> None:
        full, self._variables = self._full, variables
        is_active = np.zeros(len(self._all_rows), bool)
        is_active[full.points[variables]] = True
        self._active = np.flatnonzero(is_active)
        self._rows = self._all_rows[self._active]
        self._f = aligned((padded(len(self._active)),), np.float64)
        self._f[: len(self._active)] = self._all_f[self._active]
        parts = full.targets, full.low, full.high, full.groups, full.beta
        points = (np.cumsum(is_active) - 1)[full.points[variables]]
        self._problem = Problem(points, *(part[variables] for part in parts), full.group_count)  # type: ignore[call-arg, arg-type]
        self._columns: Tiled | None = None
        self._cache: RowCache | None = None

    def store(self) -> None:
        """Write β and `f` back."""
        self._full.beta[self._variables] = self._problem.beta
        self._all_f[self._active] = self._f[: len(self._active)]

    def reload(self) -> None:
        """Take over a corrected `f`. Call `store` before correcting it."""
        self._f[: len(self._active)] = self._all_f[self._active]

    def close(self) -> None:
        self._columns = self._cache = None

    def measure(self) -> Status:
        self._scores, self._ends, gap, slack, middles = _selection.survey(self._problem, self._f)
        self._status = Status(gap, slack, middles)
        return self._status

    def restore(self) -> bool:
        """Bring back what was set aside, if anything was."""
        if not self._aside:
            return False
        self.store()
        self._columns, full = None, self._full
        for aside in self._aside:
            rows = self._all_rows[full.points[aside.variables]]
            changes, chosen = full.beta[aside.variables] - aside.beta, self._all_rows[aside.points]
            self._all_f[aside.points] += kernel_sums(
                self._points, rows, changes, chosen, self._plan, self._threads
            )
        self._aside, self._members, self._rounds = [], self._variables[self._members], 0
        self._activate(np.arange(len(full.beta)))
        return True

    def _shrink(self) -> None:
        # A variable at a bound stays if its gradient is within the range of those that violate.
        ends = self._ends[self._problem.groups]
        stays = (self._scores[0] >= -ends[:, 1]) | (self._scores[1] >= -ends[:, 0])
        stays[self._members] = True
        if stays.mean() > _SHRINK_TO:
            return
        self.store()
        active, variables = self._active, self._variables[stays]
        self._members = (np.cumsum(stays) - 1)[self._members]
        self._activate(variables)
        gone = np.setdiff1d(active, self._active, assume_unique=True)
        self._aside.append(_SetAside(gone, variables, self._problem.beta.copy()))
        self.measure()

    def _renew_members(self) -> Array:
        """Replace the older half of the working set, and return the slots that changed."""
        size, variables = self._plan.size, len(self._variables)
        if len(self._members) == variables:
            return np.empty(0, np.int64)
        if variables <= size and not len(self._members):
            self._members = self._slots_by_age = np.arange(variables)
            return self._members
        keep = min(size // 2, size - 2, len(self._members))
        kept, old = np.split(self._slots_by_age, [len(self._members) - keep])[::-1]
        new = _selection.choose(
            self._scores, self._ends, self._problem.groups, self._members[kept], size - keep
        )
        slots = np.concatenate([old, np.arange(len(self._members), size)])[: len(new)]
        self._members = np.resize(self._members, max(len(self._members), keep + len(new)))
        self._members[slots] = new
        self._slots_by_age = np.concatenate([kept, slots])
        return slots

    def round(self, tolerance: float, most_steps: int) -> Work:
        """Optimise one working set. Call `measure` before each round."""
        plan, points, self._rounds = self._plan, self._points, self._rounds + 1
        if plan.shrinks and self._rounds % _SHRINK_ROUNDS == 0 and len(self._variables) > plan.size:
            self._shrink()
        slots, started = self._renew_members(), time.perf_counter()
        members, ids = self._members, self._problem.points[self._members]
        is_all, computed = len(members) == len(self._variables), len(slots)
        if cache := self._cached():
            lines, computed = cache.fetch(ids)
            arguments = cache.lines, 0.0, lines[slots], ids, self._block, slots
            self._threads.run(_rows.gram_rows, len(slots), 8 * len(slots) * len(ids), *arguments)
        elif len(slots):
            block = Columns(points, self._rows[ids], plan.dtype, self._threads)
            block.write(points.take(self._rows[ids[slots]], plan.dtype), self._block, slots)
        if len(slots):
            _smo.mirror(self._block, slots, self._slots_by_age[: -len(slots)])
        seconds, reused = time.perf_counter() - started, len(members) - computed

        target = tolerance if is_all else max(tolerance, self._status.gap / 10)
        before, middles = self._f[ids], self._status.middles
        steps, moved, changes = _smo.solve(
            self._block, members, self._problem, self._f, middles, target, most_steps, None
        )
        started = time.perf_counter()
        if is_all:  # The block has the whole rows.
            sums = np.zeros(self._block.shape[1])
            add_stored(self._block, moved, changes, sums, self._threads)
            self._f[ids] = before + sums[: len(ids)]
        elif cache:
            add_stored(cache.lines, lines[moved], changes, self._f, self._threads)
        elif len(moved):
            add_rows(points, self._laid_out(), self._rows[ids[moved]], changes, self._f, plan)
            computed += len(moved)
        seconds += time.perf_counter() - started
        linear = float(changes @ self._problem.targets[members[moved]])
        quadratic = float(changes @ (before[moved] + self._f[ids[moved]])) / 2
        return Work(steps, quadratic - linear, linear, len(members), computed, reused, seconds)

    def _laid_out(self) -> Tiled:
        if self._columns is None:
            plan = self._plan
            self._columns = Tiled(
                self._points, self._rows, plan.dtype, self._threads, plan.layout_bytes, plan.rough
            )
        return self._columns

    def _cached(self) -> RowCache | None:
        plan = self._plan
        if not self._cache and plan.cached_rows and (columns := self._laid_out()).fits:
            self._cache = RowCache(
                self._points, self._rows, columns.first, plan.cached_rows, plan.dtype
            )
        return self._cache
