"""Divide one problem's memory: the working set first, then the points, then a cache."""

import math
from typing import NamedTuple

import numpy as np

from forebay._system.sizes import MIB, format_size
from forebay.errors import BudgetError
from forebay.svm._columns import padded
from forebay.svm._points import LINEAR, InputSpace
from forebay.svm._rows import PANEL

_BYTES_A_VARIABLE = 260
_SCRATCH_BYTES = 2 * MIB
# Rows are worth caching if a value takes more cycles than this.
_COSTLY = 5
_CHEAP_SIZE, _COSTLY_SIZE, _UNSPLIT_SIZE, _LEAST_SIZE = 1024, 512, 1600, 64
_MOST_CACHE_BYTES = 4096 * MIB


class FitPlan(NamedTuple):
    """The precision, working set size and memory use chosen for one problem."""

    dtype: type
    size: int
    layout_bytes: float
    cached_rows: int
    shrinks: bool
    nbytes: int
    rough: bool = False
    """Whether cached rows come from 16-bit products."""


def plan_for(
    space: InputSpace,
    points: int,
    variables: int,
    dtype: type,
    memory: float,
    size: int | None,
    shrinking: bool,
) -> FitPlan:
    """Plan one problem. `size` is the working set's size, if the caller has chosen one."""
    itemsize = np.dtype(dtype).itemsize
    per_point, is_costly = space.layout_bytes(itemsize), space.cycles > _COSTLY

    def least(size: int) -> int:
        total = variables * _BYTES_A_VARIABLE + size * (padded(size) * itemsize + 3 * per_point)
        return math.ceil(total + 4 * PANEL * per_point + _SCRATCH_BYTES)

    if size is None:
        size = _CHEAP_SIZE if variables > _UNSPLIT_SIZE else variables
        if is_costly and variables > _COSTLY_SIZE:  # Members that never move waste their rows.
            size = _COSTLY_SIZE // (1 if variables > 8 * _COSTLY_SIZE else 2)
        elif space.kernel.kind == LINEAR and variables > _UNSPLIT_SIZE:  # About `width` are free.
            size = min(max(4 * space.width, _COSTLY_SIZE // 2), size)
        while size > _LEAST_SIZE and 2 * least(size) > memory + least(0):
            size //= 2
    size = min(size, max(variables, 2))
    if (needed := least(size)) > memory:
        raise TooSmallError(needed, size)
    left = memory - needed + 4 * PANEL * per_point
    layout = min(left, per_point * (padded(points) + 1))
    cached, row = 0, padded(points) * itemsize
    if is_costly and space.kernel.kind != LINEAR and size < variables:
        cached = int(min(left - layout, _MOST_CACHE_BYTES) // row)
        cached = min(cached, points) if cached >= 2 * size else 0
    # A cache that holds few of the rows gains less than shrinking does.
    if shrinking and cached < points // 20:
        cached = 0
    nbytes = needed + int(layout) + cached * row
    return FitPlan(dtype, size, layout, cached, shrinking and not cached, nbytes)


class TooSmallError(BudgetError):
    """A working set of `size` needs `least` bytes, which is more than the solver has."""

    def __init__(self, least: int, size: int) -> None:
        super().__init__(least, size)
        self.least, self.size = least, size

    def explained(
        self, memory: int, share: float, fixed: int = 0, classes: int = 0, window: int = 0
    ) -> BudgetError:
        """Return the user's error. The solver gets `share` of what `classes` leave after `fixed`.

        `window` is what reading a mapped file takes.
        """
        least = format_size((self.least + window) / share + fixed + 1, upwards=True)
        cause, remedy = f"a working set of {self.size:,}", "use a smaller working_set_size"
        if fixed > self.least:
            cause, remedy = f"{classes:,} classes", "use fewer: each two have a model of their own"
        return BudgetError(
            f"A memory budget of {format_size(memory)} is too small for this SVM. With {cause} it "
            f"needs at least {least}.\nRaise the budget to {least} or more, or {remedy}."
        )
