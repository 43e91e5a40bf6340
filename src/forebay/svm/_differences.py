"""Compute RBF kernel rows from differences, which stay precise far from the origin.

This is many times slower than the products of `_rows`, so it serves only where those cancel.
"""

from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import leaf

_NO_COLUMN = 1 << 40


@leaf
def rbf_rows(
    first: int, last: int, points: Any, gamma: float, batch: Any, out: Array, slots: Array
) -> None:
    """Write rows `first:last` of a sparse batch, against all points, to `out[slots[r]]`."""
    (starts, columns, numbers, offsets), (indptr, indices, values, _) = points, batch
    for row in range(first, last):
        line = out[slots[row]]
        for point in range(len(offsets)):
            at, cursor, distance = indptr[row], starts[point], 0.0
            while at < indptr[row + 1] or cursor < starts[point + 1]:
                left = indices[at] if at < indptr[row + 1] else _NO_COLUMN
                right = columns[cursor] if cursor < starts[point + 1] else _NO_COLUMN
                difference = 0.0
                if left <= right:
                    difference, at = values[at], at + 1
                if right <= left:
                    difference, cursor = difference - numbers[cursor], cursor + 1
                distance += difference * difference
            line[point] = np.exp(-gamma * distance)
