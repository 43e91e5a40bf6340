import numpy as np

from forebay._system.arrays import Array, allocate
from forebay.svm._columns import Columns
from forebay.svm._points import RBF, PointSet


class RowCache:
    """A least-recently-used cache of the kernel rows that are costly to compute."""

    def __init__(
        self, points: PointSet, chosen: Array, columns: Columns, capacity: int, dtype: type
    ) -> None:
        self._points, self._chosen, self._columns, self._dtype = points, chosen, columns, dtype
        nbytes = capacity * columns.size * np.dtype(dtype).itemsize
        self.lines: Array = allocate(nbytes).view(dtype).reshape(capacity, -1)
        self._slots, self._owners = np.full(len(chosen), -1), np.full(capacity, -1)
        self._used_at = np.zeros(capacity, np.int64)
        self._filled = self._now = 0

    def fetch(self, rows: Array) -> tuple[Array, int]:
        """Return the rows' slots in `lines` and the number of misses. The rows must all fit."""
        self._now += 1
        slots = self._slots[rows]
        self._used_at[slots[slots >= 0]] = self._now
        if len(new := np.unique(rows[slots < 0])):
            if self._filled + len(new) <= len(self._owners):
                free = np.arange(self._filled, self._filled + len(new))
            else:
                free = np.argpartition(self._used_at, len(new) - 1)[: len(new)]
                evicted = self._owners[free]
                self._slots[evicted[evicted >= 0]] = -1
            self._filled += len(new)
            self._slots[new], self._owners[free], self._used_at[free] = free, new, self._now
            self._columns.write(self._points.take(self._chosen[new], self._dtype), self.lines, free)
            if self._points.space.kernel.kind == RBF:
                # Rounding can only lower these, so their errors would add up in the objective.
                self.lines[free, new] = 1
        return self._slots[rows], len(new)
